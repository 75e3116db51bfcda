//! Conversions between types that are not nested. Each is judged by the values, not by the types.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, LargeBinaryBuilder, make_array, make_comparator};
use arrow::buffer::NullBuffer;
use arrow::compute::{SortOptions, can_cast_types, cast};
use arrow::datatypes::{DataType, Float16Type, Float32Type, Float64Type, Int64Type, TimeUnit};
use arrow::util::display::array_value_to_string;

use super::{Fit, Misfit, is_shown};

pub(super) fn convert(array: &ArrayRef, wanted: &DataType, shown: Option<&NullBuffer>) -> Fit {
    let given = array.data_type();
    let is_binary = |data_type: &DataType| {
        matches!(data_type, DataType::Binary | DataType::LargeBinary | DataType::FixedSizeBinary(_))
    };
    if given == wanted || given.is_string() && wanted.is_string() {
        Ok(cast(array, wanted)?)
    } else if given.is_floating() && wanted.is_floating() {
        round(array, wanted, shown)
    } else if (given.is_numeric() && wanted.is_numeric() || is_binary(given) && is_binary(wanted))
        && can_cast_types(given, wanted)
    {
        exact(array, wanted, shown)
    } else if let (Some(from), Some(to)) = (Clock::of(given), Clock::of(wanted)) {
        match (from.kind, to.kind) {
            (from_kind, to_kind) if from_kind == to_kind => rescale(array, from, to, wanted, shown),
            (ClockKind::Calendar, ClockKind::Instant) | (ClockKind::Instant, ClockKind::Calendar) => Err(Misfit::new(
                format!("expected {wanted}, found {given}: one has a time zone and the other has none"),
            )),
            _ => Err(Misfit::wrong_type(given, wanted)),
        }
    } else {
        Err(Misfit::wrong_type(given, wanted))
    }
}

/// Fails at the first value that counts and for which `changed` holds.
fn check(array: &ArrayRef, wanted: &DataType, shown: Option<&NullBuffer>, changed: impl Fn(usize) -> bool) -> Fit<()> {
    match (0..array.len()).find(|&row| changed(row) && array.is_valid(row) && is_shown(shown, row)) {
        Some(row) => {
            let value: String = array_value_to_string(array, row)?.chars().take(80).collect();
            Err(Misfit::at(row, format!("{value} does not fit {wanted}")))
        }
        None => Ok(()),
    }
}

/// A value fits if it comes back unchanged. Arrow's casts give null where one is out of range.
fn exact(array: &ArrayRef, wanted: &DataType, shown: Option<&NullBuffer>) -> Fit {
    let converted = cast(array, wanted)?;
    let back = cast(&converted, array.data_type())?;
    if array.data_type().is_floating() {
        // Arrow's comparison tells -0.0 from 0.0.
        let (before, after) = (cast(array, &DataType::Float64)?, cast(&back, &DataType::Float64)?);
        let (before, after) = (before.as_primitive::<Float64Type>(), after.as_primitive::<Float64Type>());
        check(array, wanted, shown, |row| after.is_null(row) || before.value(row) != after.value(row))?;
    } else if back.as_ref() != array.as_ref() {
        let compare = make_comparator(array, &back, SortOptions::default())?;
        check(array, wanted, shown, |row| compare(row, row).is_ne())?;
    }
    Ok(converted)
}

/// Any numbers as floats. They may be rounded, but a finite one stays finite.
pub(super) fn round(array: &ArrayRef, wanted: &DataType, shown: Option<&NullBuffer>) -> Fit {
    if array.data_type() == wanted {
        return Ok(array.clone());
    }
    let wide = cast(array, &DataType::Float64)?;
    let doubles = wide.as_primitive::<Float64Type>();
    let (rounded, any_infinite): (ArrayRef, _) = match wanted {
        DataType::Float32 => {
            let rounded = doubles.unary::<_, Float32Type>(|value| value as f32);
            // With no early exit, this loop vectorises.
            let any_infinite = rounded.values().iter().fold(false, |any, value| any | value.is_infinite());
            (Arc::new(rounded), any_infinite)
        }
        DataType::Float16 => {
            let rounded = doubles.unary::<_, Float16Type>(half::f16::from_f64);
            let any_infinite = rounded.values().iter().fold(false, |any, value| any | value.is_infinite());
            (Arc::new(rounded), any_infinite)
        }
        _ => return Ok(wide),
    };
    if any_infinite {
        let after = cast(&rounded, &DataType::Float64)?;
        let after = after.as_primitive::<Float64Type>();
        check(array, wanted, shown, |row| after.value(row).is_infinite() && doubles.value(row).is_finite())?;
    }
    Ok(rounded)
}

