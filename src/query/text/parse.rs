//! Splits a typed query into words and phrases. Quotes are the only syntax, so every string is a query.

use crate::error::{Error, Result};
use crate::index::text::Clause;

const MAX_QUERY_BYTES: usize = 16 << 10;
/// Keyboards and editors put any of these in place of a plain double quote, at either end.
pub const QUOTES: [char; 8] = ['"', '“', '”', '„', '‟', '«', '»', '＂'];

/// Quotes pair up from the left. One that is left over is ordinary text.
pub(super) fn clauses(query: &str) -> Result<Vec<Clause<'_>>> {
    if query.len() > MAX_QUERY_BYTES {
        let size = query.len();
        return Err(Error::TooLarge(format!("the text query has {size} bytes, and the limit is {MAX_QUERY_BYTES}")));
    }
    let (mut clauses, mut rest) = (Vec::new(), query);
    while let Some((words, quoted)) = rest.split_once(QUOTES)
        && let Some((phrase, after)) = quoted.split_once(QUOTES)
    {
        // Spaces beside a quote only set it apart, though some tokenizers would keep them.
        clauses.extend([Clause::Words(words.trim_end()), Clause::Phrase(phrase)]);
        rest = after.trim_start();
    }
    clauses.push(Clause::Words(rest));
    clauses.retain(|(Clause::Words(text) | Clause::Phrase(text))| !text.is_empty());
    Ok(clauses)
}
