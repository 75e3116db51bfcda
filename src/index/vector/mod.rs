//! Nearest-neighbour search on 8-bit codes.
//!
//! A [`LiveVectors`] grows an HNSW graph while it is searched, and a [`Packed`] is such a graph at
//! rest. One [`Shortlist`] gathers candidates from any number of either, each with the least that
//! its true score can be, so that the caller knows which to compare exactly with the [`Query`].
//! A large table is searched by a [`Sweep`] through 1-bit sketches of the codes instead.
//!
//! A *score* orders rows as their distance does, but is cheaper and keeps more precision: the squared
//! Euclidean distance (between unit vectors, for cosine), or the negated dot product.

mod arena;
mod block;
mod clusters;
mod code;
mod column;
mod effort;
mod graph;
mod join;
mod kernel;
mod kmeans;
mod link;
mod live;
mod outline;
mod packed;
mod product;
mod query;
mod shortlist;
mod sketch;
mod tile;
mod walk;

#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

pub use code::{Code, Codes, Header};
pub use column::{Vectors, dimensions_of};
pub use effort::Effort;
pub use graph::{EDGES_CHOSEN, LEVELS};
pub use join::LINK_WIDTH;
pub use kernel::{Line, nearest_byte};
pub use kmeans::Centroids;
pub use link::LINK_BATCH;
pub use live::{LiveVectors, MAX_DIMENSIONS, VectorSnapshot};
pub use outline::Outline;
pub use packed::{Edges, Packed};
pub use product::{Codebook, ProductCodes};
pub use query::Query;
pub use shortlist::{Candidate, Method, Progress, Shortlist};
pub use sketch::{Cells, Sketch, Sketched, Sweep};
