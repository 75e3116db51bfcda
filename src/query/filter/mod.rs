//! Filters in Lance's SQL dialect.
//!
//! A filter is conditions joined by AND, OR and NOT, which `parse` takes apart. `simple` reads the
//! usual conditions, a column against values, in about a microsecond. `computed` hands any other to
//! Lance's planner, which takes fifty times longer. Both give a `Plan`, and `evaluate` runs it
//! on a segment, through its indexes where it can.

mod computed;
mod evaluate;
mod parse;
mod plan;
mod simple;
mod tokens;
mod values;

#[cfg(test)]
mod tests;

use arrow::array::RecordBatch;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

pub use self::computed::Expression;
use self::evaluate::Evaluation;
use self::plan::Plan;
use super::Trace;
use crate::error::Result;
use crate::format::ipc;
use crate::index::RowSet;
use crate::schema::TableSchema;
use crate::segment::{Masked, View};

pub struct Filter {
    plan: Plan,
    sql: String,
    parameters: Option<RecordBatch>,
}

/// A filter on its way to another node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FilterText {
    sql: String,
    parameters: Option<Vec<u8>>,
}

impl FilterText {
    pub fn parse(self, schema: &TableSchema) -> Result<Filter> {
        let parameters = self.parameters.map(|bytes| ipc::read_own(bytes.into())).transpose()?;
        Filter::parse(schema, &self.sql, parameters.as_ref())
    }
}

impl Filter {
    /// `parameters` has one row, and a column for each `$name`.
    pub fn parse(schema: &TableSchema, sql: &str, parameters: Option<&RecordBatch>) -> Result<Self> {
        Ok(Self { plan: parse::parse(schema, sql, parameters)?, sql: sql.to_owned(), parameters: parameters.cloned() })
    }

    pub fn text(&self) -> Result<FilterText> {
        let parameters = self.parameters.as_ref().map(ipc::write).transpose()?;
        Ok(FilterText { sql: self.sql.clone(), parameters: parameters.map(Vec::from) })
    }

    /// The live rows that pass, for each segment of the view.
    pub async fn matching(&self, view: &View, trace: &Trace) -> Result<Vec<RowSet>> {
        let each = view.segments.iter().map(|masked| self.matching_in(&view.schema, masked, usize::MAX, trace));
        try_join_all(Vec::from_iter(each)).await
    }

    /// The live rows of one segment that pass, or at least `enough` of them.
    pub async fn matching_in(
        &self,
        schema: &TableSchema,
        masked: &Masked,
        enough: usize,
        trace: &Trace,
    ) -> Result<RowSet> {
        Evaluation { schema, segment: &masked.segment, trace }.passing(&self.plan, masked.live.clone(), enough).await
    }
}
