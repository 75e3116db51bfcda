//! The notes of the shards that a table had before it was resharded.
//!
//! They stay where they are until they expire, so a resharding copies none. A row's note is looked up in the old shard
//! that had its key, and a producer's or a round's in all of them. Nothing here changes, so any node may ask.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::seal::{SHARDS_AT_ONCE, Sealed};
use super::sequencer::{ALL, rows_done};
use super::write::Columns;
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::bucket::buckets;
use crate::format::dataset::{Dataset, Retired, Sharding};
use crate::format::notes::{Note, file, keys};
use crate::format::wal::Origin;
use crate::schema::Keys;

pub struct Ancestry {
    base: Arc<Dataset>,
    now: u64,
}

/// One key's note in each shard of a retired sharding.
struct Everywhere(Vec<Option<Note>>);

impl Cached for Everywhere {
    fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

impl Ancestry {
    /// Gives nothing if no earlier shard has a note that is of use.
    pub fn of(base: &Arc<Dataset>) -> Option<Self> {
        let last_expiry = base.retired().iter().map(|retired| retired.notes_expire).max()?;
        let now = crate::runtime::unix_seconds();
        (last_expiry > now).then(|| Self { base: base.clone(), now })
    }

    /// Those of a request's rows that no earlier shard has dealt with, or `None` if every shard was done with it.
    ///
    /// A shard that had the request in part counts the rows that it had, so it fails unless `rows` are the whole request.
    pub async fn undone(&self, origin: &Origin, rows: &Columns, is_whole: bool) -> Result<Option<Vec<u32>>> {
        let mut left = Vec::from_iter(0..rows.rows() as u32);
        if origin.producer.is_empty() {
            return Ok(Some(left));
        }
        // Each sharding was given only the rows that those before it had left.
        for retired in self.oldest_first() {
            let marks = self.everywhere(retired, &keys::progress(&origin.producer)).await?;
            let mut done = Vec::from_iter(marks.into_iter().map(|mark| rows_done(mark, origin)));
            if done.iter().all(|&rows| rows == ALL) {
                return Ok(None);
            } else if !is_whole && done.iter().any(|rows| (1..ALL).contains(rows)) {
                let reason = "an earlier shard of the table had part of this batch, so send it whole, with no `shards`";
                return Err(Error::invalid(reason));
            } else if done.iter().any(|&rows| rows > 0) {
                let buckets = buckets_of(retired.sharding, rows)?;
                left.retain(|&row| {
                    let done = &mut done[buckets[row as usize] as usize];
                    std::mem::replace(done, done.saturating_sub(1)) == 0
                });
            }
        }
        Ok(Some(left))
    }

    /// The producer's highest number whose batch every shard of some earlier sharding has applied.
    pub async fn last_applied(&self, producer: &str) -> Result<Option<u64>> {
        let mut last = None;
        for retired in self.oldest_first() {
            let notes = self.everywhere(retired, &keys::applied(producer)).await?;
            last = last.max(notes.into_iter().min().flatten().map(|[number, _]| number));
        }
        Ok(last)
    }

    /// The greatest value that any earlier shard has for a key.
    pub(super) async fn greatest(&self, key: &[u8]) -> Result<Option<[u64; 2]>> {
        let mut greatest = None;
        for retired in self.oldest_first() {
            greatest = greatest.max(self.everywhere(retired, key).await?.into_iter().max().flatten());
        }
        Ok(greatest)
    }

    /// Fills in the newest note of each of `keys` that has none yet. The n-th key is about the n-th of `rows`.
    pub(super) async fn fill(&self, keys: &Keys, rows: &Columns, found: &mut [Option<Note>]) -> Result<()> {
        for retired in self.oldest_first().into_iter().rev() {
            let mut shares = BTreeMap::<u32, Vec<usize>>::new();
            for (at, bucket) in buckets_of(retired.sharding, rows)?.into_iter().enumerate() {
                if found[at].is_none() {
                    shares.entry(bucket).or_default().push(at);
                }
            }
            let sealed = &*Sealed::of(&self.base, retired).await?;
            let ask = |(bucket, share): (u32, Vec<usize>)| async move {
                let keys = Keys::from_iter(share.iter().map(|&at| keys.get(at)));
                Ok::<_, Error>(Vec::from_iter(share.into_iter().zip(self.find(sealed, bucket as usize, &keys).await?)))
            };
            let asked = stream::iter(Vec::from_iter(shares.into_iter().map(ask))).buffered(SHARDS_AT_ONCE);
            asked.try_concat().await?.into_iter().for_each(|(at, note)| found[at] = note);
        }
        Ok(())
    }

    fn oldest_first(&self) -> Vec<&Retired> {
        self.base.retired().iter().filter(|retired| retired.notes_expire > self.now).collect()
    }

    /// Every write of a producer asks for the same key, so the answer is cached.
    async fn everywhere(&self, retired: &Retired, key: &[u8]) -> Result<Vec<Option<[u64; 2]>>> {
        let load = || async {
            let (sealed, keys) = (Sealed::of(&self.base, retired).await?, Keys::from_iter([key]));
            let asked = Vec::from_iter((0..sealed.0.len()).map(|bucket| self.find(&sealed, bucket, &keys)));
            stream::iter(asked).buffered(SHARDS_AT_ONCE).try_concat().await.map(Everywhere)
        };
        let cache = self.base.store().cache();
        let notes = cache.get_or_load(self.base.root(), retired.id ^ keys::fingerprint(key), load).await?;
        Ok(notes.0.iter().map(|note| note.and_then(|note| note.value_at(self.now))).collect())
    }

    async fn find(&self, sealed: &Sealed, bucket: usize, keys: &Keys) -> Result<Vec<Option<Note>>> {
        let ((paths, manifest), mut found) = (&sealed.0[bucket], vec![None; keys.len()]);
        for listed in manifest.note_files().iter().rev() {
            if found.iter().any(Option::is_none) {
                let path = paths.notes.clone().join(listed.name.as_str());
                Box::pin(file::find(self.base.store(), &path, keys, &mut found)).await?;
            }
        }
        Ok(found)
    }
}

fn buckets_of(sharding: Sharding, rows: &Columns) -> Result<Vec<u32>> {
    if sharding.shards == 1 {
        return Ok(vec![0; rows.rows()]);
    }
    let column = sharding.column.and_then(|column| rows.get(column));
    buckets(column.ok_or_else(|| Error::internal("rows lack the column that routed them"))?, sharding.shards)
}
