//! A value of any type, computed from a row's columns.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use super::wording::describe;
use super::{Allowance, Computed, normalized, planned};
use crate::error::{Error, Result};
use crate::query::fetch::batch_of;
use crate::query::filter::parse::Context;
use crate::query::filter::tokens::tokenize;
use crate::schema::{FieldId, TableSchema};

/// An expression in Lance's SQL dialect, under the limits of a filter's condition.
pub struct Expression {
    pub(super) computed: Computed,
    pub(super) data_type: DataType,
    pub(super) is_null: bool,
}

impl Expression {
    pub fn parse(schema: &TableSchema, sql: &str) -> Result<Self> {
        let parse = || {
            let (context, tokens) = (Context { schema, sql, parameters: None }, tokenize(sql)?);
            if tokens.is_empty() {
                return Err(Error::invalid("the expression is empty"));
            }
            planned(&context, &tokens, &mut Allowance::default(), |condition, text| condition.value(text))
        };
        parse().map_err(|error| match error {
            Error::Invalid(message) => Error::Invalid(message.replacen("bad filter", "bad expression", 1)),
            other => other,
        })
    }

    /// The columns that it reads.
    pub fn columns(&self) -> &[FieldId] {
        &self.computed.columns
    }

    pub fn data_type(&self) -> &DataType {
        &self.data_type
    }

    /// Whether it is null whatever the row holds.
    pub fn is_null(&self) -> bool {
        self.is_null
    }

    /// `columns` has an array of `rows` values for each of `Self::columns`.
    pub fn evaluate(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<ArrayRef> {
        let columns = columns.into_iter().map(normalized).collect::<Result<_>>()?;
        let values = self.computed.expression.evaluate(&batch_of(&self.computed.schema, columns, rows)?);
        let failed = |error| Error::Invalid(format!("the expression failed: {}", describe(&error)));
        values.and_then(|values| values.into_array(rows)).map_err(failed)
    }
}
