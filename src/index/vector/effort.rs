//! How far a search goes, by default and under a caller's `ef`.

/// A search for up to this many rows keeps a shorter list, and its walks may end early.
const FEW_ROWS: usize = 10;
/// Other searches for up to this many rows do the same work.
const USUAL_ROWS: usize = 100;
/// The `ef` at which a sweep tries as hard as it does by default.
const USUAL_EF: f64 = 100.0;

/// How hard a search tries.
#[derive(Debug, Clone, Copy)]
pub struct Effort {
    /// How many candidates are kept. Walks go at least as far as the last of them.
    pub width: usize,
    /// About how many rows walks cover, the margin included. Rougher scores need lists of a multiple of this.
    pub depth: usize,
    /// The beam that each graph gets, however little it has to offer: at least `beam`, and `beam_growth`
    /// times the square root of its size, since a larger graph has more dead ends.
    pub beam: usize,
    pub beam_growth: f64,
    /// Walks also go `margin` beyond the candidate in this place, as a share of its score.
    pub anchor: usize,
    pub margin: f64,
    /// A walk may end before its last candidate once it is this many margins out, as it soon is in easy data.
    pub far_enough: Option<f64>,
    /// Whatever else holds, a walk goes on this many times as long as it took to find its last anchor.
    pub persistence: f64,
    /// A sweep keeps all that may be among this many best, and goes on this many times as long as is usual.
    pub rows: usize,
    pub patience: f64,
}

impl Effort {
    const USUAL: Self = Self {
        width: 160,
        depth: 160,
        beam: 24,
        beam_growth: 0.3,
        anchor: 10,
        margin: 0.22,
        far_enough: None,
        persistence: 2.2,
        rows: USUAL_ROWS,
        patience: 1.0,
    };

    /// For the `k` nearest rows. A caller's `ef` is the beam of every graph, as in plain HNSW.
    pub fn new(k: usize, ef: Option<usize>) -> Self {
        let mut effort = Self { rows: k, ..Self::USUAL };
        if let Some(ef) = ef {
            let width = ef.max(k.saturating_add(k / 2).saturating_add(8));
            let (depth, beam, anchor, patience) = (width, width, width / 4, width as f64 / USUAL_EF);
            return Self {
                width,
                depth,
                beam,
                beam_growth: 0.0,
                anchor,
                margin: 0.0,
                persistence: 0.0,
                patience,
                ..effort
            };
        }
        if k <= FEW_ROWS {
            return Self { width: 120, beam_growth: 0.2, margin: 0.18, far_enough: Some(1.7), ..effort };
        }
        let mut tier = USUAL_ROWS;
        while tier < k {
            (effort, tier) = (effort.widened(), tier.saturating_mul(4));
        }
        Self { rows: k, ..effort }
    }

    pub fn widened(self) -> Self {
        let [width, depth, beam, anchor, rows] =
            [self.width, self.depth, self.beam, self.anchor, self.rows].map(|count| count.saturating_mul(4));
        Self { width, depth, beam, anchor, rows, far_enough: None, ..self }
    }

    /// For scores with errors of no known size.
    pub fn rough(self) -> Self {
        Self { width: self.depth, ..self }.widened()
    }
}
