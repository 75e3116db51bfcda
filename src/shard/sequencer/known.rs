//! The rows and notes of a shard as the next write finds them.

use std::sync::Arc;

use arrow::array::{ArrayRef, new_null_array};
use arrow::compute::interleave;
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::Result;
use crate::format::dataset::Streams;
use crate::format::notes::{Note, file};
use crate::index::{RowId, RowSet};
use crate::query::filter::Filter;
use crate::query::{self, Trace};
use crate::runtime::unix_seconds;
use crate::schema::{FieldId, Keys, TableSchema};
use crate::segment::{Masked, Segment};
use crate::shard::Ancestry;
use crate::shard::layers::Layers;
use crate::shard::notes::SharedNotes;
use crate::shard::state::State;
use crate::shard::write::Columns;

/// A segment keeps what it decodes for this many rows, where it would not for a large read.
const ROWS_PER_TAKE: usize = 256;
const PARALLEL_TAKES: usize = 8;

pub(super) struct Known {
    pub state: Arc<State>,
    pub streams: Arc<Streams>,
    /// In seconds since 1970.
    pub now: u64,
    layers: Arc<Layers>,
    waiting_notes: Vec<SharedNotes>,
    /// Newest first, and so the `waiting` ones first.
    segments: Vec<Arc<dyn Segment>>,
    waiting: usize,
    /// Like `segments`, it is set only for a write that looks rows up.
    pub ancestry: Option<Ancestry>,
}

impl Known {
    /// Knows only notes.
    pub fn new(state: Arc<State>, streams: Arc<Streams>, waiting_notes: Vec<SharedNotes>) -> Self {
        let layers = state.layers.load_full();
        Self {
            state,
            streams,
            now: unix_seconds(),
            layers,
            waiting_notes,
            segments: Vec::new(),
            waiting: 0,
            ancestry: None,
        }
    }

    pub fn with_rows(mut self, waiting: Vec<Arc<dyn Segment>>) -> Result<Self> {
        // A generation is retired only after a base version that holds it is in place, so the base is read last.
        let base = self.state.set()?.base();
        let upper = self.layers.above(base.dataset().merged_generation(self.state.paths.id));
        self.waiting = waiting.len();
        self.segments = waiting.into_iter().chain(upper.rev().map(|layer| layer.segment)).collect();
        self.ancestry = Ancestry::of(base.dataset());
        self.segments.push(base);
        Ok(self)
    }

    pub fn schema(&self) -> &TableSchema {
        &self.state.schema
    }

    /// The value of this shard's note, unless it has expired.
    pub async fn note(&self, key: &[u8]) -> Result<Option<[u64; 2]>> {
        Ok(self.own_notes(&Keys::from_iter([key])).await?[0].and_then(|note| note.value_at(self.now)))
    }

    /// As `note`, for one key about each of `rows`. A shard that had the row before a resharding may have the note.
    pub async fn notes(&self, keys: &Keys, rows: &Columns) -> Result<Vec<Option<[u64; 2]>>> {
        let mut found = self.own_notes(keys).await?;
        if let Some(ancestry) = self.ancestry.as_ref().filter(|_| !keys.is_empty()) {
            Box::pin(ancestry.fill(keys, rows, &mut found)).await?;
        }
        Ok(found.into_iter().map(|note| note?.value_at(self.now)).collect())
    }

    async fn own_notes(&self, keys: &Keys) -> Result<Vec<Option<Note>>> {
        let mut found: Vec<Option<Note>> = vec![None; keys.len()];
        for notes in self.waiting_notes.iter().chain(self.layers.memtables.iter().rev().map(|layer| &layer.notes)) {
            let notes = notes.read();
            if !notes.is_empty() {
                let open = found.iter_mut().zip(keys.iter()).filter(|(found, _)| found.is_none());
                open.for_each(|(found, key)| *found = notes.get(key));
            }
        }
        for stored in self.layers.note_files.iter().rev() {
            if found.iter().any(Option::is_none) {
                Box::pin(file::find(&self.state.store, &stored.path, keys, &mut found)).await?;
            }
        }
        Ok(found)
    }

