//! Reads the usual conditions, a field against literals or parameters, without Lance's planner.
//!
//! This is only a short cut. It gives `None` wherever the planner might decide otherwise, and for
//! every mistake, which the planner then reports.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, TimeUnit};

use super::parse::{Context, Nots};
use super::plan::{Subject, Test, item_of};
use super::tokens::{Kind, Token, enclosed};
use crate::index::scalar::{ValueSet, joined, ordered_type};

/// Each comparison, and whether it accepts what is below, equal and above.
const COMPARISONS: [(&str, [bool; 3]); 8] = [
    ("=", [false, true, false]),
    ("==", [false, true, false]),
    ("!=", [true, false, true]),
    ("<>", [true, false, true]),
    ("<", [true, false, false]),
    ("<=", [true, true, false]),
    (">", [false, false, true]),
    (">=", [false, true, true]),
];

pub fn comparison(symbol: &str, value: &ArrayRef, negated: bool) -> Option<ValueSet> {
    let (_, accept) = COMPARISONS.iter().find(|(known, _)| *known == symbol)?;
    ValueSet::compared(value, accept.map(|accepted| accepted != negated)).ok()
}

/// The strings that start as a LIKE pattern does, and whether all of those match it.
pub fn like(of: &DataType, pattern: &str, negated: bool) -> Option<(ValueSet, bool)> {
    let (prefix, rest) = pattern.split_at(pattern.find(['%', '_', '\\']).filter(|_| of.is_string())?);
    Some((ValueSet::prefixed(of, prefix, negated).ok()?, rest == "%"))
}

pub fn test(context: &Context, tokens: &[Token], nots: Nots) -> Option<Test> {
    if let Some(arguments) = enclosed(&tokens[1..], "(") {
        return membership(context, &tokens[0], arguments).filter(|_| !nots.odd);
    }
    let (subject, data_type, rest) = field(context, tokens)?;
    let of = ordered_type(data_type)?;
    let (negated, rest) = match rest {
        [not, rest @ ..] if not.is("not") && rest.first()?.kind == Kind::Word && !rest[0].is("is") => (!nots.odd, rest),
        _ => (nots.odd, rest),
    };
    let values = Values { context, of, narrow_floats: !nots.any };
    let wanted = match rest {
        [] if of == &DataType::Boolean => comparison("=", &shared(BooleanArray::from(vec![true])), negated)?,
        [is, null] if is.is("is") && null.is("null") => ValueSet::null(of, negated),
        [is, not, null] if is.is("is") && not.is("not") && null.is("null") => ValueSet::null(of, !negated),
        [word, list @ ..] if word.is("in") => {
            // Lance narrows the list of a column, but not that of a struct's field.
            let values = Values { narrow_floats: values.narrow_floats && subject.path.is_empty(), ..values };
            ValueSet::listed(&values.list(list, "(")?, negated).ok()?
        }
        [word, bounds @ ..] if word.is("between") => {
            let and = bounds.iter().position(|token| token.is("and"))?;
            let low = comparison(">=", &values.single(&bounds[..and])?, negated)?;
            let high = comparison("<=", &values.single(&bounds[and + 1..])?, negated)?;
            ValueSet::in_at_least(if negated { 1 } else { 2 }, &[low, high]).ok()?
        }
        [word, pattern @ ..] if word.is("like") => {
            let pattern = Values { of: &DataType::Utf8, ..values }.single(pattern)?;
            like(of, pattern.as_string::<i32>().iter().next()??, negated).filter(|(_, exact)| *exact)?.0
        }
        [symbol, value @ ..] => comparison(symbol.text, &values.single(value)?, negated)?,
        [] => return None,
    };
    Some(Test { subject, wanted })
}

/// `array_has(field, value)` and `array_has_any(field, list)`.
fn membership(context: &Context, function: &Token, arguments: &[Token]) -> Option<Test> {
    let (subject, list_type, [comma, sought @ ..]) = field(context, arguments)? else { return None };
    let of = item_of(list_type)?.data_type();
    let values = (comma.is(",") && (of.is_integer() || of.is_string())).then_some(Values {
        context,
        of,
        narrow_floats: false,
    })?;
    let sought = match function.text {
        "array_has" | "array_contains" | "list_has" | "list_contains" => values.single(sought),
        "array_has_any" | "list_has_any" => values.list(sought, "["),
        _ => None,
    };
    let wanted = ValueSet::listed(&sought.filter(|sought| sought.null_count() == 0)?, false).ok()?;
    Some(Test { subject: Subject { any_item: true, ..subject }, wanted })
}

