//! An inverted index with positions, and BM25 search over posting lists from any source.
//!
//! An [`Analyzer`] turns text into terms as Lance does. Each term has a [`List`] of the rows that
//! use it, which comes from a memtable's [`LiveText`], from a stored index, or from a [`Sieve`] over
//! rows that have no index. [`Terms::search`] ranks the rows of one fragment from such lists.

mod analyzer;
mod bm25;
mod census;
mod lengths;
mod live;
mod phrase;
mod postings;
mod run;
mod search;
mod sieve;
mod terms;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod tokenizer;
mod top;
mod vocabulary;

pub use analyzer::{Analyzer, options_in};
pub use bm25::{Bm25, Statistics};
pub use census::Census;
pub use lengths::{Lengths, Totals};
pub use live::{LiveText, TextSnapshot};
pub use postings::{List, TermRows, TermRowsBuilder, gallop};
pub use run::Piece;
pub use search::Search;
pub use sieve::Sieve;
pub use terms::{Clause, Stretch, Terms};
pub use top::{Place, Top};