    /// The stored row of each of `rows`, whose keys these are. In a table with no key there is none.
    pub async fn locate(&self, keys: &Keys, rows: usize) -> Result<Stored<'_>> {
        let mut places = query::locate(&self.segments, keys, (0..keys.len()).collect()).await?;
        places.resize(rows, None);
        Ok(Stored { known: self, places })
    }

    /// Keys of this shard, among which are all whose rows pass the filter. `check` is told how many are to be read.
    pub async fn candidates(&self, filter: &Filter, check: impl Fn(usize) -> Result<()>) -> Result<Vec<Columns>> {
        let number = self.state.bucket.map_or(0, |bucket| bucket.number as usize);
        let (view, _) = self.state.set()?.view_of(Some(number)).await?;
        let waiting = self.segments[..self.waiting].iter();
        let waiting = waiting.map(|segment| Masked { segment: segment.clone(), live: segment.rows().clone() });
        let (key, mut chunks, mut count) = (self.schema().key(), Vec::new(), 0);
        for masked in Vec::from_iter(waiting.chain(view.segments)) {
            let rows = filter.matching_in(self.schema(), &masked, usize::MAX, &Trace::default()).await?;
            count += rows.count();
            check(count)?;
            let mut scan = masked.segment.scan(rows, key.to_vec());
            while let Some(chunk) = scan.try_next().await? {
                let keys = Columns { ids: key.into(), arrays: chunk.columns };
                chunks.push(self.state.own_rows(keys)?);
            }
        }
        Ok(chunks)
    }
}

/// For each row of a write, the row that its key has now.
pub(super) struct Stored<'a> {
    known: &'a Known,
    places: Vec<Option<(usize, RowId)>>,
}

impl Stored<'_> {
    pub fn has(&self, row: u32) -> bool {
        self.places[row as usize].is_some()
    }

    /// The rows of the write that have a stored row, which passes the filter.
    pub async fn passing(&self, filter: Option<&Filter>) -> Result<Vec<u32>> {
        let mut passed = vec![RowSet::default(); self.known.segments.len()];
        self.places.iter().flatten().for_each(|&(segment, row)| passed[segment].insert(row));
        if let Some(filter) = filter {
            for (rows, segment) in passed.iter_mut().zip(&self.known.segments) {
                let masked = Masked { segment: segment.clone(), live: std::mem::take(rows) };
                *rows = filter.matching_in(self.known.schema(), &masked, usize::MAX, &Trace::default()).await?;
            }
        }
        let passes = |place: &Option<(usize, RowId)>| place.is_some_and(|(segment, row)| passed[segment].contains(row));
        Ok((0..).zip(&self.places).filter(|(_, place)| passes(place)).map(|(row, _)| row).collect())
    }

    /// The stored values for some rows of the write, and nulls for those that have none.
    pub async fn read(&self, rows: &[u32], columns: &[FieldId]) -> Result<Vec<ArrayRef>> {
        if columns.is_empty() {
            return Ok(Vec::new());
        }
        let places = rows.iter().enumerate().filter_map(|(at, &row)| Some((self.places[row as usize]?, at)));
        let mut places = Vec::from_iter(places);
        places.sort_unstable();
        // Each take is of distinct rows of one segment. The nulls come after them all.
        let (mut takes, mut sources) = (Vec::<(usize, Vec<RowId>)>::new(), vec![None; rows.len()]);
        for same in places.chunk_by(|a, b| a.0 == b.0) {
            let (segment, row) = same[0].0;
            match takes.last_mut() {
                Some((last, rows)) if *last == segment && rows.len() < ROWS_PER_TAKE => rows.push(row),
                _ => takes.push((segment, vec![row])),
            }
            let source = (takes.len() - 1, takes[takes.len() - 1].1.len() - 1);
            same.iter().for_each(|&(_, at)| sources[at] = Some(source));
        }
        let segments = &self.known.segments;
        let taken = Vec::from_iter(takes.iter().map(|(segment, rows)| segments[*segment].take(rows, columns)));
        let taken: Vec<_> = stream::iter(taken).buffered(PARALLEL_TAKES).try_collect().await?;
        let sources = Vec::from_iter(sources.into_iter().map(|source| source.unwrap_or((taken.len(), 0))));
        let gather = |(at, &column): (usize, &FieldId)| {
            let data_type = self.known.schema().field(column).data_type();
            if taken.is_empty() {
                return Ok(new_null_array(data_type, rows.len()));
            }
            let null = (places.len() < rows.len()).then(|| new_null_array(data_type, 1));
            let arrays = taken.iter().map(|arrays| &arrays[at]).chain(&null).map(AsRef::as_ref);
            Ok(interleave(&Vec::from_iter(arrays), &sources)?)
        };
        columns.iter().enumerate().map(gather).collect()
    }
}
