//! Conditions that Lance's planner reads, and DataFusion evaluates.

mod limits;
mod lower;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, BooleanBufferBuilder, StructArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::DataFusionError;
use datafusion::logical_expr::expr::InList;
use datafusion::physical_plan::PhysicalExpr;
use datafusion::prelude::{Expr, lit};
use datafusion::scalar::ScalarValue;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token as SqlToken;
use lance_datafusion::planner::Planner;

pub use limits::Allowance;

use super::parse::{Context, Nots};
use super::plan::Plan;
use super::simple::items;
use super::tokens::{Kind, Token, place};
use crate::error::{Error, Result};
use crate::query::fetch::batch_of;
use crate::schema::{FieldId, unknown_column};

pub struct Computed {
    pub columns: Vec<FieldId>,
    schema: SchemaRef,
    expression: Arc<dyn PhysicalExpr>,
    /// Where the condition stands in its filter.
    place: Arc<str>,
}

impl Computed {
    /// Which of the rows `within` pass. The others are never looked at, so they cause no error.
    pub fn passes(&self, columns: impl Iterator<Item = ArrayRef>, within: BooleanBuffer) -> Result<BooleanBuffer> {
        let batch = batch_of(&self.schema, columns.map(with_struct_nulls).collect::<Result<_>>()?, within.len())?;
        let batch = filter_record_batch(&batch, &BooleanArray::from(within.clone()))?;
        let values = self.expression.evaluate(&batch).and_then(|values| values.into_array(batch.num_rows()));
        let failed = |error| Error::Invalid(format!("the filter failed at {}: {}", self.place, describe(&error)));
        let (truth, valid) = values.map_err(failed)?.as_boolean().clone().into_parts();
        let truth = valid.map_or_else(|| truth.clone(), |valid| &truth & valid.inner());
        if truth.len() == within.len() {
            return Ok(truth);
        }
        let mut passed = BooleanBufferBuilder::new(within.len());
        passed.append_n(within.len(), false);
        within.set_indices().zip(&truth).for_each(|(at, truth)| passed.set_bit(at, truth));
        Ok(passed.finish())
    }
}

/// DataFusion reads the fields of a null struct, which hold anything in a memtable and nulls in a file.
fn with_struct_nulls(column: ArrayRef) -> Result<ArrayRef> {
    let Some(parent) = column.as_struct_opt() else { return Ok(column) };
    let children = parent.flatten().1.into_iter().map(with_struct_nulls).collect::<Result<_>>()?;
    let (fields, nulls) = (parent.fields().clone(), parent.nulls().cloned());
    Ok(Arc::new(StructArray::try_new_with_length(fields, children, nulls, parent.len())?))
}

pub fn plan(context: &Context, tokens: &[Token], nots: Nots, allowance: &mut Allowance) -> Result<Plan> {
    allowance.spend(context, tokens)?;
    let condition = Condition::new(context, tokens)?;
    let nots = if nots.odd {
        "NOT "
    } else if nots.any {
        "NOT NOT "
    } else {
        ""
    };
    // The brackets keep the clauses of a statement out.
    let text = format!("{nots}({})", render(tokens));
    // Lance panics on some of the syntax that it lacks.
    let planned = catch_unwind(AssertUnwindSafe(|| condition.plan(&text)));
    planned
        .unwrap_or_else(|_| Err("Lance's dialect has no such expression".into()))
        .map_err(|it| explain(context, tokens, it))
}

/// What planning one condition needs. A failure is the text of its cause.
struct Condition<'a> {
    context: &'a Context<'a>,
    /// Knows the columns, and after them each parameter as a column, which its value then replaces.
    planner: Planner,
    columns: Vec<FieldId>,
    schema: SchemaRef,
    parameters: Vec<(&'a str, &'a ArrayRef)>,
    place: Arc<str>,
}

