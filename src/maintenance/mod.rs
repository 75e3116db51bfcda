//! When and how generations are merged, and the base table is compacted and cleaned up.
//!
//! Work runs in two lanes. Merges, which are short, have one to themselves. Index builds,
//! compaction and cleanup share the other, so cleanup never sees the files of a job in progress.
//! Both commit through `Base`, one at a time, each on exactly the version that it last read.

mod adopt;
mod alter;
mod backfill;
mod base;
mod blobs;
mod cleanup;
mod columns;
mod compaction;
mod data_files;
mod disk_use;
mod drop;
mod head;
mod holds;
mod indexes;
mod keyless;
mod keys;
mod leases;
mod ledger;
mod merge;
mod partners;
mod progress;
mod promote;
mod repair;
mod repeats;
mod reroute;
mod restore;
mod scheduler;
mod settled;
mod staging;
mod survey;
mod verify;

pub use adopt::{Adoption, prepare};
pub use alter::Altering;
pub use backfill::{Filled, Filling};
pub use drop::{drop_table, overwrite_table};
pub use holds::Holds;
pub use keyless::Successors;
pub use leases::Lease;
pub use partners::{Needs, Partners, Unmerged, Urge};
pub use progress::{Progress, Report};
pub use repair::repair;
pub use repeats::Keep;
pub use reroute::{declare_key, reshard};
pub use scheduler::Maintainer;
pub use settled::newest_settled;
