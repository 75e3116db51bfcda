//! Reads the usual conditions, a field against literals or parameters, without Lance's planner.
//!
//! It gives `None` for every other condition and for every mistake, which the planner then reports.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray};
use arrow::datatypes::DataType;

use super::parse::Context;
use super::plan::{Subject, Test, item_of};
use super::tokens::{Kind, Token, enclosed};
use super::values::{self, Value};
use crate::index::scalar::{ValueSet, ordered_type};

/// Whether a comparison accepts what is below, equal and above.
pub fn accepts(symbol: &str) -> Option<[bool; 3]> {
    Some(match symbol {
        "=" | "==" => [false, true, false],
        "!=" | "<>" => [true, false, true],
        "<" => [true, false, false],
        "<=" => [true, true, false],
        ">" => [false, false, true],
        ">=" => [false, true, true],
        _ => return None,
    })
}

pub fn comparison(accept: [bool; 3], value: Value, negated: bool) -> Option<ValueSet> {
    let nearest = accept[(1 - value.side as i8) as usize];
    ValueSet::compared(&value.nearest, [accept[0], nearest, accept[2]].map(|accepted| accepted != negated)).ok()
}

/// The strings that start as a LIKE pattern does, and whether all of those match it.
pub fn like(of: &DataType, pattern: &str, negated: bool) -> Option<(ValueSet, bool)> {
    let (prefix, rest) = pattern.split_at(pattern.find(['%', '_', '\\']).filter(|_| of.is_string())?);
    Some((ValueSet::prefixed(of, prefix, negated).ok()?, rest == "%"))
}

pub fn test(context: &Context, tokens: &[Token], negated: bool) -> Option<Test> {
    match enclosed(&tokens[1..], "(") {
        Some(arguments) => membership(context, &tokens[0], arguments).filter(|_| !negated),
        None => field_first(context, tokens, negated).or_else(|| value_first(context, tokens, negated)),
    }
}

fn field_first(context: &Context, tokens: &[Token], negated: bool) -> Option<Test> {
    let (subject, data_type, rest) = field(context, tokens)?;
    let of = ordered_type(data_type)?;
    let (negated, rest) = match rest {
        [not, word, ..] if not.is("not") && word.kind == Kind::Word && !word.is("is") => (!negated, &rest[1..]),
        _ => (negated, rest),
    };
    let compared = |symbol, value| comparison(accepts(symbol)?, values::single(context, value, of)?, negated);
    let wanted = match rest {
        [] if of == &DataType::Boolean => {
            let truth = Value { nearest: Arc::new(BooleanArray::from(vec![true])), side: Ordering::Equal };
            comparison(accepts("=")?, truth, negated)?
        }
        [is, null] if is.is("is") && null.is("null") => ValueSet::null(of, negated),
        [is, not, null] if is.is("is") && not.is("not") && null.is("null") => ValueSet::null(of, !negated),
        [word, list @ ..] if word.is("in") => ValueSet::listed(&values::list(context, list, "(", of)?, negated).ok()?,
        [word, bounds @ ..] if word.is("between") => {
            let and = bounds.iter().position(|token| token.is("and"))?;
            let sides = [compared(">=", &bounds[..and])?, compared("<=", &bounds[and + 1..])?];
            ValueSet::in_at_least(if negated { 1 } else { 2 }, &sides).ok()?
        }
        [word, pattern @ ..] if word.is("like") => {
            let pattern = values::single(context, pattern, &DataType::Utf8)?.nearest;
            like(of, pattern.as_string::<i32>().iter().next()??, negated).filter(|(_, exact)| *exact)?.0
        }
        [symbol, value @ ..] => compared(symbol.text, value)?,
        [] => return None,
    };
    Some(Test { subject, wanted })
}

fn value_first(context: &Context, tokens: &[Token], negated: bool) -> Option<Test> {
    let (at, [below, equal, above]) =
        tokens.iter().enumerate().find_map(|(at, token)| Some((at, accepts(token.text)?)))?;
    let (subject, data_type, []) = field(context, &tokens[at + 1..])? else { return None };
    let value = values::single(context, &tokens[..at], ordered_type(data_type)?)?;
    Some(Test { subject, wanted: comparison([above, equal, below], value, negated)? })
}

/// `array_has(field, value)` and `array_has_any(field, list)`.
fn membership(context: &Context, function: &Token, arguments: &[Token]) -> Option<Test> {
    let (subject, list_type, [comma, sought @ ..]) = field(context, arguments)? else { return None };
    let of = item_of(list_type)?.data_type();
    let sought = match function.text {
        _ if !comma.is(",") || !of.is_integer() && !of.is_string() => return None,
        "array_has" | "array_contains" | "list_has" | "list_contains" => {
            values::single(context, sought, of).filter(|value| value.side.is_eq())?.nearest
        }
        "array_has_any" | "list_has_any" => values::list(context, sought, "[", of)?,
        _ => return None,
    };
    let wanted = ValueSet::listed(&sought, false).ok().filter(|_| sought.null_count() == 0)?;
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
    // As in Lance, a name without quotes may differ in case.
    let name = first.value();
    let columns = || context.schema.arrow().fields().iter().map(|field| field.name());
    let loosely = || columns().find(|column| first.kind == Kind::Word && column.eq_ignore_ascii_case(&name));
    let column = columns().find(|column| **column == name).or_else(loosely)?;
    let (subject, data_type) = Subject::named(context.schema, column, &fields)?;
    Some((subject, data_type, rest))
}
