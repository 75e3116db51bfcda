//! The bytes in the store. This is the only layer that knows Lance's internals.

pub mod btree_index;

pub mod dataset;

pub mod file;

pub mod generation;

pub mod index;

pub mod key_index;

pub mod text_index;

pub mod vector_index;