/// What the integers of a temporal type count.
#[derive(Clone, Copy)]
struct Clock {
    kind: ClockKind,
    nanoseconds: i64,
}

#[derive(Clone, Copy, PartialEq)]
enum ClockKind {
    /// A timestamp with a time zone. The zone only says how to show it.
    Instant,
    /// A date, or a timestamp with no time zone.
    Calendar,
    TimeOfDay,
    Duration,
}

const DAY_NANOSECONDS: i64 = 86_400_000_000_000;

impl Clock {
    fn of(data_type: &DataType) -> Option<Self> {
        let (kind, unit) = match data_type {
            DataType::Date32 => return Some(Self { kind: ClockKind::Calendar, nanoseconds: DAY_NANOSECONDS }),
            DataType::Date64 => (ClockKind::Calendar, &TimeUnit::Millisecond),
            DataType::Timestamp(unit, None) => (ClockKind::Calendar, unit),
            DataType::Timestamp(unit, Some(_)) => (ClockKind::Instant, unit),
            DataType::Time32(unit) | DataType::Time64(unit) => (ClockKind::TimeOfDay, unit),
            DataType::Duration(unit) => (ClockKind::Duration, unit),
            _ => return None,
        };
        let nanoseconds = match unit {
            TimeUnit::Second => 1_000_000_000,
            TimeUnit::Millisecond => 1_000_000,
            TimeUnit::Microsecond => 1_000,
            TimeUnit::Nanosecond => 1,
        };
        Some(Self { kind, nanoseconds })
    }
}

/// Arrow's own casts between units truncate, and some wrap around.
fn rescale(array: &ArrayRef, from: Clock, to: Clock, wanted: &DataType, shown: Option<&NullBuffer>) -> Fit {
    let step = if *wanted == DataType::Date64 { DAY_NANOSECONDS } else { to.nanoseconds };
    let ticks = cast(array, &DataType::Int64)?;
    // Each unit divides every longer one.
    let whole = step.max(from.nanoseconds);
    let (divisor, factor) = (whole / from.nanoseconds, whole / to.nanoseconds);
    let ticks: Int64Array = ticks
        .as_primitive::<Int64Type>()
        .unary_opt(|ticks| (ticks % divisor == 0).then(|| (ticks / divisor).checked_mul(factor))?);
    let ticks = cast(&ticks, if wanted.primitive_width() == Some(4) { &DataType::Int32 } else { &DataType::Int64 })?;
    check(array, wanted, shown, |row| ticks.is_null(row))?;
    Ok(make_array(ticks.into_data().into_builder().data_type(wanted.clone()).build()?))
}

/// JSON text as Lance's JSONB. Bytes are read as text too, since JSONB from outside cannot be checked.
pub(super) fn json(array: &ArrayRef, shown: Option<&NullBuffer>) -> Fit {
    let given = array.data_type();
    if !(given.is_string() || given.is_binary() || array.logical_null_count() == array.len()) {
        return Err(Misfit::new(format!("expected JSON as a string, found {given}")));
    }
    let texts = cast(array, &DataType::LargeBinary)?;
    let mut encoded = LargeBinaryBuilder::new();
    for (row, text) in texts.as_binary::<i64>().iter().enumerate() {
        let value = text.filter(|_| is_shown(shown, row)).map(|text| {
            // Lance's parser is lenient, and has no limit on nesting.
            serde_json::from_slice::<serde_json::Value>(text)?;
            lance_arrow::json::encode_json(str::from_utf8(text)?)
        });
        encoded.append_option(value.transpose().map_err(|error| Misfit::at(row, format!("it is not JSON: {error}")))?);
    }
    Ok(Arc::new(encoded.finish()))
}
