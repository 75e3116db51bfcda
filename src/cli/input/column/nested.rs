//! Builds the columns whose values hold other values.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::{ArrayRef, ListArray, NullBufferBuilder, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{Field, Fields};

use super::{Column, batch};
use crate::cli::input::literal::Literal;
use crate::cli::input::{Spelling, find_field};

pub struct List {
    items: Box<Column>,
    lengths: Vec<usize>,
    nulls: NullBufferBuilder,
}

pub struct Struct {
    fields: Fields,
    columns: Vec<Column>,
    nulls: NullBufferBuilder,
    given: Vec<bool>,
}

impl List {
    pub fn new(item: &Field) -> Self {
        Self { items: Box::new(Column::new(item)), lengths: Vec::new(), nulls: NullBufferBuilder::new(0) }
    }

    pub fn push_null(&mut self) {
        self.lengths.push(0);
        self.nulls.append_null();
    }

    pub fn push(&mut self, list: &mut Literal, spelling: Spelling) -> Result<()> {
        let length = if let Column::Float(values, nulls) = self.items.as_mut()
            && let Some(length) = list.floats(values)
        {
            nulls.append_n_non_nulls(length);
            length
        } else {
            list.list(|item| self.items.push_literal(item, spelling))?
        };
        self.lengths.push(length);
        self.nulls.append_non_null();
        Ok(())
    }

    /// A map that is written as an object.
    pub fn push_pairs(&mut self, object: &mut Literal, spelling: Spelling) -> Result<()> {
        let Column::Struct(pairs) = self.items.as_mut() else { unreachable!("a map's entries are structs") };
        let before = pairs.nulls.len();
        object.object(|key, value| {
            pairs.nulls.append_non_null();
            pairs.columns[0].push_text(key, spelling)?;
            pairs.columns[1].push_literal(value, spelling)
        })?;
        self.lengths.push(pairs.nulls.len() - before);
        self.nulls.append_non_null();
        Ok(())
    }

    pub fn finish(mut self) -> Result<ArrayRef> {
        let (items, offsets) = (self.items.finish()?, OffsetBuffer::from_lengths(self.lengths));
        let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
        Ok(Arc::new(ListArray::try_new(item, offsets, items, self.nulls.finish())?))
    }
}

impl Struct {
    pub fn new(fields: &Fields) -> Self {
        let columns = fields.iter().map(|field| Column::new(field)).collect();
        Self { fields: fields.clone(), columns, nulls: NullBufferBuilder::new(0), given: Vec::new() }
    }

    pub fn push_null(&mut self) {
        self.columns.iter_mut().for_each(Column::push_null);
        self.nulls.append_null();
    }

    /// Which fields the last object gave.
    pub fn given(&self) -> &[bool] {
        &self.given
    }

    pub fn push(&mut self, object: &mut Literal, spelling: Spelling) -> Result<()> {
        self.given.clear();
        self.given.resize(self.fields.len(), false);
        let mut next = 0;
        object.object(|name, value| {
            // Members mostly come in the table's order.
            let position = match self.fields.get(next) {
                Some(field) if field.name() == name => next,
                _ => match self.fields.find(name) {
                    Some((position, _)) => position,
                    None => find_field(&self.fields, name)?,
                },
            };
            next = position + 1;
            ensure!(!std::mem::replace(&mut self.given[position], true), "column '{name}' is given twice");
            self.columns[position].push_literal(value, spelling).with_context(|| format!("column '{name}'"))
        })?;
        self.columns
            .iter_mut()
            .zip(&self.given)
            .filter(|(_, given)| !**given)
            .for_each(|(column, _)| column.push_null());
        self.nulls.append_non_null();
        Ok(())
    }

    pub fn finish(mut self) -> Result<ArrayRef> {
        let names = self.fields.iter().map(|field| field.name());
        let (schema, columns, _) = batch(names.zip(self.columns))?.into_parts();
        Ok(Arc::new(StructArray::try_new(schema.fields().clone(), columns, self.nulls.finish())?))
    }
}
