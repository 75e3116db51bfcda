//! Reads JSON, and lists as Python and NumPy print them, which is how pandas puts them in a CSV cell.
//!
//! Numbers are handed over as the text that was written. The column's type then decides what they
//! mean, so that a long id or a decimal never passes through a float.

use std::borrow::Cow;

use anyhow::{Error, Result, anyhow, ensure};
use memchr::memchr2;

use super::text::find_near;
use super::{Spelling, quoted};

const MAX_DEPTH: usize = 64;

#[derive(Clone)]
pub struct Literal<'a> {
    rest: &'a str,
    depth: usize,
}

pub enum Token<'a> {
    Null,
    /// A number or a Boolean, unless the text is wrong.
    Bare(&'a str),
    String(Cow<'a, str>),
    /// The cursor stays before the bracket.
    List,
    Object,
}

impl<'a> Literal<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, depth: 0 }
    }

    pub fn end(&mut self) -> Result<()> {
        self.peek().map_or(Ok(()), |_| Err(self.expected("nothing more")))
    }

    pub fn token(&mut self) -> Result<Token<'a>> {
        Ok(match self.peek() {
            Some(b'[') => Token::List,
            Some(b'{') => Token::Object,
            Some(quote @ (b'"' | b'\'')) => Token::String(self.string(quote)?),
            _ => {
                let ends = |byte: u8| byte <= b' ' || matches!(byte, b',' | b']' | b'}' | b':');
                let (word, rest) = self.rest.split_at(self.rest.bytes().position(ends).unwrap_or(self.rest.len()));
                ensure!(!word.is_empty(), self.expected("a value"));
                self.rest = rest;
                if matches!(word, "null" | "None") { Token::Null } else { Token::Bare(word) }
            }
        })
    }

    /// Has `item` read each item, and returns their number.
    pub fn list(&mut self, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<usize> {
        self.enter()?;
        let (mut items, mut commas) = (0, false);
        while !self.take(b']') {
            // NumPy parts items by spaces alone. A list that mixes both has decimal commas, or a typo.
            if items > 0 {
                let comma = self.take(b',');
                ensure!(if items == 1 { !self.rest.is_empty() } else { comma == commas }, self.expected("',' or ']'"));
                commas = comma;
            }
            item(self)?;
            items += 1;
        }
        self.depth -= 1;
        Ok(items)
    }

    /// Reads a list that holds only plain numbers and commas, as nearly every vector does, and
    /// returns their count. Any other list is left unread, for `list` to judge.
    pub fn floats(&mut self, values: &mut Vec<f64>) -> Option<usize> {
        let (mut inside, rest) = self.rest[1..].split_once(']')?;
        let before = values.len();
        loop {
            let end = find_near(b',', inside.as_bytes()).unwrap_or(inside.len());
            let Some(value) = Spelling::PLAIN.plain_float(inside[..end].trim_ascii()) else {
                values.truncate(before);
                return None;
            };
            values.push(value);
            match inside.get(end + 1..) {
                Some(after) => inside = after,
                None => break,
            }
        }
        self.rest = rest;
        Some(values.len() - before)
    }

    /// Has `member` read the value of each name.
    pub fn object(&mut self, mut member: impl FnMut(&str, &mut Self) -> Result<()>) -> Result<()> {
        self.enter()?;
        let mut first = true;
        while !self.take(b'}') {
            ensure!(std::mem::take(&mut first) || self.take(b','), self.expected("',' or '}'"));
            let Some(quote @ (b'"' | b'\'')) = self.peek() else { return Err(self.expected("a name in quotes")) };
            let name = self.string(quote)?;
            ensure!(self.take(b':'), self.expected("':'"));
            member(&name, self)?;
        }
        self.depth -= 1;
        Ok(())
    }

    /// The text of the next value.
    pub fn raw(&mut self) -> Result<&'a str> {
        let start = self.rest;
        match self.token()? {
            Token::List => _ = self.list(|items| items.raw().map(drop))?,
            Token::Object => self.object(|_, value| value.raw().map(drop))?,
            _ => {}
        }
        Ok(start[..start.len() - self.rest.len()].trim_start())
    }

    fn enter(&mut self) -> Result<()> {
        self.rest = &self.rest[1..];
        self.depth += 1;
        ensure!(self.depth <= MAX_DEPTH, "nesting is limited to {MAX_DEPTH} levels");
        Ok(())
    }

    fn peek(&mut self) -> Option<u8> {
        self.rest = self.rest.trim_ascii_start();
        self.rest.bytes().next()
    }

    fn take(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn expected(&self, what: &str) -> Error {
        anyhow!("expected {what}, found {}", if self.rest.is_empty() { "the end".into() } else { quoted(self.rest) })
    }

    fn string(&mut self, quote: u8) -> Result<Cow<'a, str>> {
        let (mut end, mut has_escapes) = (1, false);
        loop {
            let found = self.rest.as_bytes().get(end..).and_then(|rest| memchr2(quote, b'\\', rest));
            end += found.ok_or_else(|| anyhow!("{} has no closing quote", quoted(self.rest)))? + 1;
            if self.rest.as_bytes()[end - 1] == quote {
                break;
            }
            (end, has_escapes) = (end + 1, true);
        }
        let (string, rest) = self.rest.split_at(end);
        self.rest = rest;
        let inside = &string[1..end - 1];
        if !has_escapes {
            return Ok(inside.into());
        }
        let unescaped: serde_json::Result<String> = match quote {
            b'"' => serde_json::from_str(string),
            _ => serde_json::from_str(&format!("\"{}\"", inside.replace("\\'", "'").replace('"', "\\\""))),
        };
        unescaped.map(Cow::Owned).map_err(|_| anyhow!("{} has an escape that JSON does not allow", quoted(inside)))
    }
}
