//! STUB. Lance files, written with a checksum and read through the store.
#![allow(unused)]
use std::{collections::HashMap, ops::Range, sync::Arc};
use arrow::{array::RecordBatch, datatypes::SchemaRef};
use bytes::Bytes;
use futures::stream::BoxStream;
use object_store::path::Path;
use crate::{error::Result, store::Store};
pub use lance_file::version::ConcreteFileVersion as FileVersion;
pub struct FileWriter;
impl FileWriter {
    /// Streams to the store in bounded memory.
    pub async fn create(store: &Store, path: &Path, schema: lance_core::datatypes::Schema, version: FileVersion) -> Result<Self> { todo!() }
    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> { todo!() }
    pub fn add_metadata(&mut self, key: &str, value: String) { todo!() }
    pub async fn add_global_buffer(&mut self, bytes: Bytes) -> Result<u32> { todo!() }
    /// The file is durable when this returns its size.
    pub async fn finish(self) -> Result<u64> { todo!() }
}
#[derive(Clone)]
pub struct FileReader;
impl FileReader {
    /// Cheap when warm: the file's metadata is kept in the cache.
    pub async fn open(store: &Store, path: &Path) -> Result<Self> { todo!() }
    pub fn path(&self) -> &Path { todo!() }
    pub fn rows(&self) -> u64 { todo!() }
    pub fn version(&self) -> FileVersion { todo!() }
    /// With field ids, and the file's metadata in `.metadata`.
    pub fn schema(&self) -> &Arc<lance_core::datatypes::Schema> { todo!() }
    pub async fn global_buffer(&self, index: u32) -> Result<Bytes> { todo!() }
    /// Top-level columns by name, uncached. The batch owns its buffers and no more.
    pub async fn read(&self, rows: Range<u64>, columns: &[&str]) -> Result<RecordBatch> { todo!() }
    pub async fn stream(&self, rows: Range<u64>, columns: &[&str], batch_rows: u32) -> Result<BoxStream<'static, Result<RecordBatch>>> { todo!() }
}
