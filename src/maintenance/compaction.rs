//! STUB
#![allow(unused)]
use super::{Progress, base::Base};
#[derive(Clone, Copy)]
pub(super) enum Effort {
    Due,
    Full,
}
pub(super) async fn run(base: &Base, effort: Effort, progress: &Progress) -> crate::error::Result<()> {
    Ok(())
}
