//! The changes that a user can ask of a table's columns and indexes, and the schema that results.

use arrow::datatypes::Field;
use lance_core::datatypes::Field as LanceField;

use super::storable::{defined_columns, refused};
use super::{FieldId, IndexKind, IndexSpec, TableSchema};
use crate::error::{Error, Result};

const MAX_INDEX_NAME_BYTES: usize = 300;

#[derive(Debug, Clone)]
pub enum Alteration {
    /// A column that is null in every row.
    Add(Field),
    /// A column that holds the value of a SQL expression in the rows that exist, and in later ones what they bring.
    Compute {
        name: String,
        sql: String,
    },
    Rename {
        from: String,
        to: String,
    },
    /// Its indexes go with it.
    Drop(String),
    AllowNulls(String),
    /// With `replace`, it takes the place of an index of the same name, or of the same kind on the same column.
    CreateIndex {
        column: String,
        kind: IndexKind,
        name: Option<String>,
        replace: bool,
    },
    DropIndex(String),
}

/// A schema on its way through some alterations.
pub struct Draft {
    pub schema: TableSchema,
    /// The name and fields of each stored index that stays. Some are of kinds that `schema` does not list.
    pub stored_indexes: Vec<(String, Vec<FieldId>)>,
    /// The highest id that any column has had.
    pub last_id: FieldId,
}

impl Draft {
    pub fn add(&mut self, field: Field) -> Result<FieldId> {
        if !field.is_nullable() {
            return Err(refused(field.name(), "a new column must allow nulls, which the rows that exist have in it"));
        }
        let mut lance = self.schema.lance().as_ref().clone();
        lance.fields.push(LanceField::try_from(&self.checked(field, None)?).map_err(Error::invalid)?);
        lance.try_set_field_id(Some(self.last_id))?;
        self.last_id = lance.max_field_id().unwrap_or(self.last_id);
        self.schema = TableSchema::new(lance, self.schema.indexes.clone());
        Ok(self.schema.ids[self.schema.ids.len() - 1])
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<()> {
        let column = self.schema.column(from)?;
        self.checked(Field::new(to, arrow::datatypes::DataType::Null, true), Some(column))?;
        self.change(column, |fields, at| fields[at].name = to.into());
        Ok(())
    }

    pub fn drop(&mut self, name: &str) -> Result<()> {
        let column = self.outside_key(name, "dropped")?;
        if self.schema.ids.len() == 1 {
            return Err(refused(name, "it is the table's only column, so it cannot be dropped"));
        }
        let gone = self.schema.only(&[column]).lance.field_ids();
        self.stored_indexes.retain(|(_, fields)| !fields.iter().any(|id| gone.contains(id)));
        self.schema.indexes.retain(|spec| spec.column != column);
        self.change(column, |fields, at| drop(fields.remove(at)));
        Ok(())
    }

    pub fn allow_nulls(&mut self, name: &str) -> Result<()> {
        let column = self.outside_key(name, "null")?;
        self.change(column, |fields, at| fields[at].nullable = true);
        Ok(())
    }

    pub fn create_index(&mut self, column: &str, kind: IndexKind, name: Option<String>, replace: bool) -> Result<()> {
        let id = self.schema.column(column)?;
        let rival = self.schema.indexes.iter().find(|old| old.rules_out(id, &kind)).cloned();
        let name = name.or(rival.as_ref().map(|rival| rival.name.clone()));
        let name = name.unwrap_or_else(|| IndexSpec::free_name(column, |name| self.has_index(name)));
        // Lance keeps the names that start so for its own bookkeeping.
        if name.is_empty() || name.len() > MAX_INDEX_NAME_BYTES || name.starts_with("__lance") {
            let rule = format!("has 1 to {MAX_INDEX_NAME_BYTES} bytes, and does not start with '__lance'");
            return Err(Error::Invalid(format!("the name of an index {rule}")));
        }
        let spec = IndexSpec { name, column: id, kind };
        if replace && rival.as_ref() == Some(&spec) {
            return Ok(());
        }
        for old in rival.iter().chain([&spec]).map(|index| &index.name) {
            if self.has_index(old) && !replace {
                let hint = "drop it first, or ask to replace it";
                return Err(Error::AlreadyExists(format!("the index '{old}' exists already; {hint}")));
            }
            self.remove_index(old);
        }
        self.schema.indexes.push(spec);
        Ok(())
    }

    pub fn drop_index(&mut self, name: &str) -> Result<()> {
        if !self.has_index(name) {
            let names = Vec::from_iter(std::collections::BTreeSet::from_iter(self.index_names()));
            return Err(Error::NotFound(format!("there is no index '{name}'; the table has {names:?}")));
        }
        self.remove_index(name);
        Ok(())
    }

    fn index_names(&self) -> impl Iterator<Item = &String> {
        self.schema.indexes.iter().map(|spec| &spec.name).chain(self.stored_indexes.iter().map(|(name, _)| name))
    }

    fn has_index(&self, name: &str) -> bool {
        self.index_names().any(|known| known == name)
    }

    fn remove_index(&mut self, name: &str) {
        self.schema.indexes.retain(|spec| spec.name != name);
        self.stored_indexes.retain(|(stored, _)| stored != name);
    }

    /// The field as a new table would have it, if it may join the columns, or take the place of `replaced`.
    fn checked(&self, field: Field, replaced: Option<FieldId>) -> Result<Field> {
        if self.schema.column(field.name()).is_ok_and(|column| Some(column) != replaced) {
            return Err(Error::AlreadyExists(format!("there is a column '{}' already", field.name())));
        }
        let others = if replaced.is_some() { 0 } else { self.schema.lance.fields_pre_order().count() };
        Ok(defined_columns(&vec![field].into(), others)?.remove(0))
    }

    fn outside_key(&self, name: &str, refusal: &str) -> Result<FieldId> {
        let column = self.schema.column(name)?;
        if self.schema.key.contains(&column) {
            return Err(refused(name, format!("it is part of the key, so it cannot be {refusal}")));
        }
        Ok(column)
    }

    fn change(&mut self, column: FieldId, change: impl FnOnce(&mut Vec<LanceField>, usize)) {
        let mut lance = self.schema.lance().as_ref().clone();
        change(&mut lance.fields, self.schema.position(column));
        self.schema = TableSchema::new(lance, self.schema.indexes.clone());
    }
}
