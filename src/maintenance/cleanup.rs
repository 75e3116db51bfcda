//! Removes the base table's old versions, and the files that no version that stays refers to.
//!
//! Files are listed first and judged afterwards, with the turn to commit held. Any job of this node
//! that wrote a listed file has ended by then, so one that no version names is an orphan. A job of
//! another node is stopped by the commit that precedes the sweep, so orphans wait while one is known to run.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use object_store::ObjectMeta;

use super::base::Base;
use super::ledger::{self, Entry, Ledger};
use super::{Progress, blobs};
use crate::error::{Error, Result};
use crate::format::dataset::layout::{BLOBS, DATA, DELETIONS, INDEXES, KEY_INDEXES, TRANSACTIONS};
use crate::format::dataset::{Dataset, Edit, Settings, Version, list_versions};
use crate::runtime;

/// Another program may take this long between writing a file and committing it. It is Lance's own figure.
const FOREIGN_GRACE: Duration = Duration::from_secs(7 * 24 * 3600);
/// After this long, removing an orphan is worth the work that other nodes' jobs lose by it.
const BUSY_GRACE: Duration = Duration::from_secs(24 * 3600);
/// Reads that began before the last commit get this long to end, so that they do not keep a whole copy of the table.
const SHORT_READ: Duration = Duration::from_millis(250);

type Listing = BTreeMap<Entry, Vec<ObjectMeta>>;

#[derive(Default)]
pub(super) struct Cleaner {
    ledger: Ledger,
}

/// Which of the files that no version names are to stay.
#[derive(Clone, Copy)]
struct Spares {
    foreign: bool,
    young: bool,
}

/// What is to go.
#[derive(Default)]
struct Verdict {
    versions: Vec<Version>,
    entries: Vec<Entry>,
    has_own_orphans: bool,
}

impl Cleaner {
    /// Must not run beside a compaction or an index build of this node.
    pub async fn run(&mut self, base: &Base, older_than: Option<Duration>, progress: &Progress) -> Result<()> {
        if self.sweep(base, older_than, progress).await?.is_none() {
            return Ok(());
        }
        // On a full disk, what the first sweep removed may have made room for the commit.
        self.sweep(base, older_than, progress).await?.map_or(Ok(()), Err)
    }

    /// Gives the error of the commit, if that kept it from removing orphans. The rest is removed even so.
    async fn sweep(&mut self, base: &Base, older_than: Option<Duration>, progress: &Progress) -> Result<Option<Error>> {
        let first = base.latest().await?.dataset().clone();
        let (store, root) = (first.store(), first.root());
        if base.shards.pinned_versions().iter().any(|&version| version < first.version()) {
            tokio::time::sleep(SHORT_READ).await;
        }
        let mut listing = list_files(&first).await?;
        let mut versions = list_versions(store, root).await?;
        versions.retain(|version| version.number <= first.version());
        self.ledger.read(&first, versions.iter().map(|version| version.number).collect()).await?;
        let spares_foreign = first.has_detached_versions().await?;

        let needs = match &base.partners {
            Some(partners) => partners.needs().await?,
            None => Vec::new(),
        };

        let judging = base.holds.versions.write().await;
        let mut turn = base.turn().await?;
        let head = turn.head().clone();
        self.ledger.read(&first, (first.version() + 1..=head.dataset().version()).collect()).await?;
        let retention = older_than.or(head.settings().retention);
        let mut pinned = [base.shards.pinned_versions(), base.holds.read_versions()].concat();
        for node in &needs {
            pinned.extend(node.versions.iter().copied().chain(node.served..head.dataset().version()));
        }
        let spares = Spares { foreign: spares_foreign, young: needs.iter().any(|node| node.is_writing) };
        let mut verdict = self.judge(head.dataset(), &listing, &versions, retention, &pinned, spares).await?;
        let mut failure = None;
        if verdict.has_own_orphans {
            let settings = Settings { swept_at: head.dataset().version(), ..head.settings().clone() };
            let committed = turn.commit(&head, &Edit { settings: Some(settings), ..Edit::default() }).await;
            if !matches!(committed, Ok(true)) {
                failure = committed.err();
                // The commit that won may name them. The next cleanup will know.
                verdict.entries.retain(|entry| self.ledger.last_use(entry).is_some());
            }
        }
        let staged_bytes = if spares.young { 0 } else { self.remove_staged_files(base, &first)? };
        drop(turn);

        // Manifests go first, so that no version is left with part of its files.
        let (count, bytes) = (verdict.versions.len() as u64, first.remove_versions(verdict.versions).await?);
        drop(judging);
        progress.add(|report| {
            report.versions_removed += count;
            report.bytes_removed += bytes + staged_bytes;
        });
        let objects = verdict.entries.iter().filter_map(|entry| listing.remove(entry)).flatten();
        // A compaction may have copied descriptors of the blobs that lie beside a data file.
        let (mut blobs, objects): (Vec<_>, _) = objects.partition(|object| object.location.extension() == Some("blob"));
        let bytes = store.delete(objects).await?;
        progress.add(|report| report.bytes_removed += bytes);
        for entry in &verdict.entries {
            self.ledger.forget(entry);
            if [INDEXES, KEY_INDEXES].contains(&entry.kind.as_str()) && store.local_path(root).is_some() {
                store.delete_folder(&root.clone().join(&*entry.kind).join(&*entry.name)).await?;
            }
        }
        let gone: HashSet<_> = verdict.entries.into_iter().collect();
        if !gone.is_empty() {
            store.cache().forget(|path| Entry::of(root, path).is_some_and(|entry| gone.contains(&entry)));
        }

        // The ledger knows of files that another program's cleanup has removed.
        self.ledger.keep_blob_files(|entry, last_use| last_use > first.version() || listing.contains_key(entry));
        let is_ours = |object: &ObjectMeta| Entry::of(root, &object.location).is_some_and(|entry| entry.is_ours());
        // The change feed gives the descriptors of rows that have been replaced since.
        let feed = head.dataset().streams().feed.map_or(Duration::ZERO, |feed| feed.retention);
        let may_go = |object: &ObjectMeta| {
            is_older(object, feed) && (is_ours(object) || !spares_foreign && is_older(object, FOREIGN_GRACE))
        };
        blobs.extend(store.list(&root.clone().join(BLOBS)).await?.into_iter().filter(may_go));
        let bytes = Box::pin(blobs::sweep(base, head.dataset(), &mut self.ledger, blobs)).await?;
        progress.add(|report| report.bytes_removed += bytes);
        Ok(failure)
    }

