//! Cuts a filter into tokens, pairs its brackets, and refuses what no expression contains.

use std::borrow::Cow;
use std::fmt::Display;

use crate::error::{Error, Result};

const MAX_BYTES: usize = 4 << 20;
/// How deep brackets may nest.
pub const MAX_DEPTH: usize = 64;

/// Longest first.
const SYMBOLS: [&str; 23] = [
    "<=", ">=", "<>", "!=", "==", "::", "||", "<<", ">>", "=", "<", ">", ",", ".", "+", "-", "*", "/", "%", "|", "&",
    "^", "~",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Word,
    /// A name in backticks.
    Name,
    /// In single or double quotes.
    String,
    Number,
    Parameter,
    Symbol,
    /// A bracket, and how many tokens later it is closed.
    Open(usize),
    Close,
}

#[derive(Debug, Clone, Copy)]
pub struct Token<'a> {
    pub kind: Kind,
    /// As written, quotes included.
    pub text: &'a str,
    /// In bytes.
    pub start: usize,
}

impl<'a> Token<'a> {
    /// Whether this is the given keyword or symbol.
    pub fn is(&self, text: &str) -> bool {
        self.text.eq_ignore_ascii_case(text)
    }

    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// The text without its quotes.
    pub fn value(&self) -> Cow<'a, str> {
        if !matches!(self.kind, Kind::Name | Kind::String) {
            return self.text.into();
        }
        let (quote, inner) = (&self.text[..1], &self.text[1..self.text.len() - 1]);
        if inner.contains(quote) { inner.replace(&quote.repeat(2), quote).into() } else { inner.into() }
    }
}

/// The tokens outside all brackets, opening ones included, with their positions.
pub fn outermost<'t, 'a>(tokens: &'t [Token<'a>]) -> impl Iterator<Item = (usize, &'t Token<'a>)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (at, token) = (next, tokens.get(next)?);
        next += if let Kind::Open(length) = token.kind { length + 1 } else { 1 };
        Some((at, token))
    })
}

/// What lies between the brackets, if `tokens` are one pair that opens with `bracket`.
pub fn enclosed<'t, 'a>(tokens: &'t [Token<'a>], bracket: &str) -> Option<&'t [Token<'a>]> {
    let [open, inner @ .., _] = tokens else { return None };
    (open.kind == Kind::Open(tokens.len() - 1) && open.is(bracket)).then_some(inner)
}

/// Names a place in a filter by its position and by what stands there.
pub fn place(sql: &str, start: usize) -> String {
    let near: String = sql[start..].chars().take(40).collect();
    let near = if near.is_empty() { "the end".into() } else { format!("near `{near}`") };
    format!("character {} ({near})", sql[..start].chars().count() + 1)
}

pub fn fault(sql: &str, start: usize, problem: impl Display) -> Error {
    Error::Invalid(format!("bad filter at {}: {problem}", place(sql, start)))
}

pub fn tokenize(sql: &str) -> Result<Vec<Token<'_>>> {
    if sql.len() > MAX_BYTES {
        return Err(Error::TooLarge(format!("the filter has {} bytes, and may have at most {MAX_BYTES}", sql.len())));
    }
    let (mut tokens, mut open) = (Vec::<Token>::new(), Vec::<usize>::new());
    let mut rest = skip_blanks(sql);
    while !rest.is_empty() {
        let start = sql.len() - rest.len();
        let touching = tokens.last().filter(|previous| previous.end() == start);
        let (kind, length) = next_token(rest, touching).map_err(|problem| fault(sql, start, problem))?;
        let token = Token { kind, text: &rest[..length], start };
        match kind {
            Kind::Open(_) if open.len() == MAX_DEPTH => {
                return Err(Error::TooLarge(format!("a filter's brackets may nest at most {MAX_DEPTH} deep")));
            }
            Kind::Open(_) => open.push(tokens.len()),
            Kind::Close => {
                let partner = open.pop().filter(|&at| tokens[at].is("(") == token.is(")"));
                let partner = partner.ok_or_else(|| fault(sql, start, "this bracket closes nothing"))?;
                tokens[partner].kind = Kind::Open(tokens.len() - partner);
            }
            _ => {}
        }
        tokens.push(token);
        rest = skip_blanks(&rest[length..]);
    }
    match open.pop() {
        Some(at) => Err(fault(sql, tokens[at].start, "this bracket is never closed")),
        None => Ok(tokens),
    }
}

fn skip_blanks(mut text: &str) -> &str {
    loop {
        text = text.trim_start();
        if let Some(comment) = text.strip_prefix("--") {
            text = comment.split_once('\n').unwrap_or_default().1;
        } else if let Some((_, after)) = text.strip_prefix("/*").and_then(|comment| comment.split_once("*/")) {
            text = after;
        } else {
            return text;
        }
    }
}

/// The kind and length of the token that `text` starts with. `touching` is a token that ends right there.
fn next_token(text: &str, touching: Option<&Token>) -> Result<(Kind, usize), String> {
    let length_while = |from: usize, accept: &dyn Fn(char) -> bool| {
        text[from..].find(|next| !accept(next)).map_or(text.len(), |length| from + length)
    };
    let in_word = |next: char| next.is_alphanumeric() || next == '_';
    let has_digit = |at: usize| text.as_bytes().get(at).is_some_and(u8::is_ascii_digit);
    let follows_name = || touching.is_some_and(|token| matches!(token.kind, Kind::Word | Kind::Name | Kind::Close));
    let first = text.chars().next().unwrap_or_default();
    Ok(match first {
        '(' | '[' => (Kind::Open(0), 1),
        ')' | ']' => (Kind::Close, 1),
        // Such strings end by other rules, and Lance has none of them.
        '\'' | '"' if touching.is_some_and(|prefix| ["b", "e", "n", "nq", "q", "r"].iter().any(|it| prefix.is(it))) => {
            return Err("a string cannot have this prefix".into());
        }
        '\'' | '"' | '`' => {
            let mut length = 0;
            while text[length..].starts_with(first) {
                length += text[length + 1..].find(first).ok_or("this quote is never closed")? + 2;
            }
            (if first == '`' { Kind::Name } else { Kind::String }, length)
        }
        '$' if text[1..].starts_with(in_word) => (Kind::Parameter, length_while(1, &in_word)),
        _ if has_digit(0) || first == '.' && has_digit(1) && !follows_name() => {
            let length = length_while(0, &|next| in_word(next) || next == '.');
            let has_exponent_sign =
                text[..length].ends_with(['e', 'E']) && text[length..].starts_with(['+', '-']) && has_digit(length + 1);
            (Kind::Number, if has_exponent_sign { length_while(length + 1, &in_word) } else { length })
        }
        _ if in_word(first) => (Kind::Word, length_while(0, &|next| in_word(next) || matches!(next, '$' | '#' | '@'))),
        _ if text.starts_with("/*") => return Err("this comment is never closed".into()),
        ';' => return Err("a filter is one expression, and not a statement".into()),
        _ => match SYMBOLS.iter().find(|symbol| text.starts_with(*symbol)) {
            Some(symbol) => (Kind::Symbol, symbol.len()),
            None => return Err(format!("{first:?} has no meaning here")),
        },
    })
}
