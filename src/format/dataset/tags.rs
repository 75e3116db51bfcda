//! Names for versions, as stock Lance stores them: one JSON file each.

use std::collections::HashMap;

use object_store::path::Path;
use serde::{Deserialize, Serialize};

use super::Dataset;
use crate::error::{Error, Result};
use crate::store::Created;

const MAX_NAME_BYTES: usize = 200;

#[derive(Debug, Clone, PartialEq)]
pub struct Tag {
    pub name: String,
    pub version: u64,
    pub manifest_bytes: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Contents {
    branch: Option<String>,
    version: u64,
    created_at: Option<String>,
    manifest_size: u64,
    #[serde(default)]
    metadata: HashMap<String, String>,
}

impl Dataset {
    /// The tags of the main branch, by name.
    pub async fn tags(&self) -> Result<Vec<Tag>> {
        let mut tags = Vec::new();
        for object in self.store.list(&self.tags_folder()).await? {
            tags.extend(self.read_tag(&object.location).await?);
        }
        tags.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tags)
    }

    pub async fn tagged_version(&self, name: &str) -> Result<u64> {
        let tag = self.read_tag(&self.tag_path(name)?).await?;
        tag.map(|tag| tag.version).ok_or_else(|| Error::NotFound(format!("there is no tag '{name}'")))
    }

    /// Names this version.
    pub async fn tag(&self, name: &str, replace: bool) -> Result<()> {
        let contents = Contents {
            branch: None,
            version: self.version(),
            created_at: Some(crate::runtime::now().to_rfc3339()),
            manifest_size: self.file.bytes.len() as u64,
            metadata: HashMap::new(),
        };
        let (path, json) = (self.tag_path(name)?, serde_json::to_vec(&contents).map_err(Error::internal)?);
        if replace {
            return self.store.put(&path, json).await;
        }
        match self.store.create(&path, json).await? {
            Created::Ours => Ok(()),
            Created::Theirs(_) => Err(Error::AlreadyExists(format!("there is a tag '{name}' already"))),
        }
    }

    pub async fn delete_tag(&self, name: &str) -> Result<()> {
        self.tagged_version(name).await?;
        self.store.remove(&self.tag_path(name)?).await
    }

    async fn read_tag(&self, path: &Path) -> Result<Option<Tag>> {
        let Some(name) = path.filename().and_then(|name| name.strip_suffix(".json")) else { return Ok(None) };
        let Some(json) = self.store.get(path).await? else { return Ok(None) };
        let Contents { branch, version, manifest_size, .. } =
            serde_json::from_slice(&json).map_err(|error| Error::damaged(path, error))?;
        Ok(branch.is_none().then(|| Tag { name: name.into(), version, manifest_bytes: manifest_size }))
    }

    fn tags_folder(&self) -> Path {
        self.root.clone().join("_refs").join("tags")
    }

    /// The names allowed are those of Lance's that need no escaping in a path.
    fn tag_path(&self, name: &str) -> Result<Path> {
        if name.len() > MAX_NAME_BYTES {
            return Err(Error::TooLarge(format!("a tag's name is limited to {MAX_NAME_BYTES} characters")));
        }
        let is_word = |word: &str| {
            !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        if !name.split('.').all(is_word) || name.ends_with(".lock") {
            return Err(Error::Invalid(format!(
                "{name:?} is not a tag's name: use ASCII letters, digits, '_' and '-', with single dots between \
                 them, and do not end it in '.lock'"
            )));
        }
        Ok(self.tags_folder().join(format!("{name}.json")))
    }
}