impl<'a> Condition<'a> {
    /// Planning costs more with each column, so the planner gets only those that the condition names.
    fn new(context: &'a Context, tokens: &[Token<'a>]) -> Result<Self> {
        let names =
            Vec::from_iter(tokens.iter().filter(|it| matches!(it.kind, Kind::Word | Kind::Name)).map(Token::value));
        let is_named =
            |&column: &FieldId| names.iter().any(|name| name.eq_ignore_ascii_case(context.schema.field(column).name()));
        let columns = Vec::from_iter(context.schema.columns().iter().copied().filter(is_named));
        let schema = context.schema.project(&columns);
        let mut parameters = Vec::new();
        for token in tokens.iter().filter(|token| token.kind == Kind::Parameter) {
            let missing = || context.fault(token, format!("no value was given for the parameter {}", token.text));
            parameters.push((token.text, context.parameter(token).ok_or_else(missing)?));
        }
        parameters.sort_by_key(|(name, _)| *name);
        parameters.dedup_by_key(|(name, _)| *name);
        let more = parameters.iter().map(|(name, value)| Arc::new(Field::new(*name, value.data_type().clone(), true)));
        let planner = Planner::new(Arc::new(Schema::new(Vec::from_iter(schema.fields().iter().cloned().chain(more)))));
        Ok(Self { context, planner, columns, schema, parameters, place: place(context.sql, tokens[0].start).into() })
    }

    fn plan(&self, text: &str) -> Result<Plan, String> {
        let mut expression = self.planner.parse_filter(text).map_err(describe_lance)?;
        if !self.parameters.is_empty() {
            expression = expression.transform_down(|node| self.bind(node)).map_err(|error| describe(&error))?.data;
        }
        self.lower(&self.planner.optimize_expr(expression).map_err(describe_lance)?, false)
    }

    fn parameter(&self, node: &Expr) -> Option<&ArrayRef> {
        let Expr::Column(column) = node else { return None };
        self.parameters.iter().find(|(name, _)| *name == column.name).map(|(_, value)| *value)
    }

    fn bind(&self, node: Expr) -> Result<Transformed<Expr>, DataFusionError> {
        let literal = |values: &ArrayRef, at: usize| ScalarValue::try_from_array(values, at).map(lit);
        if let Some(value) = self.parameter(&node) {
            return literal(value, 0).map(Transformed::yes);
        }
        if let Expr::InList(InList { expr, list, negated }) = &node
            && let [only] = &list[..]
            && let Some(items) = self.parameter(only).and_then(items)
        {
            let list = (0..items.len()).map(|at| literal(&items, at)).collect::<Result<Vec<_>, _>>()?;
            return Ok(Transformed::yes(if list.is_empty() {
                lit(*negated)
            } else {
                expr.clone().in_list(list, *negated)
            }));
        }
        Ok(Transformed::no(node))
    }

    fn computed(&self, expression: &Expr) -> Result<Plan, String> {
        let expression = self.planner.create_physical_expr(expression).map_err(describe_lance)?;
        let Self { columns, schema, place, .. } = self;
        match expression.data_type(schema).map_err(|error| describe(&error))? {
            DataType::Boolean => {
                let (columns, schema, place) = (columns.clone(), schema.clone(), place.clone());
                Ok(Plan::Computed(Computed { columns, schema, expression, place }))
            }
            other => Err(format!("a condition must be true or false, and this is of type {other}")),
        }
    }
}

/// The tokens as written, without comments, and with each parameter as a quoted column.
fn render(tokens: &[Token]) -> String {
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
fn explain(context: &Context, tokens: &[Token], cause: String) -> Error {
    if let Some((_, rest)) = cause.split_once("No field named ") {
        let names = tokens.iter().filter(|token| matches!(token.kind, Kind::Word | Kind::Name));
        let named = names.filter(|token| rest.trim_start_matches('"').starts_with(&*token.value()));
        if let Some(token) = named.min_by_key(|token| std::cmp::Reverse(token.value().len())) {
            return context.fault(token, unknown_column(&token.value(), context.schema.arrow()));
        }
    }
    if cause.starts_with("Error parsing statement") {
        let syntax = Parser::new(&GenericDialect).try_with_sql(&render(tokens)).and_then(|mut parser| {
            parser.parse_expr()?;
            parser.expect_token(&SqlToken::EOF)
        });
        if let Err(ParserError::ParserError(problem) | ParserError::TokenizerError(problem)) = syntax {
            let problem = problem.split(" at Line: ").next().unwrap_or_default().replace("EOF", "the condition's end");
            return context.fault(&tokens[0], problem);
        }
    }
    context.fault(&tokens[0], cause.chars().take(500).collect::<String>())
}

/// The cause alone, without the place in Lance's source.
fn describe_lance(error: lance_core::Error) -> String {
    let text = error.to_string();
    let text = text.rsplit("Invalid user input: ").next().unwrap_or_default();
    let source_place =
        text.match_indices(", ").find(|(at, _)| text[at + 2..].split(' ').next().is_some_and(|it| it.contains(".rs:")));
    text[..source_place.map_or(text.len(), |(at, _)| at)].to_owned()
}

fn describe(error: &DataFusionError) -> String {
    error.find_root().message().into_owned()
}