/// The field that `tokens` start with, its type, and the tokens after it.
fn field<'c, 't, 'a>(
    context: &'c Context,
    tokens: &'t [Token<'a>],
) -> Option<(Subject, &'c DataType, &'t [Token<'a>])> {
    let is_name = |token: &Token| match token.kind {
        Kind::Word => !["true", "false", "null"].iter().any(|literal| token.is(literal)),
        kind => kind == Kind::Name,
    };
    let (first, mut rest) = tokens.split_first().filter(|(first, _)| is_name(first))?;
    let mut fields = Vec::new();
    while let [dot, name, after @ ..] = rest
        && dot.is(".")
        && is_name(name)
    {
        fields.push(name.value());
        rest = after;
    }
    let (subject, data_type) = Subject::named(context.schema, &first.value(), &fields)?;
    Some((subject, data_type, rest))
}

/// Reads literals and parameters as values of a field's type.
#[derive(Clone, Copy)]
struct Values<'a> {
    context: &'a Context<'a>,
    of: &'a DataType,
    /// Whether Lance rounds a literal to a `Float32` field here, and does not widen the field.
    narrow_floats: bool,
}

impl Values<'_> {
    fn single(&self, tokens: &[Token]) -> Option<ArrayRef> {
        match tokens {
            [token] if token.kind == Kind::Parameter => {
                convert(self.context.parameter(token).filter(|value| !value.data_type().is_nested())?, self.of)
            }
            _ => self.convert_literals(literal(tokens)?),
        }
    }

    /// A parameter that is a list, or values between brackets.
    fn list(&self, tokens: &[Token], bracket: &str) -> Option<ArrayRef> {
        let inner = enclosed(tokens, bracket);
        if let [token] = inner.unwrap_or(tokens)
            && let Some(items) = self.context.parameter(token).and_then(items)
        {
            return convert(&items, self.of);
        }
        let listed = Vec::from_iter(inner?.split(|token| token.is(",")));
        if let Some(integers) = listed.iter().map(|tokens| number(tokens)?.parse().ok()).collect::<Option<Vec<i64>>>() {
            return self.convert_literals(shared(Int64Array::from(integers)));
        }
        if let Some(strings) = listed.iter().map(|tokens| string(tokens)).collect::<Option<Vec<_>>>() {
            return self.convert_literals(shared(StringArray::from_iter_values(strings)));
        }
        joined(&listed.iter().map(|tokens| self.single(tokens)).collect::<Option<Vec<_>>>()?).ok()
    }

    fn convert_literals(&self, literals: ArrayRef) -> Option<ArrayRef> {
        match (literals.data_type(), self.of) {
            (DataType::Float64, DataType::Float32) if !self.narrow_floats => None,
            // The planner compares timestamps in the coarser of their units.
            (_, DataType::Timestamp(TimeUnit::Nanosecond, _)) => None,
            _ => convert(&literals, self.of),
        }
    }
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
            _ => shared(Float64Array::from(vec![number.parse::<f64>().ok()?])),
        });
    }
    let text = |tokens| Some(shared(StringArray::from_iter_values([string(tokens)?])));
    match tokens.split_first()? {
        (word, []) if word.is("null") => Some(shared(NullArray::new(1))),
        (word, []) if word.is("true") || word.is("false") => Some(shared(BooleanArray::from(vec![word.is("true")]))),
        (word, rest) if word.is("date") => strictly(&text(rest)?, &DataType::Date32),
        (word, rest) if word.is("timestamp") => {
            strictly(&text(rest)?, &DataType::Timestamp(TimeUnit::Microsecond, None))
        }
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

/// The same values in another type of their kind. Only a float may be rounded.
fn convert(values: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    use DataType::*;
    match (values.data_type(), to) {
        (from, _) if from == to => Some(values.clone()),
        (Null, _) => Some(new_null_array(to, values.len())),
        (from, Float32 | Float64) if from.is_integer() || from.is_floating() => strictly(values, to),
        (from, _) if from.is_integer() && (to.is_integer() || matches!(to, Decimal128(_, 0..))) => strictly(values, to),
        (from, _) if from.is_string() && to.is_string() => strictly(values, to),
        (Binary, LargeBinary | FixedSizeBinary(_)) => strictly(values, to),
        (Timestamp(..), Timestamp(..))
        | (Date32, Date64)
        | (Duration(_), Duration(_))
        | (Time64(_), Time32(_) | Time64(_))
        | (Decimal128(..), Decimal128(..)) => {
            // Casting back in the same zone shows whether a finer unit was cut off.
            let zoned = match (values.data_type(), to) {
                (Timestamp(unit, _), Timestamp(_, zone)) => strictly(values, &Timestamp(*unit, zone.clone()))?,
                _ => values.clone(),
            };
            strictly(&zoned, to).filter(|cast| strictly(cast, zoned.data_type()).as_ref() == Some(&zoned))
        }
        _ => None,
    }
}

fn strictly(values: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    cast_with_options(values, to, &CastOptions { safe: false, ..CastOptions::default() }).ok()
}

fn shared(array: impl Array + 'static) -> ArrayRef {
    Arc::new(array)
}