    /// A put to a local disk goes through `<name>#<n>`, which listings hide and a crash leaves behind.
    fn remove_staged_files(&self, base: &Base, dataset: &Dataset) -> Result<u64> {
        let Some(root) = dataset.store().local_path(dataset.root()) else { return Ok(0) };
        let children = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|child| child.path());
        let name = |path: &PathBuf| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut bytes = 0;
        for kind in [BLOBS, DATA, DELETIONS, INDEXES, KEY_INDEXES] {
            for path in children(root.join(kind)) {
                let entry = Entry { kind: kind.into(), name: name(&path).split('#').take(1).collect() };
                let is_uploading = base.holds.leases.covers(&format!("{kind}/{}", entry.name));
                if !entry.is_ours() || self.ledger.last_use(&entry).is_some() || is_uploading {
                    continue;
                }
                for staged in children(path.clone()).chain([path.clone()]).filter(|file| name(file).contains('#')) {
                    bytes += staged.metadata().map_or(0, |file| file.len());
                    std::fs::remove_file(&staged)
                        .map_err(|error| Error::Unavailable(format!("cannot remove {}: {error}", staged.display())))?;
                }
                // This fails unless it is a folder, and now empty.
                let _ = std::fs::remove_dir(path);
            }
        }
        Ok(bytes)
    }

    async fn judge(
        &self,
        head: &Dataset,
        listing: &Listing,
        versions: &[Version],
        retention: Option<Duration>,
        pinned: &[u64],
        spares: Spares,
    ) -> Result<Verdict> {
        // A version's age counts from when the next one replaced it, since until then readers could open it.
        let is_expired = |pair: &&[Version]| retention.is_some_and(|retention| is_older(&pair[1].object, retention));
        let (expired, kept) = versions.split_at(versions.windows(2).take_while(is_expired).count());
        let oldest_kept = kept.first().map_or(0, |version| version.number);

        let mut held: BTreeSet<_> = head.referenced_versions().await?;
        held.retain(|&version| version < oldest_kept);
        held.extend(pinned);
        let mut in_use: HashSet<_> = ledger::entries(head).into_iter().collect();
        for &number in &held {
            let Some(version) = head.at(number).await? else { continue };
            in_use.extend(ledger::entries(&version));
        }

        let mut verdict = Verdict::default();
        verdict.versions.extend(expired.iter().filter(|version| !held.contains(&version.number)).cloned());
        for (entry, objects) in listing.iter().filter(|(entry, _)| !in_use.contains(entry)) {
            let goes = match self.ledger.last_use(entry) {
                Some(last_use) => last_use < oldest_kept,
                None if entry.is_ours() && spares.young && !objects.iter().all(|it| is_older(it, BUSY_GRACE)) => false,
                None if entry.is_ours() => {
                    verdict.has_own_orphans = true;
                    true
                }
                None => !spares.foreign && objects.iter().all(|object| is_older(object, FOREIGN_GRACE)),
            };
            verdict.entries.extend(goes.then(|| entry.clone()));
        }
        Ok(verdict)
    }
}

/// An age of zero holds even if the store's clock is ahead of ours.
fn is_older(object: &ObjectMeta, age: Duration) -> bool {
    (runtime::now() - object.last_modified).to_std().unwrap_or_default() >= age
}

async fn list_files(dataset: &Dataset) -> Result<Listing> {
    let (root, mut listing) = (dataset.root(), Listing::new());
    for kind in [DATA, DELETIONS, INDEXES, KEY_INDEXES, TRANSACTIONS] {
        for object in dataset.store().list(&root.clone().join(kind)).await? {
            if let Some(entry) = Entry::of(root, &object.location) {
                listing.entry(entry).or_default().push(object);
            }
        }
    }
    Ok(listing)
}
