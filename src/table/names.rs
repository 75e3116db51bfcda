//! The names of tables and namespaces. `team/docs` is the table `docs` in the namespace `team`.

use object_store::path::Path;

use crate::error::{Error, Result};

pub const SEPARATOR: &str = "/";
const EXTENSION: &str = ".lance";
const MAX_NAME_BYTES: usize = 200;

pub(super) fn check_table(name: &str) -> Result<()> {
    check(name, "table")?;
    check_namespace(namespace_of(name))
}

/// The root namespace has the empty name.
pub fn check_namespace(name: &str) -> Result<()> {
    if name.split(SEPARATOR).any(|level| level.ends_with(EXTENSION)) {
        return Err(Error::Invalid(format!(
            "a namespace's name cannot end in '{EXTENSION}', as a table's folder does"
        )));
    }
    if name.is_empty() { Ok(()) } else { check(name, "namespace") }
}

/// No name leads out of the store, or into a hidden folder.
fn check(name: &str, kind: &str) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::Invalid(format!("a {kind} name is limited to {MAX_NAME_BYTES} characters")));
    }
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    let is_level = |level: &str| !level.is_empty() && !level.starts_with(['.', '-']) && level.bytes().all(is_plain);
    if !name.split(SEPARATOR).all(is_level) {
        return Err(Error::Invalid(format!(
            "{name:?} is not a {kind} name: use ASCII letters, digits and '_', and after the first also '-' and '.'"
        )));
    }
    Ok(())
}

/// The namespace that holds a table or another namespace.
pub(super) fn namespace_of(name: &str) -> &str {
    name.rsplit_once(SEPARATOR).map_or("", |(namespace, _)| namespace)
}

pub(super) fn join(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.to_owned() } else { format!("{namespace}{SEPARATOR}{name}") }
}

/// Where a table lies in the node's store, unless it was given a location.
pub(super) fn home_of(name: &str) -> Path {
    Path::from(format!("{name}{EXTENSION}"))
}

/// The table that would be at home at this path.
pub(super) fn at_home(path: &str) -> Option<&str> {
    path.strip_suffix(EXTENSION).filter(|name| check_table(name).is_ok())
}

pub(super) fn is_table_folder(path: &str) -> bool {
    path.ends_with(EXTENSION)
}
