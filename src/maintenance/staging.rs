//! Deletes the files of a job that fails before it tries to commit them.
//!
//! Cleanup would too, but only after a commit of its own, for which a full disk has no room. And
//! until then each retry of the job would add another copy.

use object_store::path::Path;
use parking_lot::Mutex;

use crate::error::Result;
use crate::format::dataset::{Dataset, layout};
use crate::store::Store;

/// What a job has begun to write.
#[derive(Default)]
pub(super) struct Staging {
    files: Mutex<Vec<Path>>,
    folders: Mutex<Vec<Path>>,
}

impl Staging {
    pub fn data_file(&self, dataset: &Dataset, name: &str) {
        self.files.lock().push(dataset.root().clone().join(layout::DATA).join(name));
    }

    pub fn folder(&self, folder: &Path) {
        self.folders.lock().push(folder.clone());
    }

    /// Passes the job's outcome on. What cannot be deleted is left to cleanup.
    pub async fn finish<T>(self, store: &Store, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            for file in self.files.into_inner() {
                let _ = store.remove(&file).await;
            }
            for folder in self.folders.into_inner() {
                let _ = store.delete_folder(&folder).await;
            }
        }
        outcome
    }
}
