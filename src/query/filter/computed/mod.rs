//! Conditions that Lance's planner reads, and DataFusion evaluates.

mod condition;
mod expression;
mod limits;
mod lower;
mod wording;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, BooleanBufferBuilder, StructArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use datafusion::physical_plan::PhysicalExpr;

pub use expression::Expression;
pub use limits::Allowance;

use self::condition::Condition;
use self::wording::{describe, explain, render};
use super::parse::Context;
use super::plan::Plan;
use super::tokens::Token;
use crate::error::{Error, Result};
use crate::index::scalar::with_one_nan;
use crate::query::fetch::batch_of;
use crate::schema::FieldId;

pub struct Computed {
    pub columns: Vec<FieldId>,
    schema: SchemaRef,
    expression: Arc<dyn PhysicalExpr>,
    negated: bool,
    /// Where the condition stands in its filter.
    place: Arc<str>,
}

impl Computed {
    /// Which of the rows `within` pass. The others are never looked at, so they cause no error.
    pub fn passes(&self, columns: impl Iterator<Item = ArrayRef>, within: BooleanBuffer) -> Result<BooleanBuffer> {
        let batch = batch_of(&self.schema, columns.map(normalized).collect::<Result<_>>()?, within.len())?;
        let batch = filter_record_batch(&batch, &BooleanArray::from(within.clone()))?;
        let values = self.expression.evaluate(&batch).and_then(|values| values.into_array(batch.num_rows()));
        let failed = |error| Error::Invalid(format!("the filter failed at {}: {}", self.place, describe(&error)));
        let (truth, valid) = values.map_err(failed)?.as_boolean().clone().into_parts();
        let truth = if self.negated { !&truth } else { truth };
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

/// DataFusion orders a NaN by its sign. It also reads the fields of a null struct, which hold
/// anything in a memtable and nulls in a file.
fn normalized(column: ArrayRef) -> Result<ArrayRef> {
    if column.data_type().is_floating() {
        return with_one_nan(&column);
    }
    let Some(parent) = column.as_struct_opt() else { return Ok(column) };
    let children = parent.flatten().1.into_iter().map(normalized).collect::<Result<_>>()?;
    let (fields, nulls) = (parent.fields().clone(), parent.nulls().cloned());
    Ok(Arc::new(StructArray::try_new_with_length(fields, children, nulls, parent.len())?))
}

pub fn plan(context: &Context, tokens: &[Token], negated: bool, allowance: &mut Allowance) -> Result<Plan> {
    planned(context, tokens, allowance, |condition, text| condition.plan(text, negated))
}

fn planned<T: Send>(
    context: &Context,
    tokens: &[Token],
    allowance: &mut Allowance,
    plan: impl Fn(&Condition, &str) -> Result<T, String> + Sync,
) -> Result<T> {
    allowance.spend(context, tokens)?;
    let condition = Condition::new(context, tokens)?;
    // Lance panics on some of the syntax that it lacks.
    let unsupported = |_| Err("Lance's dialect has no such expression".to_owned());
    let plan = || catch_unwind(AssertUnwindSafe(|| plan(&condition, &render(tokens)))).unwrap_or_else(unsupported);
    limits::with_stack_for(tokens, || plan().map_err(|cause| explain(context, tokens, cause)))
}
