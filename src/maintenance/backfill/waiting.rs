//! Values that wait to be written in the order of their rows, in a temporary file once they outgrow their memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::interleave;

use crate::budget::{Budget, Reservation};
use crate::error::{Error, Result};
use crate::format::ipc;

/// A sorted run is stored in pieces of this size, and a merge holds one piece of each run.
const PIECE_BYTES: usize = 128 << 10;
/// A run is at most this share of a job's memory, so that little more is spilled than has to be.
const RUNS_IN_MEMORY: usize = 8;
/// What an array costs besides its buffers.
const ARRAY_BYTES: usize = 256;
/// For each row, its offset and its place in the order of a merge.
const ROW_BYTES: usize = 16;

/// Values for some rows of one fragment.
struct Piece {
    /// Ascending.
    offsets: Vec<u32>,
    bytes: usize,
    held: Option<ArrayRef>,
    spilled: Range<u64>,
}

impl Piece {
    fn held_bytes(&self) -> usize {
        if self.held.is_some() { self.bytes } else { 0 }
    }
}

pub(super) struct Waiting {
    fragments: BTreeMap<u32, Vec<Piece>>,
    budget: Budget,
    held: Reservation,
    offsets: Reservation,
    /// It has no name, so not even a crash leaves it behind.
    file: Option<Arc<File>>,
    spilled_bytes: u64,
}

impl Waiting {
    pub fn new(budget: &Budget) -> Self {
        let (held, offsets) = (budget.reserve(0), budget.reserve(0));
        Self { fragments: BTreeMap::new(), budget: budget.clone(), held, offsets, file: None, spilled_bytes: 0 }
    }

    /// Of the fragments that have values waiting and that `may_be`, the one with the most of them in memory.
    pub fn largest(&self, may_be: impl Fn(u32) -> bool) -> Option<u32> {
        let fragments = self.fragments.iter().filter(|(id, _)| may_be(**id));
        fragments.max_by_key(|(_, pieces)| pieces.iter().map(Piece::held_bytes).sum::<usize>()).map(|(id, _)| *id)
    }

    /// What is spilled is written twice. So values get two jobs' memory, and only a run's while the node has under
    /// half of its own left.
    pub fn is_full(&self) -> bool {
        let (job, is_short) = (self.budget.job_bytes(), self.budget.reserved() > self.budget.limit() / 2);
        self.held.bytes() > if is_short { job / RUNS_IN_MEMORY } else { 2 * job }
    }

    pub fn spilled_bytes(&self) -> u64 {
        self.spilled_bytes
    }

    /// No offset comes twice for one fragment.
    pub fn add(&mut self, fragment: u32, offsets: Vec<u32>, values: ArrayRef) {
        let bytes = values.get_buffer_memory_size() + ARRAY_BYTES;
        self.held.resize(self.held.bytes() + bytes);
        self.offsets.resize(self.offsets.bytes() + offsets.len() * ROW_BYTES);
        self.fragments.entry(fragment).or_default().push(Piece { offsets, bytes, held: Some(values), spilled: 0..0 });
    }

    pub fn take(&mut self, fragment: u32) -> Sorted {
        let pieces = self.fragments.remove(&fragment).unwrap_or_default();
        let sorted = self.sort(pieces);
        self.offsets.resize(self.offsets.bytes() - sorted.count() * ROW_BYTES);
        sorted
    }

    pub fn make_room(&mut self) -> Result<()> {
        let run_bytes = self.budget.job_bytes() / RUNS_IN_MEMORY;
        while self.is_full()
            && let Some(fragment) = self.largest(|_| true)
        {
            let (pieces, mut taken) = (self.fragments.entry(fragment).or_default(), 0);
            let fits = |piece: &mut Piece| {
                let fits = piece.held.is_some() && taken <= run_bytes;
                taken += piece.held_bytes();
                fits
            };
            let run = pieces.extract_if(.., fits).collect();
            let mut run = self.sort(run);
            while let Some((offsets, values)) = run.next(u32::MAX, PIECE_BYTES)? {
                let spilled = self.write(values)?;
                let piece = Piece { offsets, bytes: (spilled.end - spilled.start) as usize, held: None, spilled };
                self.fragments.entry(fragment).or_default().push(piece);
            }
        }
        Ok(())
    }

