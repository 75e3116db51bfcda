//! Literals and parameters as values of a field's type.
//!
//! A number is compared with an integer or a decimal exactly, even if the type cannot hold it, and
//! is rounded to a float. Anything that has no such form here gives `None`.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, TimeUnit};

use super::parse::Context;
use super::plan::item_of;
use super::tokens::{Kind, Token, enclosed};
use crate::index::scalar::joined;

/// What a filter gave, in a field's type.
pub struct Value {
    /// One value, with no other of its type between it and what was given.
    pub nearest: ArrayRef,
    /// On which side of `nearest` that lies.
    pub side: Ordering,
}

pub fn single(context: &Context, tokens: &[Token], of: &DataType) -> Option<Value> {
    match tokens {
        [token] if token.kind == Kind::Parameter => value(context.parameter(token)?, of),
        _ => value(&literal(tokens)?, of),
    }
}

/// A parameter that is a list, or values between brackets. Leaves out those that nothing of the type equals.
pub fn list(context: &Context, tokens: &[Token], bracket: &str, of: &DataType) -> Option<ArrayRef> {
    let exact = |values: Option<Vec<Value>>| {
        let exact = Vec::from_iter(values?.into_iter().filter(|value| value.side.is_eq()).map(|value| value.nearest));
        joined(exact.iter().chain([&new_empty_array(of)])).ok()
    };
    let all = |given: ArrayRef| {
        convert(&given, of).or_else(|| exact((0..given.len()).map(|at| value(&given.slice(at, 1), of)).collect()))
    };
    let inner = enclosed(tokens, bracket);
    if let [token] = inner.unwrap_or(tokens)
        && let Some(items) = context.parameter(token).and_then(items)
    {
        return all(items);
    }
    let listed = Vec::from_iter(inner?.split(|token| token.is(",")));
    if let Some(integers) = listed.iter().map(|tokens| number(tokens)?.parse().ok()).collect::<Option<Vec<i64>>>() {
        return all(shared(Int64Array::from(integers)));
    }
    if let Some(strings) = listed.iter().map(|tokens| string(tokens)).collect::<Option<Vec<_>>>() {
        return all(shared(StringArray::from_iter_values(strings)));
    }
    exact(listed.iter().map(|tokens| single(context, tokens, of)).collect())
}

/// The items of a parameter that is a list.
pub fn items(parameter: &ArrayRef) -> Option<ArrayRef> {
    let item = item_of(parameter.data_type())?;
    let list = strictly(parameter, &DataType::LargeList(item.clone()))?;
    Some(list.as_list::<i64>().iter().next()?.unwrap_or_else(|| new_null_array(item.data_type(), 1)))
}

fn literal(tokens: &[Token]) -> Option<ArrayRef> {
    if let Some(number) = number(tokens) {
        return Some(match (number.parse::<i64>(), number.parse::<u64>()) {
            (Ok(signed), _) => shared(Int64Array::from(vec![signed])),
            (_, Ok(unsigned)) => shared(UInt64Array::from(vec![unsigned])),
            // As a float, an integer just below the least `i64` would round to it.
            _ if number.parse::<i128>().is_ok_and(|integer| integer as f64 == i64::MIN as f64) => {
                shared(Float64Array::from(vec![(i64::MIN as f64).next_down()]))
            }
            _ => shared(Float64Array::from(vec![number.parse::<f64>().ok()?])),
        });
    }
    let text = |tokens| Some(shared(StringArray::from_iter_values([string(tokens)?])));
    let timestamp = DataType::Timestamp(TimeUnit::Microsecond, None);
    match tokens.split_first()? {
        (word, []) if word.is("null") => Some(shared(NullArray::new(1))),
        (word, []) if word.is("true") || word.is("false") => Some(shared(BooleanArray::from(vec![word.is("true")]))),
        (word, rest) if word.is("date") => strictly(&text(rest)?, &DataType::Date32),
        (word, rest) if word.is("timestamp") => strictly(&text(rest)?, &timestamp),
        _ => text(tokens),
    }
}

fn number<'a>(tokens: &[Token<'a>]) -> Option<Cow<'a, str>> {
    match tokens {
        [digits] if digits.kind == Kind::Number => Some(digits.text.into()),
        [minus, digits] if minus.is("-") && digits.kind == Kind::Number => Some(format!("-{}", digits.text).into()),
        _ => None,
    }
}

