//! STUB
#![allow(unused)]
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use object_store::path::Path;
use tokio::sync::watch;
use crate::{error::{Error, Result}, format::dataset::Dataset, runtime::Runtimes, shard::ShardSet, store::Store};
#[derive(Debug, Clone, Default)]
pub struct Report { pub rows_flushed: u64, pub rows_merged: u64, pub rows_rewritten: u64, pub rows_checked: u64, pub bytes_written: u64, pub bytes_removed: u64, pub bytes_checked: u64, pub versions_removed: u64, pub problems: Vec<String> }
pub struct Progress(watch::Sender<(String, Report)>);
impl Progress {
    pub fn new() -> (Self, watch::Receiver<(String, Report)>) { let (s, r) = watch::channel(Default::default()); (Self(s), r) }
    pub fn stage(&self, stage: &str) { self.0.send_modify(|s| s.0 = stage.into()) }
    pub fn add(&self, f: impl FnOnce(&mut Report)) { self.0.send_modify(|s| f(&mut s.1)) }
}
pub struct Maintainer;
impl Maintainer {
    pub fn start(shards: Arc<ShardSet>, runtimes: Runtimes) -> Arc<Self> { Arc::new(Self) }
    pub async fn stop(&self) {}
    pub fn last_error(&self) -> Option<Error> { None }
    pub async fn compact(&self, p: &Progress) -> Result<()> { todo!() }
    pub async fn optimize(&self, older_than: Option<Duration>, retention: Option<Duration>, p: &Progress) -> Result<()> { todo!() }
    pub async fn verify(&self, p: &Progress) -> Result<()> { todo!() }
    pub async fn disk_use(&self) -> Result<BTreeMap<&'static str, u64>> { todo!() }
}
#[derive(Debug, Clone, Copy)]
pub enum Keep { First, Last }
#[derive(Debug, Clone, Default)]
pub struct Adoption { pub key: Vec<String>, pub repeated_keys: Option<Keep>, pub shards: Option<u32> }
pub async fn prepare(store: &Store, root: &Path, adoption: Adoption) -> Result<Option<Dataset>> { Dataset::latest(store, root).await }
pub async fn drop_table(store: &Store, dataset: Dataset, purge: bool) -> Result<Report> { todo!() }
pub fn is_served(dataset: &Dataset) -> bool { dataset.settings().is_some() }
