//! What the store holds, and how much of that a power cut would leave.
//!
//! A folder's changes become durable in their order, and with no regard to those of other folders.
//! A file's bytes are synced before it gets its name.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use object_store::path::Path;
use object_store::{Error, ObjectMeta, Result};
use rand::RngExt;
use rand::rngs::StdRng;

#[derive(Debug, Clone, Hash)]
pub enum Call {
    Put {
        path: Path,
        source: Source,
        only_new: bool,
    },
    Get(Path),
    /// One page.
    List {
        prefix: Path,
        after: Option<Path>,
    },
    Folders(Path),
    Delete(Path),
    Sync(Path),
}

#[derive(Clone)]
pub enum Source {
    Bytes(Bytes),
    Copy(Path),
}

#[derive(Default)]
pub struct Reply {
    pub objects: Vec<Object>,
    pub folders: Vec<Path>,
    pub has_more: bool,
    pub is_fatal: bool,
}

#[derive(Clone)]
pub struct Object {
    pub meta: ObjectMeta,
    pub bytes: Bytes,
}

struct Change {
    path: Path,
    before: Option<Object>,
    after: Option<Object>,
}

pub struct Disk {
    objects: BTreeMap<String, Object>,
    page_length: usize,
    /// By folder, oldest first.
    unsynced: BTreeMap<Path, Vec<Change>>,
    /// The objects that have become durable since this was last emptied, in that order.
    pub durable: Vec<Object>,
}

/// Bytes stay out of the record, since Lance writes its maps in any order.
impl std::hash::Hash for Source {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}

impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
            Self::Copy(path) => write!(f, "{path}"),
        }
    }
}

impl Call {
    /// The folder that it changes or syncs.
    pub fn folder(&self) -> Option<Path> {
        match self {
            Self::Put { path, .. } | Self::Delete(path) => path.parent(),
            Self::Sync(folder) => Some(folder.clone()),
            _ => None,
        }
    }
}

pub fn already_exists(path: &Path) -> Error {
    Error::AlreadyExists { path: path.to_string(), source: "the name is taken".into() }
}

impl Disk {
    pub fn new(page_length: usize) -> Self {
        Self { objects: BTreeMap::new(), page_length, unsynced: BTreeMap::new(), durable: Vec::new() }
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.values()
    }

    /// A change shows at once, and is durable only after `sync`.
    pub fn carry_out(&mut self, call: &Call, now: DateTime<Utc>) -> Result<Reply> {
        let mut reply = Reply::default();
        match call {
            Call::Put { path, only_new: true, .. } if self.objects.contains_key(path.as_ref()) => {
                return Err(already_exists(path));
            }
            Call::Put { path, source, .. } => {
                let bytes = match source {
                    Source::Bytes(bytes) => bytes.clone(),
                    Source::Copy(from) => self.get(from)?.bytes,
                };
                let (location, size) = (path.clone(), bytes.len() as u64);
                let meta = ObjectMeta { location, last_modified: now, size, e_tag: None, version: None };
                self.change(path, Some(Object { meta, bytes }));
            }
            Call::Get(path) => reply.objects.push(self.get(path)?),
            Call::List { prefix, after } => {
                let mut listed = self.under(prefix, after.as_ref());
                reply.objects.extend(listed.by_ref().take(self.page_length).cloned());
                reply.has_more = listed.next().is_some();
            }
            Call::Folders(prefix) => {
                let mut folders = BTreeSet::new();
                for object in self.under(prefix, None) {
                    let mut parts = object.meta.location.prefix_match(prefix).unwrap();
                    match (parts.next(), parts.next()) {
                        (Some(folder), Some(_)) => _ = folders.insert(folder),
                        _ => reply.objects.push(object.clone()),
                    }
                }
                reply.folders.extend(folders.into_iter().map(|folder| prefix.clone().join(folder)));
            }
            Call::Delete(path) => self.change(path, None),
            Call::Sync(_) => {}
        }
        Ok(reply)
    }

    pub fn sync(&mut self, folder: &Path) {
        self.durable.extend(self.unsynced.remove(folder).into_iter().flatten().filter_map(|change| change.after));
    }

    /// Undoes some of the changes that were not synced, and returns how many.
    pub fn lose_power(&mut self, random: &mut StdRng) -> usize {
        let mut lost = 0;
        for (_, mut changes) in std::mem::take(&mut self.unsynced) {
            let kept = if random.random() { 0 } else { random.random_range(0..=changes.len()) };
            for Change { path, before, .. } in changes.drain(kept..).rev() {
                self.set(&path, before);
                lost += 1;
            }
            self.durable.extend(changes.into_iter().filter_map(|change| change.after));
        }
        lost
    }

    fn get(&self, path: &Path) -> Result<Object> {
        let missing = || Error::NotFound { path: path.to_string(), source: "there is no such object".into() };
        self.objects.get(path.as_ref()).cloned().ok_or_else(missing)
    }

    fn under(&self, prefix: &Path, after: Option<&Path>) -> impl Iterator<Item = &Object> + use<'_> {
        let prefix = if prefix.as_ref().is_empty() { String::new() } else { format!("{prefix}/") };
        let start = after.map_or(prefix.clone(), Path::to_string);
        let later = self.objects.range((Bound::Excluded(start), Bound::Unbounded));
        later.take_while(move |(name, _)| name.starts_with(&prefix)).map(|(_, object)| object)
    }

    fn change(&mut self, path: &Path, after: Option<Object>) {
        let change = Change { path: path.clone(), before: self.set(path, after.clone()), after };
        self.unsynced.entry(path.parent().unwrap_or_default()).or_default().push(change);
    }

    fn set(&mut self, path: &Path, object: Option<Object>) -> Option<Object> {
        match object {
            Some(object) => self.objects.insert(path.to_string(), object),
            None => self.objects.remove(path.as_ref()),
        }
    }
}
