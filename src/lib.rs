//! Pennon, a write node for Lance tables. `ARCHITECTURE.md` is the map of this crate.
//!
//! The modules are listed from the top layer down, and each uses only those after it.

pub mod cli;

pub mod server;

pub mod cluster;

pub mod table;

pub mod maintenance;

pub mod shard;

pub mod query;

pub mod segment;

pub mod format;

pub mod index;

pub mod store;

pub mod budget;

pub mod schema;

pub mod runtime;

pub mod error;

pub mod secrets;
