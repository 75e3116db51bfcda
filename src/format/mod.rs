//! The bytes in the store. This is the only layer that knows Lance's internals.

pub mod blob;

pub mod btree_index;

pub mod bucket;

pub mod dataset;

pub mod file;

pub mod generation;

pub mod index;

pub mod ipc;

pub mod key_index;

pub mod notes;

pub mod shard_manifest;

pub mod shard_paths;

pub mod stock_index;

pub mod text_index;

pub mod vector_index;

pub mod wal;
