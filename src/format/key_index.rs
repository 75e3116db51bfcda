//! STUB. Where each key of one fragment lies: a generation's `_pk_index/`, in Lance's BTree format.
//! A base fragment has one of the same format in a folder of Pennon's own. It maps keys to offsets, so it can be copied as it is.
#![allow(unused)]
use arrow::array::ArrayRef;
use futures::stream::BoxStream;
use object_store::path::Path;
use crate::{error::Result, schema::Keys, store::Store};
/// The key columns of some rows of one fragment, and their offsets.
pub struct KeyChunk { pub columns: Vec<ArrayRef>, pub offsets: Vec<u32> }
/// Sorts the chunks in bounded memory and writes the index. Returns the bytes written. A key may repeat.
pub async fn write(store: &Store, folder: &Path, key_types: &[arrow::datatypes::DataType], chunks: BoxStream<'_, Result<KeyChunk>>) -> Result<u64> { todo!() }
/// Calls `found(position in keys, offset)` for every entry of every given key, through the cache.
pub async fn find(store: &Store, folder: &Path, keys: &Keys, found: &mut (dyn FnMut(usize, u32) + Send)) -> Result<()> { todo!() }
