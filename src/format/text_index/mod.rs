//! Lance's inverted index: written from live postings, and read by Pennon's own search.
//!
//! An index segment has `metadata.lance`, and three files for each partition of its rows:
//!
//! | File | Content |
//! |---|---|
//! | `part_<n>_tokens.lance` | one FST from each term to its number |
//! | `part_<n>_invert.lance` | a row for each term number: postings, score bounds and positions |
//! | `part_<n>_docs.lance` | a row for each document number: its row address and length |
//!
//! Only the last names rows. Nulls and rows with no terms are not documents.

mod decode;
mod encode;
mod metadata;
mod partition;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub use read::StoredText;
pub use write::{build, promote, write};

use super::index::StoredIndex;
use crate::error::Result;
use crate::schema::TextOptions;

/// How many postings, or positions, Lance packs together.
const BLOCK: usize = 128;

/// The options that keep up an index, unless it has a setting that Pennon lacks.
pub async fn options_of(index: &StoredIndex) -> Result<Option<TextOptions>> {
    Ok(metadata::Metadata::read(index).await?.and_then(|metadata| metadata.options))
}

fn partition_file(partition: u64, file: &str) -> String {
    format!("part_{partition}_{file}")
}
