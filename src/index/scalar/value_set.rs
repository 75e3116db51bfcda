//! The values of one column for which a condition is true.
//!
//! `n` sorted points cut all values into `2n + 1` cells: those below point 0, point 0 itself, those
//! between points 0 and 1, and so on. A set is some of those cells, and perhaps null. Indexes and
//! scans both ask this one type, so they cannot disagree.

use std::ops::Range;
use std::sync::OnceLock;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Datum, Float64Array, Scalar, StringArray, UInt32Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp;
use arrow::compute::{cast, filter, is_not_null, take};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use foldhash::HashSet;

use super::{as_f64, comparator, joined, order, partition_point, with_one_nan};
use crate::error::Result;

/// Up to this many points, a vectorised pass for each beats looking every value up.
const FEW_POINTS: usize = 8;

type Kernel = fn(&dyn Datum, &dyn Datum) -> Result<BooleanArray, ArrowError>;

#[derive(Debug)]
pub struct ValueSet {
    /// Ascending, distinct and not null.
    points: ArrayRef,
    /// Ascending, with a gap between any two.
    cells: Vec<Range<usize>>,
    null: bool,
    hashed_points: OnceLock<HashSet<Box<[u8]>>>,
}

impl ValueSet {
    fn new(points: ArrayRef, mut has_cell: impl FnMut(usize) -> bool) -> Self {
        let mut cells: Vec<Range<usize>> = Vec::new();
        for cell in (0..=2 * points.len()).filter(|&cell| has_cell(cell)) {
            match cells.last_mut() {
                Some(last) if last.end == cell => last.end += 1,
                _ => cells.push(cell..cell + 1),
            }
        }
        Self { points, cells, null: false, hashed_points: OnceLock::new() }
    }

    /// The values that are below, equal to or above the one in `value`, as `accept` says in that order.
    pub fn compared(value: &ArrayRef, accept: [bool; 3]) -> Result<Self> {
        let points = as_points(value)?;
        let last = 2 * points.len();
        Self::new(points, |cell| last > 0 && accept[usize::from(cell > 0) + usize::from(cell == last)])
            .with_nans_alike()
    }

    /// SQL's `IN` or `NOT IN`. The latter is never true of a list that holds a null.
    pub fn listed(values: &ArrayRef, negated: bool) -> Result<Self> {
        let has_null = values.null_count() > 0;
        Self::new(as_points(values)?, |cell| if negated { cell % 2 == 0 && !has_null } else { cell % 2 == 1 })
            .with_nans_alike()
    }

    /// SQL has one NaN, above every number. Arrow has many, and puts those with a sign below every number.
    fn with_nans_alike(self) -> Result<Self> {
        if !self.data_type().is_floating() {
            return Ok(self);
        }
        let has_nan = self.matches(&floats([f64::NAN], self.data_type())?)?.value(0);
        if has_nan == self.has_cell(0) && !as_f64(&self.points)?.values().iter().any(|point| point.is_nan()) {
            return Ok(self);
        }
        let infinities = floats([f64::NEG_INFINITY, f64::INFINITY], self.data_type())?;
        let nans_or_numbers = Self::new(infinities, |cell| (cell == 0 || cell == 4) == has_nan);
        Self::in_at_least(if has_nan { 1 } else { 2 }, &[self, nans_or_numbers])
    }

    /// `IS NULL` or `IS NOT NULL`.
    pub fn null(of: &DataType, negated: bool) -> Self {
        Self { null: !negated, ..Self::new(arrow::array::new_empty_array(of), |_| negated) }
    }

    /// The strings that start with `prefix`, or those that do not.
    pub fn prefixed(of: &DataType, prefix: &str, negated: bool) -> Result<Self> {
        // UTF-8 sorts by code point, so raising the last character that can rise gives the first string after them.
        let after = prefix.char_indices().rev().find_map(|(at, last)| {
            let next = (last..=char::MAX).nth(1)?;
            Some(format!("{}{next}", &prefix[..at]))
        });
        let points = StringArray::from_iter_values(std::iter::once(prefix).chain(after.as_deref()));
        Ok(Self::new(cast(&points, of)?, |cell| (1..3).contains(&cell) != negated))
    }

