//! What holds a dataset's old versions, and how they are removed.

use std::collections::BTreeSet;

use futures::TryStreamExt;
use lance_table::io::commit::ManifestNamingScheme;
use serde::Deserialize;

use super::{Dataset, Version, layout};
use crate::error::{Error, Result};

/// A tag or a branch. Either names a version of the main branch, unless it names another branch.
#[derive(Deserialize)]
struct Reference {
    #[serde(alias = "parentBranch")]
    branch: Option<String>,
    #[serde(alias = "parentVersion")]
    version: u64,
}

impl Dataset {
    /// The versions that are tagged, or that a branch starts from.
    pub async fn referenced_versions(&self) -> Result<BTreeSet<u64>> {
        let mut versions = BTreeSet::new();
        for object in self.store.list(&self.root.clone().join("_refs")).await? {
            let path = &object.location;
            if path.extension() == Some("json")
                && let Some(bytes) = self.store.get(path).await?
            {
                let reference: Reference =
                    serde_json::from_slice(&bytes).map_err(|error| Error::damaged(path, error))?;
                versions.extend(reference.branch.is_none().then_some(reference.version));
            }
        }
        Ok(versions)
    }

    /// Whether Lance has committed a version outside the numbered history. Their names sort after all digits.
    pub async fn has_detached_versions(&self) -> Result<bool> {
        let folder = self.root.clone().join(layout::VERSIONS);
        let after: Vec<_> =
            self.store.objects().list_with_offset(Some(&folder), &folder.clone().join("d")).try_collect().await?;
        Ok(after
            .iter()
            .filter_map(|object| object.location.filename())
            .any(|name| ManifestNamingScheme::parse_detached_version(name).is_some()))
    }

    /// Deletes manifests, and returns their size.
    pub async fn remove_versions(&self, versions: Vec<Version>) -> Result<u64> {
        if !versions.is_empty() {
            // Stock Lance probes upwards from the hinted version. If that one is tagged, it would stop at the gap.
            let hint = self.root.clone().join(layout::VERSIONS).join("latest_version_hint.json");
            self.store.remove(&hint).await?;
        }
        self.store.delete(versions.into_iter().map(|version| version.object).collect()).await
    }
}
