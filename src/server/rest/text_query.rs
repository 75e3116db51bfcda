//! Lance's structured text queries, as far as Pennon's search has their meaning.

use serde_json::Value;

use super::options::Options;
use super::{Failure, Outcome};
use crate::query::text::{QUOTES, TextQuery};

pub(super) fn parse(mut given: Options) -> Outcome<TextQuery> {
    // The specification wraps the query once more than `lancedb` does.
    let wrapped = match given.nested("structured_query")? {
        Some(structured) => Some(structured),
        None => given.nested("string_query")?,
    };
    if let Some(wrapped) = wrapped {
        return given.finish().and_then(|()| parse(wrapped));
    }
    let query = match given.raw("query") {
        Some(Value::String(words)) => {
            TextQuery { query: plain(&words), columns: given.take("columns")?.unwrap_or_default(), all_words: false }
        }
        Some(query) => structured(Options::of(query)?)?,
        None => return Err(Failure::invalid("the text query is missing")),
    };
    given.finish().map(|()| query)
}

fn structured(mut given: Options) -> Outcome<TextQuery> {
    let query = if let Some(words) = given.raw("match") {
        Some(matching(words)?)
    } else if let Some(phrase) = given.nested("phrase")? {
        Some(phrased(phrase)?)
    } else {
        given.nested("multi_match")?.map(in_several_columns).transpose()?
    };
    given.finish()?;
    query.ok_or_else(|| Failure::invalid("the text query is empty"))
}

fn matching(given: Value) -> Outcome<TextQuery> {
    // Here a null is not the same as no value: it has Lance choose a fuzziness for each word.
    if given.get("fuzziness").is_some_and(Value::is_null) {
        return Err(Failure::unsupported("'fuzziness' other than 0"));
    }
    let mut given = Options::of(given)?;
    let (words, column) = (given.require::<String>("terms")?, given.take::<String>("column")?);
    let all_words = given.choice("operator", &[("or", false), ("and", true)])?;
    given.only("boost", 1)?;
    given.only("fuzziness", 0)?;
    // These count only for a fuzzy match.
    given.raw("max_expansions");
    given.raw("prefix_length");
    given.finish().map(|()| TextQuery { query: plain(&words), columns: column.into_iter().collect(), all_words })
}

fn phrased(mut given: Options) -> Outcome<TextQuery> {
    let (words, column) = (given.require::<String>("terms")?, given.take::<String>("column")?);
    given.only("slop", 0)?;
    let query = format!("\"{}\"", plain(&words));
    given.finish().map(|()| TextQuery { query, columns: column.into_iter().collect(), all_words: false })
}

fn in_several_columns(mut given: Options) -> Outcome<TextQuery> {
    let mut each = given.require::<Vec<Value>>("match_queries")?.into_iter().map(matching);
    let mut all = each.next().ok_or_else(|| Failure::invalid("'match_queries' is empty"))??;
    for query in each {
        let query = query?;
        if (&query.query, query.all_words) != (&all.query, all.all_words) || query.columns.is_empty() {
            return Err(Failure::unsupported("a different match for each column"));
        }
        all.columns.extend(query.columns);
    }
    // `lancedb` says the same again in a short form.
    for repeated in ["query", "columns", "boost"] {
        given.raw(repeated);
    }
    given.finish().map(|()| all)
}

/// To Lance a quote is punctuation, and starts no phrase.
fn plain(words: &str) -> String {
    words.replace(QUOTES, " ")
}