    /// The values that are in at least `count` of `sets`: their union for one, their intersection for all.
    pub fn in_at_least(count: usize, sets: &[Self]) -> Result<Self> {
        let (points, places) = distinct(&joined(sets.iter().map(|set| &set.points))?)?;
        let last = 2 * points.len();
        let mut changes = vec![0isize; last + 2];
        let mut places = &places[..];
        for set in sets {
            let own = places.split_off(..set.points.len()).expect("each point has a place");
            let moved = |edge: usize| match edge {
                0 => 0,
                _ if edge > 2 * own.len() => last + 1,
                _ => 2 * own[(edge - 1) / 2] + 2 - edge % 2,
            };
            for cells in &set.cells {
                changes[moved(cells.start)] += 1;
                changes[moved(cells.end)] -= 1;
            }
        }
        let mut depth = 0;
        let merged = Self::new(points, |cell| {
            depth += changes[cell];
            depth >= count as isize
        });
        Ok(Self { null: sets.iter().filter(|set| set.null).count() >= count, ..merged })
    }

    pub fn data_type(&self) -> &DataType {
        self.points.data_type()
    }

    /// Whether the set is some single values, and no range or null.
    pub fn is_list(&self) -> bool {
        !self.null && self.cells.iter().all(is_point)
    }

    /// The values of a set that `is_list`.
    pub fn list(&self) -> Result<ArrayRef> {
        let points = UInt32Array::from_iter_values(self.cells.iter().map(|cells| cells.start as u32 / 2));
        Ok(take(&self.points, &points, None)?)
    }

    /// Whether looking at each of so many sorted values is quicker than searching for the set's.
    pub fn is_long_for(&self, values: usize) -> bool {
        self.points.len() > FEW_POINTS.max(values / 16)
    }

    /// Where the set's values lie in a sorted array, in ascending order. An empty span shows where some would lie.
    pub fn spans(&self, sorted: &dyn Array) -> Result<Vec<Range<usize>>> {
        let (nulls, len) = (sorted.null_count(), sorted.len());
        let mut spans = Vec::from_iter(self.null.then_some(0..nulls));
        if nulls == len {
            return Ok(spans);
        }
        let compare = comparator(sorted, &self.points)?;
        // Any value would lie between the nulls and the first value.
        let lowest = if nulls > 0 { 0 } else { self.cell_of(&compare, 0) };
        let highest = self.cell_of(&compare, len - 1);
        let position = |edge: usize| match edge {
            _ if edge <= lowest => nulls,
            _ if edge > highest => len,
            _ if edge % 2 == 1 => partition_point(len, |at| compare(at, edge / 2).is_lt()),
            _ => partition_point(len, |at| compare(at, edge / 2 - 1).is_le()),
        };
        let reached = self.cells[self.cells.partition_point(|cells| cells.end <= lowest)..].iter();
        let reached = reached.take_while(|cells| cells.start <= highest);
        spans.extend(reached.map(|cells| position(cells.start)..position(cells.end)));
        Ok(spans)
    }

    /// Which of a column's values are in the set.
    pub fn matches(&self, values: &dyn Array) -> Result<BooleanBuffer> {
        let passed = if let Some(dictionary) = values.as_any_dictionary_opt() {
            let entries = BooleanArray::from(self.matches(dictionary.values())?);
            take(&entries, dictionary.keys(), None)?.as_boolean().values().clone()
        } else if self.points.len() <= FEW_POINTS {
            self.compare_all(values)?
        } else if let Some(passed) = self.hash_each(values) {
            passed
        } else {
            let compare = comparator(values, &self.points)?;
            BooleanBuffer::collect_bool(values.len(), |at| self.has_cell(self.cell_of(&compare, at)))
        };
        Ok(match values.nulls() {
            Some(valid) if self.null => &passed | &!valid.inner(),
            Some(valid) => &passed & valid.inner(),
            None => passed,
        })
    }

    fn has_cell(&self, cell: usize) -> bool {
        self.cells.get(self.cells.partition_point(|cells| cells.end <= cell)).is_some_and(|cells| cells.start <= cell)
    }

    fn cell_of(&self, compare: &dyn Fn(usize, usize) -> std::cmp::Ordering, at: usize) -> usize {
        let below = partition_point(self.points.len(), |point| compare(at, point).is_gt());
        2 * below + usize::from(below < self.points.len() && compare(at, below).is_eq())
    }

