//! How tables come and go: created, declared or registered, and dropped, purged or deregistered.
//!
//! A name's entry is written before its dataset and removed after it. So a crash leaves at worst a
//! table that is only declared, which can be created or dropped again.

mod begin;
mod end;

/// What to do if the name is taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Create,
    ExistOk,
    Overwrite,
}

/// What becomes of the files when a name goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Files {
    /// They stay if the table is external: adopted, registered, or created at a location.
    KeepIfExternal,
    Keep,
    Purge,
}
