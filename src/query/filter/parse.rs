//! Takes a filter apart at its AND, OR and NOT, and plans each condition.
//!
//! Chains are loops here, so their length costs no stack. Every NOT is moved down to the conditions
//! by De Morgan's laws, which hold with SQL's nulls too, so a plan only ever asks where one is true.

use arrow::array::{ArrayRef, RecordBatch};

use super::computed::{self, Allowance};
use super::plan::{Join, Plan};
use super::simple;
use super::tokens::{Token, enclosed, fault, outermost, tokenize};
use crate::error::{Error, Result};
use crate::schema::TableSchema;

const MAX_CONDITIONS: usize = 100_000;

/// What a filter is read against.
pub struct Context<'a> {
    pub schema: &'a TableSchema,
    pub sql: &'a str,
    parameters: Option<&'a RecordBatch>,
}

impl Context<'_> {
    /// An array of one value.
    pub fn parameter(&self, token: &Token) -> Option<&ArrayRef> {
        self.parameters?.column_by_name(token.text.strip_prefix('$')?)
    }

    pub fn fault(&self, token: &Token, problem: impl std::fmt::Display) -> Error {
        fault(self.sql, token.start, problem)
    }
}

/// The NOTs around a condition. Under any at all, Lance compares a literal in its own type and not in the column's.
#[derive(Clone, Copy, Default)]
pub struct Nots {
    pub odd: bool,
    pub any: bool,
}

pub fn parse(schema: &TableSchema, sql: &str, parameters: Option<&RecordBatch>) -> Result<Plan> {
    if let Some(parameters) = parameters.filter(|it| it.num_columns() > 0 && it.num_rows() != 1) {
        return Err(Error::Invalid(format!("a filter's parameters are one row, not {}", parameters.num_rows())));
    }
    let context = Context { schema, sql, parameters };
    Parser { context, conditions: 0, allowance: Allowance::default() }.any(&tokenize(sql)?, 0, Nots::default())
}

struct Parser<'a> {
    context: Context<'a>,
    conditions: usize,
    allowance: Allowance,
}

/// In each step, `start` is where the tokens are, or would be if there were any.
impl Parser<'_> {
    fn any(&mut self, tokens: &[Token], start: usize, nots: Nots) -> Result<Plan> {
        let parts = split(tokens, start, "or").into_iter().map(|(part, start)| self.all(part, start, nots));
        Plan::join(Join::Any.negated_if(nots.odd), parts.collect::<Result<_>>()?)
    }

    fn all(&mut self, tokens: &[Token], start: usize, nots: Nots) -> Result<Plan> {
        let parts = split(tokens, start, "and").into_iter().map(|(part, start)| self.condition(part, start, nots));
        Plan::join(Join::All.negated_if(nots.odd), parts.collect::<Result<_>>()?)
    }

    fn condition(&mut self, mut tokens: &[Token], mut start: usize, mut nots: Nots) -> Result<Plan> {
        while let Some(not) = tokens.first().filter(|token| token.is("not")) {
            (tokens, start, nots) = (&tokens[1..], not.end(), Nots { odd: !nots.odd, any: true });
        }
        if tokens.is_empty() {
            return Err(fault(self.context.sql, start, "a condition is missing"));
        }
        if let Some(inner) = enclosed(tokens, "(") {
            return self.any(inner, tokens[0].end(), nots);
        }
        self.conditions += 1;
        if self.conditions > MAX_CONDITIONS {
            return Err(Error::TooLarge(format!("a filter may have at most {MAX_CONDITIONS} conditions")));
        }
        match simple::test(&self.context, tokens, nots) {
            Some(test) => Ok(Plan::Test(test)),
            None => computed::plan(&self.context, tokens, nots, &mut self.allowance),
        }
    }
}

/// Cuts at each `keyword` that joins conditions: not one in brackets or in a CASE, and not the AND of a BETWEEN.
fn split<'t, 'a>(tokens: &'t [Token<'a>], mut start: usize, keyword: &str) -> Vec<(&'t [Token<'a>], usize)> {
    let (mut parts, mut first, mut cases, mut in_between) = (Vec::new(), 0, 0, false);
    for (at, token) in outermost(tokens).filter(|&(at, _)| at == 0 || !tokens[at - 1].is(".")) {
        if token.is("case") {
            cases += 1;
        } else if cases > 0 {
            cases -= usize::from(token.is("end"));
        } else if token.is("between") || in_between && token.is("and") {
            in_between = !in_between;
        } else if token.is(keyword) {
            parts.push((&tokens[first..at], start));
            (first, start) = (at + 1, token.end());
        }
    }
    parts.push((&tokens[first..], start));
    parts
}
