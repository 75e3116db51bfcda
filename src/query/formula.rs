//! An SQL expression that finds its columns by name, in whatever batch it is given.

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{DataType, Schema};

use super::filter::Expression;
use crate::error::{Error, Result};
use crate::schema::TableSchema;

pub struct Formula {
    expression: Expression,
    columns: Vec<String>,
}

impl Formula {
    pub fn parse(columns: &Schema, sql: &str) -> Result<Self> {
        let schema = TableSchema::described(columns, &[])?;
        let expression = Expression::parse(&schema, sql)?;
        let columns = expression.columns().iter().map(|&column| schema.field(column).name().clone()).collect();
        Ok(Self { expression, columns })
    }

    /// One for `test`.
    pub fn condition(columns: &Schema, sql: &str) -> Result<Self> {
        let formula = Self::parse(columns, sql)?;
        match formula.data_type() {
            DataType::Boolean => Ok(formula),
            other => Err(Error::Invalid(format!("a condition must be true or false, and this is of type {other}"))),
        }
    }

    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    pub fn data_type(&self) -> &DataType {
        self.expression.data_type()
    }

    pub fn evaluate(&self, rows: &RecordBatch) -> Result<ArrayRef> {
        let column = |name: &String| Ok(rows.column(rows.schema_ref().index_of(name)?).clone());
        self.expression.evaluate(self.columns.iter().map(column).collect::<Result<_>>()?, rows.num_rows())
    }

    /// False where the condition is null.
    pub fn test(&self, rows: &RecordBatch) -> Result<BooleanArray> {
        let (truth, valid) = self.evaluate(rows)?.as_boolean().clone().into_parts();
        Ok(valid.map_or_else(|| truth.clone(), |valid| &truth & valid.inner()).into())
    }
}
