//! Takes one condition through Lance's planner, with its parameters bound.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::DataFusionError;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::{BinaryExpr, ExprSchemable, Operator, binary_expr};
use datafusion::prelude::{Expr, lit};
use datafusion::scalar::ScalarValue;
use lance_core::datatypes::Schema as LanceSchema;
use lance_datafusion::logical_expr::{resolve_column_type, resolve_expr};
use lance_datafusion::planner::Planner;

use super::wording::{describe, describe_lance};
use super::{Computed, Expression};
use crate::error::Result;
use crate::query::filter::parse::Context;
use crate::query::filter::plan::Plan;
use crate::query::filter::tokens::{Kind, Token, place};
use crate::query::filter::values::items;
use crate::schema::FieldId;

/// What planning one condition needs. A failure is the text of its cause.
pub struct Condition<'a> {
    pub context: &'a Context<'a>,
    /// Knows the columns, and after them each parameter as a column, which its value then replaces.
    planner: Planner,
    columns: Vec<FieldId>,
    schema: SchemaRef,
    parameters: Vec<(&'a str, &'a ArrayRef)>,
    place: Arc<str>,
}

impl<'a> Condition<'a> {
    /// Planning costs more with each column, so the planner gets only those that the condition names.
    pub fn new(context: &'a Context, tokens: &[Token<'a>]) -> Result<Self> {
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

    pub fn plan(&self, text: &str, negated: bool) -> Result<Plan, String> {
        // The brackets keep the clauses of a statement out. Under a NOT, the planner leaves literals to `coerce`.
        let Expr::Not(parsed) = self.planner.parse_filter(&format!("NOT ({text})")).map_err(describe_lance)? else {
            return Err("this is not one expression".into());
        };
        let bound = self.coerce(*parsed).and_then(|coerced| coerced.transform_down(|node| self.bind(node)));
        let expression = bound.map_err(|error| describe(&error))?.data;
        self.lower(&self.planner.optimize_expr(expression).map_err(describe_lance)?, negated)
    }

    /// Plans a value of any type, as stock Lance does for a new column.
    pub fn value(&self, text: &str) -> Result<Expression, String> {
        let parsed = self.planner.parse_expr(&format!("({text})"));
        let planned = parsed.and_then(|parsed| self.planner.optimize_expr(parsed)).map_err(describe_lance)?;
        let expression = self.planner.create_physical_expr(&planned).map_err(describe_lance)?;
        let (columns, schema, place) = (self.columns.clone(), self.schema.clone(), self.place.clone());
        Ok(Expression {
            data_type: expression.data_type(&schema).map_err(|error| describe(&error))?,
            is_null: planned.as_literal().is_some_and(ScalarValue::is_null),
            computed: Computed { columns, schema, expression, negated: false, place },
        })
    }

    /// Gives each literal the type of the field that it is compared with, at any depth, as Lance 15
    /// does. A number that a numeric field cannot hold is left to DataFusion, which widens the field.
    fn coerce(&self, expression: Expr) -> Result<Expr, DataFusionError> {
        let schema = LanceSchema::try_from(self.schema.as_ref())
            .map_err(|error| DataFusionError::Plan(describe_lance(error)))?;
        let is_no_number = |operand: &Expr| {
            let data_type =
                operand.as_literal().map(ScalarValue::data_type).or_else(|| resolve_column_type(operand, &schema));
            Ok(data_type.is_some_and(|it| !it.is_numeric() && !it.is_null()))
        };
        let coerced = expression.transform_up(|node| {
            if matches!(&node, Expr::BinaryExpr(it) if !is_comparison(it.op)) {
                return Ok(Transformed::no(node));
            }
            match resolve_expr(&node, &schema) {
                Ok(coerced) => Ok(Transformed::yes(coerced)),
                Err(error) if node.exists(is_no_number)? => Err(DataFusionError::Plan(describe_lance(error))),
                Err(_) => Ok(Transformed::no(node)),
            }
        });
        Ok(coerced?.data)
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

    /// Adding zero turns -0.0 into 0.0. The planner itself sees to comparisons with a literal.
    fn with_one_zero(&self, expression: Expr) -> Result<Expr, DataFusionError> {
        let schema = DFSchema::try_from(self.schema.clone())?;
        let rewritten = expression.transform_up(|node| match node {
            Expr::BinaryExpr(BinaryExpr { left, op, right })
                if is_comparison(op) && right.as_literal().is_none() && left.get_type(&schema)?.is_floating() =>
            {
                let zero = lit(ScalarValue::new_zero(&left.get_type(&schema)?)?);
                Ok(Transformed::yes(binary_expr(*left + zero.clone(), op, *right + zero)))
            }
            node => Ok(Transformed::no(node)),
        });
        Ok(rewritten?.data)
    }

    pub fn computed(&self, expression: &Expr, negated: bool) -> Result<Plan, String> {
        let expression = self.with_one_zero(expression.clone()).map_err(|error| describe(&error))?;
        let expression = self.planner.create_physical_expr(&expression).map_err(describe_lance)?;
        let Self { columns, schema, place, .. } = self;
        match expression.data_type(schema).map_err(|error| describe(&error))? {
            DataType::Boolean => {
                let (columns, schema, place) = (columns.clone(), schema.clone(), place.clone());
                Ok(Plan::Computed(Computed { columns, schema, expression, negated, place }))
            }
            other => Err(format!("a condition must be true or false, and this is of type {other}")),
        }
    }
}

fn is_comparison(operator: Operator) -> bool {
    use Operator::*;
    matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}
