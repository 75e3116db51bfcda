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
/// A parameter counts each time that it is used.
const MAX_PARAMETER_BYTES: usize = 32 << 20;
/// How far into a condition its column is looked for.
const SUBJECT_TOKENS: usize = 64;

/// What a filter is read against.
pub struct Context<'a> {
    pub schema: &'a TableSchema,
    pub sql: &'a str,
    pub parameters: Option<&'a RecordBatch>,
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

pub fn parse(schema: &TableSchema, sql: &str, parameters: Option<&RecordBatch>) -> Result<Plan> {
    if let Some(parameters) = parameters.filter(|it| it.num_columns() > 0 && it.num_rows() != 1) {
        return Err(Error::Invalid(format!("a filter's parameters are one row, not {}", parameters.num_rows())));
    }
    let (context, tokens) = (Context { schema, sql, parameters }, tokenize(sql)?);
    let values = tokens.iter().filter_map(|token| context.parameter(token));
    if values.map(|value| value.to_data().get_slice_memory_size()).sum::<Result<usize, _>>()? > MAX_PARAMETER_BYTES {
        return Err(Error::TooLarge(format!(
            "a filter's parameters may add up to at most {MAX_PARAMETER_BYTES} bytes"
        )));
    }
    Parser { context, conditions: 0, allowance: Allowance::default() }.any(&tokens, 0, false)
}

struct Parser<'a> {
    context: Context<'a>,
    conditions: usize,
    allowance: Allowance,
}

/// In each step, `start` is where the tokens are, or would be if there were any.
impl Parser<'_> {
    fn any(&mut self, tokens: &[Token], start: usize, negated: bool) -> Result<Plan> {
        let parts = split(tokens, start, "or").into_iter().map(|(part, start)| self.all(part, start, negated));
        Plan::join(Join::Any.negated_if(negated), parts.collect::<Result<_>>()?)
    }

    fn all(&mut self, tokens: &[Token], start: usize, negated: bool) -> Result<Plan> {
        let parts = split(tokens, start, "and").into_iter().map(|(part, start)| self.condition(part, start, negated));
        Plan::join(Join::All.negated_if(negated), parts.collect::<Result<_>>()?)
    }

    fn condition(&mut self, mut tokens: &[Token], mut start: usize, mut negated: bool) -> Result<Plan> {
        while let Some(not) = tokens.first().filter(|token| token.is("not")) {
            (tokens, start, negated) = (&tokens[1..], not.end(), !negated);
        }
        if tokens.is_empty() {
            return Err(fault(self.context.sql, start, "a condition is missing"));
        }
        if let Some(inner) = enclosed(tokens, "(") {
            return self.any(inner, tokens[0].end(), negated);
        }
        self.conditions += 1;
        if self.conditions > MAX_CONDITIONS {
            return Err(Error::TooLarge(format!("a filter may have at most {MAX_CONDITIONS} conditions")));
        }
        match simple::test(&self.context, tokens, negated) {
            Some(test) => Ok(Plan::Test(test)),
            None => {
                self.refuse_quoted_column(tokens)?;
                computed::plan(&self.context, tokens, negated, &mut self.allowance)
            }
        }
    }

    /// Most SQL reads `"tag" != 'a'` as a test of a column. Lance reads two strings, and a delete would take every row.
    ///
    /// Only the first mention of a column counts, so that `lower(kind) = "tag"` still compares with a string.
    fn refuse_quoted_column(&self, tokens: &[Token]) -> Result<()> {
        let columns = self.context.schema.arrow().fields();
        let is_column = |name: &str| columns.iter().any(|column| column.name().eq_ignore_ascii_case(name));
        let mut names = tokens.iter().take(SUBJECT_TOKENS).filter(|token| !token.text.starts_with('\''));
        match names.find(|token| is_column(&token.value())) {
            Some(token) if token.text.starts_with('"') => Err(self.context.fault(
                token,
                "double quotes make a string: put a column's name in backticks, or a string in single quotes",
            )),
            _ => Ok(()),
        }
    }
}

/// Cuts at each `keyword` that joins conditions: not one in brackets, and not the AND of a BETWEEN.
fn split<'t, 'a>(tokens: &'t [Token<'a>], mut start: usize, keyword: &str) -> Vec<(&'t [Token<'a>], usize)> {
    let (mut parts, mut first, mut in_between) = (Vec::new(), 0, false);
    for (at, token) in outermost(tokens).filter(|&(at, _)| at == 0 || !tokens[at - 1].is(".")) {
        if token.is("between") || in_between && token.is("and") {
            in_between = !in_between;
        } else if token.is(keyword) {
            parts.push((&tokens[first..at], start));
            (first, start) = (at + 1, token.end());
        }
    }
    parts.push((&tokens[first..], start));
    parts
}
