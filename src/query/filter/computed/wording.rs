//! The text that the planner is given, and its errors in the user's terms.

use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token as SqlToken;

use crate::error::Error;
use crate::query::filter::parse::Context;
use crate::query::filter::tokens::{Kind, Token};
use crate::schema::unknown_column;

/// The tokens as written, without comments, and with each parameter as a quoted column.
pub fn render(tokens: &[Token]) -> String {
    let mut text = String::new();
    for (at, token) in tokens.iter().enumerate() {
        let previous = tokens[..at].last();
        text.extend(previous.filter(|previous| previous.end() < token.start).map(|_| ' '));
        match token.kind {
            Kind::Parameter if previous.is_some_and(|word| word.is("in")) => text += &format!("(`{}`)", token.text),
            Kind::Parameter => text += &format!(" `{}` ", token.text),
            _ => text += token.text,
        }
    }
    text
}

/// Finds the place of a failure, and says it in terms of what the user wrote.
pub fn explain(context: &Context, tokens: &[Token], cause: String) -> Error {
    // Lance's own message would quote the statement that it wraps the condition in.
    let syntax = Parser::new(&GenericDialect).try_with_sql(&render(tokens)).and_then(|mut parser| {
        parser.parse_expr()?;
        parser.expect_token(&SqlToken::EOF)
    });
    if let Err(ParserError::ParserError(problem) | ParserError::TokenizerError(problem)) = syntax {
        let problem = problem.split(" at Line: ").next().unwrap_or_default().replace("EOF", "the condition's end");
        return context.fault(&tokens[0], problem);
    }
    if let Some((_, rest)) = cause.split_once("No field named ") {
        let names = tokens.iter().filter(|token| matches!(token.kind, Kind::Word | Kind::Name));
        let named = names.filter(|token| rest.trim_start_matches('"').starts_with(&*token.value()));
        if let Some(token) = named.min_by_key(|token| std::cmp::Reverse(token.value().len())) {
            return context.fault(token, unknown_column(&token.value(), context.schema.arrow()));
        }
    }
    if cause.starts_with("Received literal Utf8") && ["'Date", "'Timestamp"].iter().any(|kind| cause.contains(kind)) {
        let advice =
            "a string is compared with a date or time; write date '2024-01-31' or timestamp '2024-01-31 12:00:00'";
        return context.fault(&tokens[0], advice);
    }
    context.fault(&tokens[0], cause.chars().take(500).collect::<String>())
}

/// The cause alone, without the place in Lance's source.
pub fn describe_lance(error: lance_core::Error) -> String {
    let text = error.to_string();
    let text = text.rsplit("Invalid user input: ").next().unwrap_or_default();
    let source_place =
        text.match_indices(", ").find(|(at, _)| text[at + 2..].split(' ').next().is_some_and(|it| it.contains(".rs:")));
    text[..source_place.map_or(text.len(), |(at, _)| at)].to_owned()
}

pub fn describe(error: &DataFusionError) -> String {
    error.find_root().message().into_owned()
}
