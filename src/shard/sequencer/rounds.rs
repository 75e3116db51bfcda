//! Applies each row of a round once, however the round's rows are shared out when it is done again.
//!
//! A row is known by a hash of its values. One sender may rightly repeat a row, as in "on, off, on", so
//! its n-th copy is a duplicate only if the row has been applied n times.

use std::ops::Range;

use arrow::array::{ArrayData, ArrayRef, AsArray, make_array};
use arrow::datatypes::{ArrowNativeType, DataType};
use arrow::util::bit_util::get_bit;

use super::known::Known;
use super::marks::REMEMBERED;
use crate::error::{Error, Result};
use crate::format::notes::{Note, Notes, keys};
use crate::schema::{Descriptor, Keys};
use crate::shard::write::{Action, Columns, Plan};

/// Nothing that `describe` appends starts with this.
const SENT_BLOB: u8 = 2;

/// Which of the rows are new to the plan's round, and which are duplicates.
pub(super) async fn sort(known: &Known, plan: &Plan, given: &Columns, notes: &mut Notes) -> Result<[Vec<u32>; 2]> {
    let all = 0..given.rows() as u32;
    let Some((name, number)) = &plan.origin.round else { return Ok([all.collect(), Vec::new()]) };
    let (round, expires) = (keys::round(name), known.now + REMEMBERED);
    let mut seen = known.note(&round).await?;
    if let Some(ancestry) = known.ancestry.as_ref().filter(|_| seen.is_none()) {
        seen = ancestry.greatest(&round).await?;
    }
    // Its rows are forgotten. To call them duplicates would hide a checkpoint that was rolled back.
    if let Some([highest, _]) = seen.filter(|[highest, _]| highest > number) {
        return Err(Error::Invalid(format!("round {number} of '{name}' is over: the table has seen round {highest}")));
    }
    notes.insert(&round, Note { value: [*number, 0], expires });

    let (columns, mut bytes) = (Vec::from_iter(given.arrays.iter().map(|array| array.to_data())), Vec::new());
    let sent_blobs = |(id, array): (_, &ArrayRef)| {
        let hashes = || Descriptor::all(array).map(|value| plan.blob_hashes.get(&value?.blob)).collect();
        if known.schema().blob_columns().contains(id) { hashes() } else { Vec::new() }
    };
    let sent_blobs = Vec::from_iter(given.ids.iter().zip(&given.arrays).map(sent_blobs));
    let mut row_key = |row: usize| {
        bytes.clear();
        bytes.push(matches!(plan.action, Action::Delete).into());
        for ((id, column), sent_blobs) in given.ids.iter().zip(&columns).zip(&sent_blobs) {
            // A column may be added between two tries, and is then null.
            if column.is_valid(row) {
                bytes.extend(id.to_le_bytes());
                match sent_blobs.get(row) {
                    Some(Some(hash)) => bytes.extend([&[SENT_BLOB][..], &hash[..]].concat()),
                    _ => describe(column, row..row + 1, &mut bytes)?,
                }
            }
        }
        Ok(keys::row_in_round(&round, *number, &bytes))
    };
    let row_keys = (0..given.rows()).map(&mut row_key).collect::<Result<Vec<_>>>()?;
    let earlier = known.notes(&row_keys.iter().map(Vec::as_slice).collect(), given).await?;
    let sender = keys::fingerprint(plan.origin.producer.as_bytes());
    let repeats = Vec::from_iter(all.clone().filter(|&row| earlier[row as usize].is_some()));
    let counters = Vec::from_iter(repeats.iter().map(|&row| keys::row_from(&row_keys[row as usize], sender)));
    let counters = Keys::from_iter(counters.iter().map(Vec::as_slice));
    let mut earlier_counts = known.notes(&counters, &given.take(&repeats)?).await?.into_iter();

    let (mut new, mut duplicates) = (Vec::new(), Vec::new());
    for ((row, key), earlier) in all.zip(&row_keys).zip(earlier) {
        let earlier_count = earlier.and_then(|_| earlier_counts.next().flatten());
        let Some([applied, first_sender]) = notes.get(key).map(|note| note.value).or(earlier) else {
            notes.insert(key, Note { value: [1, sender], expires });
            new.push(row);
            continue;
        };
        let counter = keys::row_from(key, sender);
        let count = notes.get(&counter).map(|note| note.value).or(earlier_count);
        let sent = 1 + count.map_or(u64::from(first_sender == sender), |[sent, _]| sent);
        notes.insert(&counter, Note { value: [sent, 0], expires });
        if sent > applied {
            notes.insert(key, Note { value: [sent, first_sender], expires });
            new.push(row);
        } else {
            duplicates.push(row);
        }
    }
    Ok([new, duplicates])
}

/// Appends bytes that depend on some values alone, and differ if they do.
fn describe(data: &ArrayData, rows: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
    fn span<O: ArrowNativeType>(data: &ArrayData, row: usize, bytes: &mut Vec<u8>) -> Range<usize> {
        let span = data.buffer::<O>(0)[row].as_usize()..data.buffer::<O>(0)[row + 1].as_usize();
        bytes.extend((span.len() as u64).to_le_bytes());
        span
    }
    let has_nulls = data.null_count() > 0 && rows.clone().any(|row| data.is_null(row));
    bytes.push(has_nulls.into());
    let (buffers, children) = (data.buffers(), data.child_data());
    let fixed =
        |rows: Range<usize>, width: usize| (data.offset() + rows.start) * width..(data.offset() + rows.end) * width;
    if let Some(width) = data.data_type().primitive_width().filter(|_| !has_nulls) {
        bytes.extend_from_slice(&buffers[0][fixed(rows, width)]);
        return Ok(());
    }
    for row in rows {
        bytes.push(data.is_valid(row).into());
        let one = row..row + 1;
        match data.data_type() {
            _ if data.is_null(row) => {}
            DataType::Null => {}
            DataType::Boolean => bytes.push(get_bit(&buffers[0], data.offset() + row).into()),
            DataType::FixedSizeBinary(width) => bytes.extend_from_slice(&buffers[0][fixed(one, *width as usize)]),
            DataType::Utf8 | DataType::Binary => {
                let span = span::<i32>(data, row, bytes);
                bytes.extend_from_slice(&buffers[1][span]);
            }
            DataType::LargeUtf8 | DataType::LargeBinary => {
                let span = span::<i64>(data, row, bytes);
                bytes.extend_from_slice(&buffers[1][span]);
            }
            DataType::List(_) | DataType::Map(..) => describe(&children[0], span::<i32>(data, row, bytes), bytes)?,
            DataType::LargeList(_) => describe(&children[0], span::<i64>(data, row, bytes), bytes)?,
            DataType::FixedSizeList(_, width) => describe(&children[0], fixed(one, *width as usize), bytes)?,
            DataType::Struct(_) => children.iter().try_for_each(|child| describe(child, one.clone(), bytes))?,
            DataType::Dictionary(..) => {
                let key = make_array(data.slice(row, 1)).as_any_dictionary().normalized_keys()[0];
                describe(&children[0], key..key + 1, bytes)?;
            }
            other if other.is_primitive() => describe(data, one, bytes)?,
            other => return Err(Error::Invalid(format!("a round cannot hold values of type {other}"))),
        }
    }
    Ok(())
}
