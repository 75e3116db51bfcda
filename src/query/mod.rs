//! How the answers of many segments become one.

mod explain;
mod fetch;
mod formula;
mod get;
mod others;
mod ranking;
mod scan;
mod search;
mod select;

pub mod filter;

pub mod text;

pub mod vector;

pub use explain::{Step, Trace};
pub use fetch::{Fetch, Rows};
pub use formula::Formula;
pub use get::{get, locate};
pub use others::{Holder, Share, Whole};
pub use scan::{allowed, count, scan};
pub use search::{Search, search};
pub use select::Select;

use crate::index::RowId;

/// A row that a search found.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hit {
    /// Its segment's position in the view.
    pub segment: usize,
    pub row: RowId,
    /// A distance or a score.
    pub value: f32,
}
