//! STUB. A generation or a version of the base table.
#![allow(unused)]
use super::*;
use crate::format::dataset::Dataset;
pub struct StoredSegment;
impl StoredSegment {
    /// Reads deletion files, and a generation's `_tombstone` column. Reuses what the cache holds of earlier versions.
    pub async fn open(name: String, dataset: Arc<Dataset>, schema: Arc<TableSchema>) -> Result<Self> { todo!() }
    pub fn dataset(&self) -> &Arc<Dataset> { todo!() }
}
#[async_trait]
impl Segment for StoredSegment {
    fn name(&self) -> &str { todo!() }
    fn rows(&self) -> &RowSet { todo!() }
    fn indexes(&self, column: FieldId) -> Vec<IndexPart> { todo!() }
    async fn find(&self, keys: &Keys) -> Result<Vec<Found>> { todo!() }
    async fn take(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>> { todo!() }
    fn scan(self: Arc<Self>, rows: RowSet, columns: Vec<FieldId>) -> BoxStream<'static, Result<RowChunk>> { todo!() }
}
