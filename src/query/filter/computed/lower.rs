//! Finds the tests in what the planner made of a condition, so that they too can use indexes.

use std::cmp::Ordering;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::logical_expr::{BinaryExpr, Operator};
use datafusion::prelude::Expr;
use datafusion::scalar::ScalarValue;

use super::condition::Condition;
use crate::index::scalar::{ValueSet, joined, ordered_type, ordered_values};
use crate::query::filter::plan::{Join, Plan, Subject, Test};
use crate::query::filter::simple::{accepts, comparison, like};
use crate::query::filter::values::Value;

impl Condition<'_> {
    pub(super) fn lower(&self, expression: &Expr, negated: bool) -> Result<Plan, String> {
        let join = |join, parts| Plan::join(join, parts).map_err(|error| error.to_string());
        match expression {
            Expr::Not(inner) => self.lower(inner, !negated),
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) => {
                let kind = if *op == Operator::And { Join::All } else { Join::Any };
                join(kind.negated_if(negated), vec![self.lower(left, negated)?, self.lower(right, negated)?])
            }
            Expr::Literal(ScalarValue::Null | ScalarValue::Boolean(None), _) => join(Join::Any, Vec::new()),
            Expr::Literal(ScalarValue::Boolean(Some(truth)), _) => {
                join(Join::Any.negated_if(*truth != negated), Vec::new())
            }
            _ => match self.test(expression, negated) {
                Some((test, true)) => Ok(Plan::Test(test)),
                Some((test, false)) => join(Join::All, vec![Plan::Test(test), self.computed(expression, negated)?]),
                None => self.computed(expression, negated),
            },
        }
    }

    /// A test that holds wherever the expression does, and whether it holds nowhere else.
    fn test(&self, expression: &Expr, negated: bool) -> Option<(Test, bool)> {
        let operand = match expression {
            Expr::BinaryExpr(BinaryExpr { left: operand, .. }) | Expr::IsNull(operand) | Expr::IsNotNull(operand) => {
                operand
            }
            Expr::InList(list) => &list.expr,
            Expr::Like(like) => &like.expr,
            _ => return None,
        };
        let (subject, data_type) = self.subject(operand)?;
        let of = ordered_type(data_type)?;
        let (wanted, exact) = match expression {
            Expr::BinaryExpr(BinaryExpr { op, right, .. }) => {
                let value = Value { nearest: value(right, of)?, side: Ordering::Equal };
                (comparison(accepts(&op.to_string())?, value, negated)?, true)
            }
            Expr::InList(list) if !list.list.is_empty() => {
                let values = list.list.iter().map(|item| value(item, of)).collect::<Option<Vec<_>>>()?;
                (ValueSet::listed(&joined(&values).ok()?, list.negated != negated).ok()?, true)
            }
            Expr::Like(it) if !it.case_insensitive && it.escape_char.is_none() => {
                let (pattern, negated) = (it.pattern.as_literal()?.try_as_str()??, it.negated != negated);
                like(of, pattern, negated)
                    .filter(|(_, exact)| *exact || !negated && !pattern.starts_with(['%', '_', '\\']))?
            }
            Expr::IsNull(_) => (ValueSet::null(of, negated), true),
            Expr::IsNotNull(_) => (ValueSet::null(of, !negated), true),
            _ => return None,
        };
        Some((Test { subject, wanted }, exact))
    }

    fn subject(&self, mut expression: &Expr) -> Option<(Subject, &DataType)> {
        let mut fields = Vec::new();
        while let Expr::ScalarFunction(call) = expression
            && call.name() == "get_field"
        {
            let (parent, names) = call.args.split_first()?;
            let names = names.iter().map(|name| name.as_literal()?.try_as_str()?).collect::<Option<Vec<_>>>()?;
            fields.splice(..0, names);
            expression = parent;
        }
        Subject::named(self.context.schema, &expression.try_as_col()?.name, &fields)
    }
}

fn value(literal: &Expr, of: &DataType) -> Option<ArrayRef> {
    ordered_values(&literal.as_literal()?.to_array().ok()?).ok().filter(|value| value.data_type() == of)
}
