//! STUB
#![allow(unused)]
use super::{Progress, base::Base};
pub(super) async fn run(base: &Base, progress: &Progress) -> crate::error::Result<()> {
    todo!()
}
