//! When and how generations are merged, and the base table is compacted and cleaned up.
//!
//! Work runs in two lanes. Merges, which are short, have one to themselves. Index builds,
//! compaction and cleanup share the other, so cleanup never sees the files of a job in progress.
//! Both commit through `Base`, one at a time, each on exactly the version that it last read.

mod adopt;
mod base;
mod cleanup;
mod columns;
mod compaction;
mod disk_use;
mod drop;
mod head;
mod indexes;
mod keys;
mod ledger;
mod merge;
mod progress;
mod promote;
mod repeats;
mod scheduler;
mod staging;
mod verify;

pub use adopt::{Adoption, is_served, prepare};
pub use drop::drop_table;
pub use progress::{Progress, Report};
pub use repeats::Keep;
pub use scheduler::Maintainer;
