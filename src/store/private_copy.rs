//! A copy of a folder's objects that nobody can remove, in one temporary file that has no name.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult,
};

use super::Store;
use crate::error::{Error, Result};
use crate::runtime::{compute, compute_if_large};

const PIECE_BYTES: u64 = 2 << 20;
const PIECES_AT_ONCE: usize = 4;
const NAME: &str = "a temporary copy";

#[derive(Debug)]
struct PrivateCopy {
    file: Arc<File>,
    /// Each with where it starts in the file.
    objects: BTreeMap<Path, (u64, ObjectMeta)>,
}

impl Store {
    /// A store that holds what is under `folder` now, at the same paths. Its disk space goes with its last handle.
    pub async fn private_copy(&self, folder: &Path) -> Result<Self> {
        let file = Arc::new(compute(|| tempfile::tempfile().map_err(unusable)).await?);
        let (mut objects, mut pieces, mut end) = (BTreeMap::new(), Vec::new(), 0);
        for object in self.list(folder).await? {
            for start in (0..object.size).step_by(PIECE_BYTES as usize) {
                let range = start..object.size.min(start + PIECE_BYTES);
                pieces.push(self.copy_piece(object.location.clone(), range, file.clone(), end + start));
            }
            end += object.size;
            objects.insert(object.location.clone(), (end - object.size, object));
        }
        let _memory = self.budget().in_transit((end as usize).min(PIECES_AT_ONCE * PIECE_BYTES as usize));
        stream::iter(pieces).buffer_unordered(PIECES_AT_ONCE).try_collect::<()>().await?;
        Ok(Self::new(Arc::new(PrivateCopy { file, objects }), self.budget().clone()))
    }

    async fn copy_piece(&self, object: Path, range: Range<u64>, file: Arc<File>, position: u64) -> Result<()> {
        let bytes = self.objects().get_range(&object, range).await?;
        compute(move || file.write_all_at(&bytes, position).map_err(unusable)).await
    }
}

fn unusable(error: std::io::Error) -> Error {
    Error::Unavailable(format!("cannot use a temporary file in {}: {error}", std::env::temp_dir().display()))
}

fn failed(error: impl std::error::Error + Send + Sync + 'static) -> object_store::Error {
    object_store::Error::Generic { store: NAME, source: Box::new(error) }
}

fn unsupported<T>(operation: &str) -> object_store::Result<T> {
    Err(object_store::Error::NotImplemented { operation: operation.into(), implementer: NAME.into() })
}

impl fmt::Display for PrivateCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAME)
    }
}

#[async_trait]
impl ObjectStore for PrivateCopy {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        let missing = || object_store::Error::NotFound { path: path.to_string(), source: NAME.into() };
        let (start, meta) = self.objects.get(path).ok_or_else(missing)?.clone();
        let range = options.range.map_or(Ok(0..meta.size), |range| range.as_range(meta.size)).map_err(failed)?;
        let (file, position, len) = (self.file.clone(), start + range.start, (range.end - range.start) as usize);
        let read = compute_if_large(len, move || {
            let mut bytes = vec![0; len];
            file.read_exact_at(&mut bytes, position).map_err(unusable)?;
            Ok(Bytes::from(bytes))
        });
        let payload = GetResultPayload::Stream(stream::once(read).map_err(failed).boxed());
        Ok(GetResult { payload, meta, range, attributes: Default::default(), extensions: Default::default() })
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        let under = self.objects.iter().filter(|(path, _)| prefix.is_none_or(|prefix| path.prefix_matches(prefix)));
        stream::iter(Vec::from_iter(under.map(|(_, (_, meta))| Ok(meta.clone())))).boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> object_store::Result<ListResult> {
        unsupported("listing folders")
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> object_store::Result<PutResult> {
        unsupported("put")
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        unsupported("put")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> object_store::Result<()> {
        unsupported("copy")
    }

    fn delete_stream(
        &self,
        _: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        stream::iter([unsupported("delete")]).boxed()
    }
}