fn string<'a>(tokens: &[Token<'a>]) -> Option<Cow<'a, str>> {
    let [token] = tokens else { return None };
    (token.kind == Kind::String).then(|| token.value())
}

fn value(given: &ArrayRef, of: &DataType) -> Option<Value> {
    if let Some(nearest) = convert(given, of) {
        return Some(Value { nearest, side: Ordering::Equal });
    }
    // An integer is a decimal of scale 0.
    let (least, greatest, precision, scale) = match *of {
        DataType::Decimal128(precision, scale @ 0..) => {
            let greatest = 10i128.pow(precision.into()) - 1;
            (-greatest, greatest, precision, scale)
        }
        _ if of.is_integer() => {
            let count = 1i128 << (8 * of.primitive_width()?);
            let least = if of.is_signed_integer() { -count / 2 } else { 0 };
            (least, least + count - 1, 38, 0)
        }
        _ => return None,
    };
    let (floor, is_whole) = scaled(given, scale as usize)?;
    let nearest = floor.clamp(least, greatest);
    let side = floor.cmp(&nearest).then(if is_whole { Ordering::Equal } else { Ordering::Greater });
    let nearest = Decimal128Array::from(vec![nearest]).with_precision_and_scale(precision, scale).ok()?;
    Some(Value { nearest: strictly(&shared(nearest), of)?, side })
}

/// A number times `10^scale`, rounded down and saturated, and whether nothing was rounded off.
fn scaled(number: &ArrayRef, scale: usize) -> Option<(i128, bool)> {
    let text = match number.data_type() {
        _ if number.is_null(0) => return None,
        from if from.is_floating() => {
            match strictly(number, &DataType::Float64)?.as_primitive::<Float64Type>().value(0) {
                float if float.is_nan() => return Some((i128::MAX, true)),
                float if scale == 0 || float.is_infinite() => {
                    return Some((float.floor() as i128, float.fract() == 0.0));
                }
                // The fewest digits that give this float are those that the user wrote.
                float => float.to_string(),
            }
        }
        DataType::Decimal128(_, 0..) => number.as_primitive::<Decimal128Type>().value_as_string(0),
        from if from.is_integer() => strictly(number, &DataType::Utf8)?.as_string::<i32>().value(0).to_owned(),
        _ => return None,
    };
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let (kept, cut) = fraction.split_at(scale.min(fraction.len()));
    let (is_negative, is_whole) = (text.starts_with('-'), cut.bytes().all(|digit| digit == b'0'));
    let truncated =
        format!("{whole}{kept:0<scale$}").parse().unwrap_or(if is_negative { i128::MIN } else { i128::MAX });
    Some((truncated.saturating_sub((is_negative && !is_whole).into()), is_whole))
}

/// The same values in another type of their kind. Only a float may be rounded.
fn convert(values: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    use DataType::*;
    match (values.data_type(), to) {
        (from, _) if from == to => Some(values.clone()),
        (from, _) if from == &Null || values.null_count() == values.len() && !from.is_nested() => {
            Some(new_null_array(to, values.len()))
        }
        (from, Float32 | Float64) if from.is_integer() || from.is_floating() => strictly(values, to),
        (from, _) if from.is_integer() && to.is_integer() || from.is_string() && to.is_string() => strictly(values, to),
        (Binary, LargeBinary | FixedSizeBinary(_)) => strictly(values, to),
        (Timestamp(unit, _), Timestamp(_, zone)) => losslessly(&strictly(values, &Timestamp(*unit, zone.clone()))?, to),
        (Date32, Date64) | (Duration(_), Duration(_)) | (Time64(_), Time32(_) | Time64(_)) => losslessly(values, to),
        _ => None,
    }
}

fn losslessly(values: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    strictly(values, to).filter(|cast| strictly(cast, values.data_type()).as_ref() == Some(values))
}

fn strictly(values: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    cast_with_options(values, to, &CastOptions { safe: false, ..CastOptions::default() }).ok()
}

fn shared(array: impl Array + 'static) -> ArrayRef {
    Arc::new(array)
}