    fn compare_all(&self, values: &dyn Array) -> Result<BooleanBuffer> {
        let run = |kernel: Kernel, point: usize| -> Result<BooleanBuffer> {
            Ok(kernel(&values, &Scalar::new(self.points.slice(point, 1)))?.into_parts().0)
        };
        // The values in the cells from `edge` on.
        let from = |edge: usize| match edge {
            0 => Ok(BooleanBuffer::new_set(values.len())),
            _ if edge > 2 * self.points.len() => Ok(BooleanBuffer::new_unset(values.len())),
            _ => run(if edge % 2 == 1 { cmp::gt_eq } else { cmp::gt }, (edge - 1) / 2),
        };
        self.cells.iter().try_fold(BooleanBuffer::new_unset(values.len()), |passed, cells| {
            let more =
                if is_point(cells) { run(cmp::eq, cells.start / 2)? } else { &from(cells.start)? ^ &from(cells.end)? };
            Ok(&passed | &more)
        })
    }

    /// The way for a long `IN` or `NOT IN`: a set of all its points and no other value, or the reverse.
    fn hash_each(&self, values: &dyn Array) -> Option<BooleanBuffer> {
        let negated = self.has_cell(0);
        let alternates = self.cells.len() == self.points.len() + usize::from(negated)
            && self
                .cells
                .iter()
                .zip(0..)
                .all(|(cells, n)| cells.len() == 1 && cells.start + usize::from(negated) == 2 * n + 1);
        let (points, data) = (self.points.to_data(), values.to_data());
        let (point, value) = (bytes_of(&self.points, &points)?, bytes_of(values, &data).filter(|_| alternates)?);
        let hashed = self.hashed_points.get_or_init(|| (0..points.len()).map(|at| point(at).into()).collect());
        Some(BooleanBuffer::collect_bool(values.len(), |at| hashed.contains(value(at)) != negated))
    }
}

fn is_point(cells: &Range<usize>) -> bool {
    cells.len() == 1 && cells.start % 2 == 1
}

type BytesOf<'a> = Box<dyn Fn(usize) -> &'a [u8] + 'a>;

/// Reads values as bytes that are equal when the values are. `data` is that of `values`.
fn bytes_of<'a>(values: &'a dyn Array, data: &'a arrow::array::ArrayData) -> Option<BytesOf<'a>> {
    if let Some(strings) = values.as_string_opt::<i32>() {
        return Some(Box::new(|at| strings.value(at).as_bytes()));
    }
    if let Some(strings) = values.as_string_opt::<i64>() {
        return Some(Box::new(|at| strings.value(at).as_bytes()));
    }
    let width = values.data_type().primitive_width()?;
    let bytes = &data.buffers()[0][data.offset() * width..];
    Some(Box::new(move |at| &bytes[at * width..][..width]))
}

/// Sorts values and drops the nulls. SQL has one zero where Arrow has two, so either brings the other.
fn as_points(values: &ArrayRef) -> Result<ArrayRef> {
    let mut values = values.clone();
    if values.null_count() > 0 {
        values = filter(&values, &is_not_null(&values)?)?;
    }
    if values.data_type().is_floating() {
        values = with_one_nan(&values)?;
        if as_f64(&values)?.values().contains(&0.0) {
            values = joined([&values, &floats([-0.0, 0.0], values.data_type())?])?;
        }
    }
    if values.len() > 1 { Ok(distinct(&values)?.0) } else { Ok(values) }
}

fn floats<const N: usize>(values: [f64; N], of: &DataType) -> Result<ArrayRef> {
    Ok(cast(&Float64Array::from_iter_values(values), of)?)
}

/// The distinct values in ascending order, and the place of each given value among them.
fn distinct(values: &ArrayRef) -> Result<(ArrayRef, Vec<usize>)> {
    let compare = comparator(values, values)?;
    let (mut firsts, mut places) = (Vec::<u32>::new(), vec![0; values.len()]);
    for &at in order(values)?.values() {
        if firsts.last().is_none_or(|&last| compare(last as usize, at as usize).is_ne()) {
            firsts.push(at);
        }
        places[at as usize] = firsts.len() - 1;
    }
    Ok((take(values, &UInt32Array::from(firsts), None)?, places))
}
