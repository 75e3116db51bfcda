//! Matches the names in a file with those of a table's columns.

use anyhow::{Result, anyhow};
use arrow::datatypes::{Fields, Schema};

use crate::schema::unknown_column;

/// A name without what people vary: case, spaces and punctuation.
fn loosely(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Lance reads points and backticks as part of a path, so a column's name has neither.
pub fn storable(name: &str) -> String {
    name.replace(['.', '`'], "_")
}

/// The one of `names` that `given` means, if it means only one.
pub fn find_name(names: &[impl AsRef<str>], given: &str) -> Option<usize> {
    let exactly = |given: &str| names.iter().position(|name| name.as_ref() == given);
    exactly(given).or_else(|| exactly(&storable(given))).or_else(|| {
        let given = Some(loosely(given)).filter(|given| !given.is_empty())?;
        let mut alike = (0..names.len()).filter(|&position| loosely(names[position].as_ref()) == given);
        alike.next().filter(|_| alike.next().is_none())
    })
}

pub fn find_field(fields: &Fields, name: &str) -> Result<usize> {
    let names: Vec<_> = fields.iter().map(|field| field.name()).collect();
    find_name(&names, name).ok_or_else(|| anyhow!("{}", unknown_column(name, &Schema::new(fields.clone()))))
}
