//! Checks a key, and declares it as Lance's primary key.

use lance_arrow::json::JsonEncoding;
use lance_core::datatypes::{LANCE_UNENFORCED_PRIMARY_KEY, LANCE_UNENFORCED_PRIMARY_KEY_POSITION};

use super::storable::refused;
use super::{Keys, TableSchema};
use crate::error::{Error, Result};

const MAX_KEY_COLUMNS: usize = 16;

impl TableSchema {
    /// The same table with this key, whose columns become required. If it has a key already, that is only checked.
    pub fn with_key(&self, key: &[String]) -> Result<Self> {
        if key.len() > MAX_KEY_COLUMNS {
            return Err(Error::TooLarge(format!(
                "the key has {} columns, and the limit is {MAX_KEY_COLUMNS}",
                key.len()
            )));
        }
        let mut lance = self.lance.as_ref().clone();
        for (earlier, name) in key.iter().enumerate() {
            let column = self.column(name)?;
            let field = self.field(column);
            if key[..earlier].contains(name) {
                return Err(refused(name, "it is in the key twice"));
            }
            if !Keys::supports(field.data_type()) || JsonEncoding::of_field(field).is_some() {
                let given = field.extension_type_name().map_or_else(|| field.data_type().to_string(), str::to_owned);
                let reason = format!("a key is an integer, a Boolean, a string or variable-length binary, not {given}");
                return Err(refused(name, reason));
            }
            if self.key.is_empty() {
                let (field, position) = (&mut lance.fields[self.position(column)], earlier as u32 + 1);
                (field.nullable, field.unenforced_primary_key_position) = (false, Some(position));
                field.metadata.insert(LANCE_UNENFORCED_PRIMARY_KEY.into(), "true".into());
                field.metadata.insert(LANCE_UNENFORCED_PRIMARY_KEY_POSITION.into(), position.to_string());
            }
        }
        Ok(Self::new(lance, self.indexes.clone()))
    }
}
