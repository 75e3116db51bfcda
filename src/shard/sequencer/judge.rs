//! Weighs each row of a write against the row that its key has, as if they came one at a time.

use arrow::array::{Array, ArrayRef, BooleanArray, DynComparator, RecordBatch, UInt64Array, make_comparator};
use arrow::compute::{SortOptions, interleave};
use foldhash::{HashMap, HashMapExt};

use super::decide::Decision;
use super::known::{Known, Stored};
use super::ranks::{self, ranks};
use crate::error::{Error, Result};
use crate::format::notes::Note;
use crate::format::wal::{Before, Changes};
use crate::schema::{FieldId, Keys};
use crate::shard::write::{Columns, Matched, Test};

#[derive(Clone, Copy)]
pub(super) struct Rule<'a> {
    pub deletes: bool,
    pub matched: &'a Matched,
    pub insert_missing: bool,
    /// Whether a row loses to a greater sequence.
    pub ordered: bool,
}

/// Which row a key has.
#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Nobody,
    Stored,
    /// A row of the write, by its place among the applied ones.
    Applied(usize),
}

/// The rows that take effect.
#[derive(Default)]
struct Applied {
    rows: Vec<u32>,
    replaced: Vec<Holder>,
    sequences: Vec<Option<u64>>,
}

/// Adds the write's effect to `decision`, and returns the rows that were not skipped.
pub(super) async fn judge(known: &Known, given: &Columns, rule: Rule<'_>, decision: &mut Decision) -> Result<Columns> {
    let (schema, all) = (known.schema(), Vec::from_iter(0..given.rows() as u32));
    let keys = Keys::encode(&given.key(schema))?;
    let stored = known.locate(&keys, all.len()).await?;
    let sequence = known.streams.sequence.filter(|_| rule.ordered);
    let offered = sequence.and_then(|column| given.get(column)).map(|column| ranks(column)).transpose()?;
    // These two are kept up to date at each key's first row.
    let mut greatest = greatest_sequences(known, given, &stored, &keys, &all, sequence).await?;
    let mut holders =
        Vec::from_iter(all.iter().map(|&row| if stored.has(row) { Holder::Stored } else { Holder::Nobody }));
    let condition = Condition::new(known, given, &stored, &all, rule.matched).await?;

    let (mut applied, mut firsts) = (Applied::default(), HashMap::with_capacity(keys.len()));
    let expires = known.now.saturating_add(known.streams.deleted_keys.as_secs_f64().ceil() as u64);
    for row in 0..all.len() {
        let first = if keys.is_empty() { row } else { *firsts.entry(keys.get(row)).or_insert(row) };
        let (holder, before) = (holders[first], greatest[first]);
        let sequence = offered.as_ref().map_or(before, |offered| Some(offered.value(row)));
        if sequence < before {
            continue;
        }
        let applies = match holder {
            _ if rule.deletes => true,
            Holder::Nobody => rule.insert_missing,
            Holder::Stored => condition.passes(row, None),
            Holder::Applied(place) => condition.passes(row, Some(applied.rows[place] as usize)),
        };
        // An unchanged row is not written, and must still beat the rows that are older than it.
        let is_unchanged = !applies && holder != Holder::Nobody && matches!(rule.matched, Matched::UpdateIfChanged(_));
        if let Some(rank) = sequence.filter(|_| rule.deletes || is_unchanged && sequence > before) {
            decision.notes.insert(keys.get(row), Note { value: [rank, known.streams.restores], expires });
        }
        if applies || is_unchanged {
            greatest[first] = sequence;
        }
        if applies {
            holders[first] = if rule.deletes { Holder::Nobody } else { Holder::Applied(applied.rows.len()) };
            applied.rows.push(row as u32);
            applied.replaced.push(holder);
            applied.sequences.push(sequence);
        }
    }
    let rows = given.take(&applied.rows)?;
    if !rule.deletes {
        let inserted = applied.replaced.iter().filter(|holder| **holder == Holder::Nobody).count();
        decision.outcome.inserted += inserted;
        decision.outcome.updated += applied.rows.len() - inserted;
    }
    if !applied.rows.is_empty() {
        let columns = if rule.deletes {
            tombstones(known, &rows, &applied)?
        } else {
            whole(known, &stored, &rows, &applied).await?
        };
        let before = before(known, &stored, &columns, &applied).await?;
        decision.changes.push(Changes::new(columns, rule.deletes, before));
    }
    Ok(rows)
}

/// For each row, the rank of its key's stored or remembered sequence.
async fn greatest_sequences(
    known: &Known,
    given: &Columns,
    stored: &Stored<'_>,
    keys: &Keys,
    all: &[u32],
    column: Option<FieldId>,
) -> Result<Vec<Option<u64>>> {
    let Some(column) = column else { return Ok(vec![None; all.len()]) };
    let in_rows = ranks(&stored.read(all, &[column]).await?[0])?;
    let rank = |[rank, restores]: [u64; 2]| (restores == known.streams.restores).then_some(rank);
    let remembered = known.notes(keys, given).await?.into_iter().map(|note| note.and_then(rank));
    Ok(in_rows.iter().zip(remembered).map(|(in_row, remembered)| in_row.max(remembered)).collect())
}

