//! What the cluster keeps in the store: the versions of its map, and a heartbeat for each node.

use std::collections::BTreeMap;
use std::time::Duration;

use object_store::ObjectMeta;
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::map::Map;
use crate::error::{Error, Result};
use crate::runtime::new_id;
use crate::store::Store;

const FOLDER: &str = "_cluster";
const FORMAT: u32 = 1;
const KEPT_VERSIONS: usize = 8;
/// The heartbeat of a node that is no member is removed after this long.
const FORGOTTEN: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    /// Makes two puts of one map differ.
    put: Uuid,
    crc32: u32,
    map: serde_json::Value,
}

/// One listing.
#[derive(Clone, Default)]
pub(super) struct Survey {
    maps: BTreeMap<u64, ObjectMeta>,
    heartbeats: BTreeMap<Uuid, ObjectMeta>,
}

impl Survey {
    pub async fn take(store: &Store) -> Result<Self> {
        let mut survey = Self::default();
        for object in store.list(&FOLDER.into()).await? {
            match object.location.filename().and_then(|name| name.split_once('.')) {
                Some((version, "map")) => {
                    survey.maps.extend(version.parse::<u64>().ok().map(|version| (version, object.clone())))
                }
                Some((id, "node")) => survey.heartbeats.extend(id.parse::<Uuid>().ok().map(|id| (id, object.clone()))),
                _ => {}
            }
        }
        Ok(survey)
    }

    pub fn newest_version(&self) -> u64 {
        self.maps.last_key_value().map_or(0, |(version, _)| *version)
    }

    pub fn has(&self, node: Uuid) -> bool {
        self.heartbeats.contains_key(&node)
    }

    /// How long before `observer`'s last heartbeat `node`'s was. Both times are the store's, so no node's clock counts.
    pub fn silence(&self, node: Uuid, observer: Uuid) -> Option<Duration> {
        let time = |id| self.heartbeats.get(&id).map(|object| object.last_modified);
        Some((time(observer)? - time(node)?).to_std().unwrap_or_default())
    }

    /// Removes old versions, and the heartbeats of nodes that are long gone.
    pub async fn tidy(&self, store: &Store, map: &Map, observer: Uuid) -> Result<()> {
        let is_gone = |id| map.member(id).is_none() && self.silence(id, observer) > Some(FORGOTTEN);
        let heartbeats = self.heartbeats.iter().filter(|(id, _)| is_gone(**id)).map(|(_, object)| object);
        let doomed = Vec::from_iter(self.maps.values().rev().skip(KEPT_VERSIONS).chain(heartbeats).cloned());
        if !doomed.is_empty() {
            store.delete(doomed).await?;
        }
        Ok(())
    }
}

fn map_path(version: u64) -> Path {
    Path::from(format!("{FOLDER}/{version:020}.map"))
}

pub(super) fn heartbeat_path(node: Uuid) -> Path {
    Path::from(format!("{FOLDER}/{node}.node"))
}

/// Gives nothing if the version has been removed since it was listed.
///
/// A map holds nothing that the nodes cannot work out again, so a damaged one counts as empty, and they join anew.
pub(super) async fn read(store: &Store, version: u64) -> Result<Option<Map>> {
    let path = map_path(version);
    let Some(bytes) = store.get(&path).await? else { return Ok(None) };
    let stored = serde_json::from_slice::<Stored>(&bytes).ok().filter(|it| it.crc32 == checksum(it.format, &it.map));
    if let Some(newer) = stored.as_ref().filter(|stored| stored.format > FORMAT) {
        return Err(Error::newer_format(path, newer.format));
    }
    let map = stored.and_then(|stored| serde_json::from_value(stored.map).ok()).filter(Map::is_sound);
    let map = map.unwrap_or_else(|| {
        tracing::error!("{path} is damaged, so the nodes join anew");
        Map::default()
    });
    Ok(Some(Map { version, ..map }))
}

/// Puts the next version, unless that is taken. A put also succeeds in a slot that has been emptied,
/// so only the next listing shows what came of it.
pub(super) async fn propose(store: &Store, map: &Map) -> Result<()> {
    let value = serde_json::to_value(map).map_err(Error::internal)?;
    let stored = Stored { format: FORMAT, put: new_id(), crc32: checksum(FORMAT, &value), map: value };
    store.create(&map_path(map.version + 1), serde_json::to_vec(&stored).map_err(Error::internal)?).await.map(drop)
}

fn checksum(format: u32, map: &serde_json::Value) -> u32 {
    crc32fast::hash(format!("{format} {map}").as_bytes())
}
