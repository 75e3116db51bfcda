//! The catalog's own objects, under `.catalog/` in the node's store.
//!
//! Each is a line with the format's version and a checksum, and then JSON. A damaged location must
//! not be believed, since a purge deletes what it names.

use object_store::path::Path;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};
use crate::store::Store;
use crate::table::names::SEPARATOR;

const FOLDER: &str = ".catalog";
const FORMAT: &str = "pennon-catalog-1";
/// Stands for the separator, so that one listing finds every level.
const FLAT_SEPARATOR: &str = "$";

/// The records of one kind, by name.
pub(super) struct Records {
    store: Store,
    folder: Path,
}

impl Records {
    pub fn new(store: &Store, kind: &str) -> Self {
        Self { store: store.clone(), folder: Path::from_iter([FOLDER, kind]) }
    }

    fn path(&self, name: &str) -> Path {
        self.folder.clone().join(name.replace(SEPARATOR, FLAT_SEPARATOR))
    }

    pub async fn names(&self) -> Result<Vec<String>> {
        let objects = self.store.list(&self.folder).await?;
        let names = objects.iter().filter_map(|object| object.location.filename());
        Ok(names.map(|name| name.replace(FLAT_SEPARATOR, SEPARATOR)).collect())
    }

    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path(name);
        let Some(bytes) = self.store.get(&path).await? else { return Ok(None) };
        let parts = str::from_utf8(&bytes).ok().and_then(|text| text.split_once('\n'));
        let parts = parts.and_then(|(first, json)| Some((first.split_once(' ')?.0, first, json)));
        let Some((format, _, json)) = parts.filter(|(format, first, json)| *first == first_line(format, json)) else {
            return Err(Error::damaged(path, format!("it does not start with {FORMAT} and its checksum")));
        };
        if format != FORMAT {
            return Err(Error::newer_format(path, format));
        }
        serde_json::from_str(json).map(Some).map_err(|error| Error::damaged(path, error))
    }

    pub async fn put(&self, name: &str, record: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string(record).map_err(Error::internal)?;
        self.store.put(&self.path(name), format!("{}\n{json}", first_line(FORMAT, &json))).await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        self.store.remove(&self.path(name)).await
    }
}

/// The checksum covers the format's name, so that a newer format can be told from damage.
fn first_line(format: &str, json: &str) -> String {
    format!("{format} {:08x}", crc32fast::hash([format, json].concat().as_bytes()))
}
