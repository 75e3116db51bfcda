//! Bounds the stack, time and memory that one filter can take in Lance's planner.

use crate::error::{Error, Result};
use crate::query::filter::parse::Context;
use crate::query::filter::tokens::{Kind, Token, outermost};
use crate::query::filter::values::items;

/// The parser, the planner and evaluation all recurse, with no check of their own.
const MAX_DEPTH: usize = 64;
/// The planner writes the operand of a BETWEEN, and of some functions, out twice. So each counts as this many levels.
const DOUBLING: usize = 3;
/// Planning was seen to take up to 30 kB of stack for each level. So many levels fit any thread's stack.
const SHALLOW_DEPTH: usize = 16;
const DEEP_STACK_BYTES: usize = 16 << 20;
const MAX_CONDITIONS: usize = 1000;
const MAX_TOKENS: usize = 20_000;

/// Functions whose result is as large as an argument says.
const GENERATORS: [&str; 9] = [
    "repeat",
    "lpad",
    "rpad",
    "range",
    "generate_series",
    "array_repeat",
    "list_repeat",
    "array_resize",
    "list_resize",
];

/// What a filter's computed conditions have used so far.
#[derive(Default)]
pub struct Allowance {
    conditions: usize,
    tokens: usize,
}

impl Allowance {
    pub(super) fn spend(&mut self, context: &Context, tokens: &[Token]) -> Result<()> {
        for (at, token) in tokens.iter().enumerate() {
            if token.is("select") && !tokens[..at].last().is_some_and(|dot| dot.is(".")) {
                return Err(context.fault(token, "a filter is one expression, and cannot hold a query"));
            }
            let is_called = tokens.get(at + 1).is_some_and(|next| next.is("("));
            if is_called && GENERATORS.iter().any(|name| token.value().eq_ignore_ascii_case(name)) {
                return Err(context.fault(token, "a filter cannot call this function, whose result has no bound"));
            }
            self.tokens += context.parameter(token).and_then(items).map_or(1, |items| items.len());
        }
        self.conditions += 1;
        let limits = [
            (self.conditions, MAX_CONDITIONS, "computed conditions in a filter"),
            (self.tokens, MAX_TOKENS, "words, values and symbols in a filter's computed conditions"),
            (
                depth(tokens),
                MAX_DEPTH,
                "words and operators in one computed condition, where nested brackets count as 4",
            ),
        ];
        match limits.into_iter().find(|(used, limit, _)| used > limit) {
            Some((_, limit, what)) => Err(Error::TooLarge(format!("there may be at most {limit} {what}"))),
            None => Ok(()),
        }
    }
}

/// Runs the planning of a deep condition on a thread of its own.
pub(super) fn with_stack_for<T: Send>(tokens: &[Token], plan: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    if depth(tokens) <= SHALLOW_DEPTH {
        return plan();
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(DEEP_STACK_BYTES).spawn_scoped(scope, plan);
        let thread = thread.map_err(|error| Error::Unavailable(format!("cannot start a thread: {error}")))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// At least the depth of the syntax tree, in which any word, symbol or bracket may add a level.
fn depth(tokens: &[Token]) -> usize {
    let (mut deepest, mut levels, mut below) = (0, 0, 0);
    for (at, token) in outermost(tokens) {
        match token.kind {
            Kind::Symbol if token.is(",") => (levels, below) = (0, 0),
            Kind::Open(length) => {
                (levels, below) = (levels + 1, below.max(DOUBLING + depth(&tokens[at + 1..at + length])))
            }
            Kind::Word if token.is("between") => levels += DOUBLING,
            Kind::Symbol | Kind::Word => levels += 1,
            _ => {}
        }
        deepest = deepest.max(levels + below);
    }
    deepest
}