/// Whether a row replaces the one that its key has.
enum Condition {
    Fixed(bool),
    Differs { from_stored: DynComparator, from_given: DynComparator },
    Tested(Vec<bool>),
}

impl Condition {
    async fn new(known: &Known, given: &Columns, stored: &Stored<'_>, all: &[u32], matched: &Matched) -> Result<Self> {
        Ok(match matched {
            Matched::Update => Self::Fixed(true),
            Matched::Skip => Self::Fixed(false),
            Matched::UpdateIfChanged(column) => {
                let values = given.get(*column).ok_or_else(|| Error::internal("the compared column is missing"))?;
                let stored = stored.read(all, &[*column]).await?;
                let compare = |other: &ArrayRef| make_comparator(values, other, SortOptions::default());
                Self::Differs { from_stored: compare(&stored[0])?, from_given: compare(values)? }
            }
            Matched::UpdateIf(test) => Self::Tested(Box::pin(tested(known, given, stored, all, test)).await?),
        })
    }

    /// `earlier` is the row of the same write that the key has, if it is not the stored one.
    fn passes(&self, row: usize, earlier: Option<usize>) -> bool {
        match (self, earlier) {
            (Self::Fixed(passes), _) => *passes,
            (Self::Differs { from_stored, .. }, None) => from_stored(row, row).is_ne(),
            (Self::Differs { from_given, .. }, Some(earlier)) => from_given(row, earlier).is_ne(),
            (Self::Tested(passes), _) => passes[row],
        }
    }
}

/// A test sees the rows as they were before the write.
async fn tested(known: &Known, given: &Columns, stored: &Stored<'_>, all: &[u32], test: &Test) -> Result<Vec<bool>> {
    let (schema, mut passes) = (known.schema(), vec![true; all.len()]);
    let matched = Vec::from_iter(all.iter().copied().filter(|&row| stored.has(row)));
    if !matched.is_empty() {
        let (old, given) = (stored.read(&matched, schema.columns()).await?, given.take(&matched)?);
        let new =
            Vec::from_iter(schema.columns().iter().zip(&old).map(|(&id, old)| given.get(id).unwrap_or(old).clone()));
        let batch = |columns| RecordBatch::try_new(schema.arrow().clone(), columns);
        for (&row, passed) in matched.iter().zip(&test(&batch(old)?, &batch(new)?)?) {
            passes[row as usize] = passed == Some(true);
        }
    }
    Ok(passes)
}

fn tombstones(known: &Known, rows: &Columns, applied: &Applied) -> Result<Vec<Option<ArrayRef>>> {
    let column = |&column: &FieldId| {
        if known.streams.sequence != Some(column) {
            return Ok(rows.get(column).cloned());
        }
        ranks::values(UInt64Array::from_iter(&applied.sequences), known.schema().field(column).data_type()).map(Some)
    };
    known.schema().columns().iter().map(column).collect()
}

/// The applied rows, with the stored values of the columns that they lack.
async fn whole(known: &Known, stored: &Stored<'_>, rows: &Columns, applied: &Applied) -> Result<Vec<Option<ArrayRef>>> {
    let schema = known.schema();
    let lacking = Vec::from_iter(schema.columns().iter().copied().filter(|&column| rows.get(column).is_none()));
    let is_required =
        |column: &&FieldId| !schema.field(**column).is_nullable() || known.streams.sequence == Some(**column);
    if let Some(&column) = lacking.iter().find(is_required).filter(|_| applied.replaced.contains(&Holder::Nobody)) {
        let name = schema.field(column).name();
        return Err(Error::Invalid(format!("column '{name}': it is missing, and cannot be null in a new row")));
    }
    let mut kept = stored.read(&applied.rows, &lacking).await?.into_iter();
    Ok(schema.columns().iter().map(|&column| rows.get(column).cloned().or_else(|| kept.next())).collect())
}

async fn before(
    known: &Known,
    stored: &Stored<'_>,
    columns: &[Option<ArrayRef>],
    applied: &Applied,
) -> Result<Option<Before>> {
    let Some(feed) = &known.streams.feed else { return Ok(None) };
    let ids = Vec::from_iter(feed.previous.iter().copied().filter(|id| known.schema().columns().contains(id)));
    let source =
        |(at, holder): (usize, &Holder)| if let Holder::Applied(place) = holder { (1, *place) } else { (0, at) };
    let sources = Vec::from_iter(applied.replaced.iter().enumerate().map(source));
    let mut values = Vec::from_iter(ids.iter().copied().zip(stored.read(&applied.rows, &ids).await?));
    if sources.iter().any(|(array, _)| *array == 1) {
        for (id, old) in &mut values {
            let new = columns[known.schema().position(*id)].as_ref().expect("an upsert is a whole row");
            *old = interleave(&[old.as_ref() as &dyn Array, new.as_ref()], &sources)?;
        }
    }
    let existed = Vec::from_iter(applied.replaced.iter().map(|holder| *holder != Holder::Nobody));
    Ok(Some(Before { existed: BooleanArray::from(existed), values }))
}