    fn sort(&mut self, pieces: Vec<Piece>) -> Sorted {
        let bytes = pieces.iter().map(Piece::held_bytes).sum();
        self.held.resize(self.held.bytes() - bytes);
        let mut order = Vec::with_capacity(pieces.iter().map(|piece| piece.offsets.len()).sum());
        for (number, piece) in (0..).zip(&pieces) {
            order.extend((0..).zip(&piece.offsets).map(|(at, &offset)| (offset, number, at)));
        }
        order.sort_unstable();
        Sorted { pieces, order, next: 0, file: self.file.clone(), _memory: self.budget.reserve(bytes) }
    }

    fn write(&mut self, values: ArrayRef) -> Result<Range<u64>> {
        let (bytes, start) = (ipc::write(&RecordBatch::try_from_iter([("values", values)])?)?, self.spilled_bytes);
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(Arc::new(tempfile::tempfile().map_err(failed)?)),
        };
        file.write_all_at(&bytes, start).map_err(failed)?;
        self.spilled_bytes += bytes.len() as u64;
        Ok(start..self.spilled_bytes)
    }
}

/// Gives the values of some pieces in the order of their rows.
pub(super) struct Sorted {
    pieces: Vec<Piece>,
    /// Each row's offset, piece, and place in that.
    order: Vec<(u32, u32, u32)>,
    next: usize,
    file: Option<Arc<File>>,
    _memory: Reservation,
}

impl Sorted {
    pub fn count(&self) -> usize {
        self.order.len()
    }

    /// One more than the last offset.
    pub fn end(&self) -> u32 {
        self.order.last().map_or(0, |(offset, ..)| offset + 1)
    }

    /// The offset that comes next.
    pub fn peek(&self) -> Option<u32> {
        self.order.get(self.next).map(|(offset, ..)| *offset)
    }

    /// The next offsets below `end`, and their values, which take about `bytes` at most.
    pub fn next(&mut self, end: u32, bytes: usize) -> Result<Option<(Vec<u32>, ArrayRef)>> {
        let (mut offsets, mut picks, mut taken) = (Vec::new(), Vec::new(), 0);
        let (mut sources, mut places) = (Vec::new(), foldhash::HashMap::default());
        while let Some(&(offset, number, at)) = self.order.get(self.next).filter(|next| next.0 < end && taken < bytes) {
            let piece = &mut self.pieces[number as usize];
            let values = match &mut piece.held {
                Some(values) => values,
                none => none.insert(read(self.file.as_ref().expect("the piece was spilled"), &piece.spilled)?),
            };
            let source = *places.entry(number).or_insert_with(|| {
                sources.push(values.clone());
                sources.len() - 1
            });
            if at as usize + 1 == piece.offsets.len() {
                piece.held = None;
            }
            taken += piece.bytes / piece.offsets.len();
            offsets.push(offset);
            picks.push((source, at as usize));
            self.next += 1;
        }
        if offsets.is_empty() {
            return Ok(None);
        }
        let sources: Vec<&dyn Array> = sources.iter().map(AsRef::as_ref).collect();
        Ok(Some((offsets, interleave(&sources, &picks)?)))
    }
}

fn read(file: &File, range: &Range<u64>) -> Result<ArrayRef> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start).map_err(failed)?;
    Ok(ipc::read_own(bytes.into())?.column(0).clone())
}

fn failed(error: io::Error) -> Error {
    Error::Unavailable(format!("a backfill's temporary file in {} failed: {error}", std::env::temp_dir().display()))
}
