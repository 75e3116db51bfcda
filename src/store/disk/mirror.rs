//! The bucket as the node writes to it: a Lance file that is put, copied or deleted there is in the disk cache too.
//!
//! Reads pass through untouched, so whatever does not ask for a copy, as `verify` does not, sees the store itself.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::{join, try_join};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, UploadPart,
};
use parking_lot::Mutex;

use super::draft::Draft;
use super::{Copies, DiskCache};

/// Manifests, log entries and deletion files are read whole and once, and blobs would displace all else.
fn is_lance_file(path: &Path) -> bool {
    matches!(path.extension(), Some("lance" | "idx"))
}

impl std::fmt::Display for Copies {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(&self.bucket, formatter)
    }
}

#[async_trait]
impl ObjectStore for Copies {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        if !is_lance_file(path) {
            return self.bucket.put_opts(path, payload, options).await;
        }
        let mut copy = Written::new(self, path).await;
        let put = join(self.bucket.put_opts(path, payload.clone(), options), copy.add(payload)).await.0?;
        copy.finish(&put).await;
        Ok(put)
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        let upload = self.bucket.put_multipart_opts(path, options).await?;
        Ok(if is_lance_file(path) { Box::new(Upload(upload, Written::new(self, path).await)) } else { upload })
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.bucket.get_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let copies = self.clone();
        let forget = move |path: Result<Path>| {
            let copies = copies.clone();
            async move {
                if let Ok(path) = &path {
                    copies.forget(&copies.name(path)).await;
                }
                path
            }
        };
        self.bucket.delete_stream(paths.then(forget).boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.bucket.list(prefix)
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.bucket.list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.bucket.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.bucket.copy_opts(from, to, options).await?;
        self.link(from, to).await;
        Ok(())
    }
}

impl Copies {
    /// Gives the copy of `from` a second name. The store's reply to a copy has neither object's ETag.
    async fn link(&self, from: &Path, to: &Path) -> Option<()> {
        let kept = self.disk.get(&self.name(from)).filter(|_| is_lance_file(to))?;
        let (source, target) = try_join(self.bucket.head(from), self.bucket.head(to)).await.ok()?;
        self.version_of(from, &source).filter(|version| *version == kept.version && source.size == target.size)?;
        let (name, version) = (self.name(to), self.version_of(to, &target)?);
        let link = move |disk: &Arc<DiskCache>| {
            let mut room = disk.no_room();
            disk.grow(&mut room, kept.bytes, kept.touch())?;
            disk.place(&name, &version, kept.bytes, room, |path| std::fs::hard_link(kept.file.path(), path));
            Some(())
        };
        self.disk.blocking(link).await
    }
}

/// The copy of a file that is on its way to the store.
#[derive(Debug)]
struct Written {
    copies: Copies,
    path: Path,
    bytes: u64,
    /// Gone once a part could not be added.
    draft: Arc<Mutex<Option<Draft>>>,
}

impl Written {
    async fn new(copies: &Copies, path: &Path) -> Self {
        let draft = copies.disk.blocking(|disk| Draft::new(disk, 0, i64::MAX)).await;
        Self { copies: copies.clone(), path: path.clone(), bytes: 0, draft: Arc::new(Mutex::new(draft)) }
    }

    fn add(&mut self, part: PutPayload) -> impl Future<Output = Option<()>> + use<> {
        let (disk, draft, position) = (self.copies.disk.clone(), self.draft.clone(), self.bytes);
        self.bytes += part.content_length() as u64;
        let add = move |_: &Arc<DiskCache>| {
            draft.lock().take_if(|draft| draft.add(position, &part).is_none());
            Some(())
        };
        async move { disk.blocking(add).await }
    }

    async fn finish(&self, put: &PutResult) -> Option<()> {
        let (draft, name, bytes) = (self.draft.clone(), self.copies.name(&self.path), self.bytes);
        let version = self.copies.version(&self.path, bytes, put.e_tag.as_deref())?;
        self.copies.disk.blocking(move |_| draft.lock().take().map(|draft| draft.finish(&name, &version, bytes))).await
    }
}

#[derive(Debug)]
struct Upload(Box<dyn MultipartUpload>, Written);

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        join(self.0.put_part(part.clone()), self.1.add(part)).map(|(sent, _)| sent).boxed()
    }

    async fn complete(&mut self) -> Result<PutResult> {
        let put = self.0.complete().await?;
        self.1.finish(&put).await;
        Ok(put)
    }

    async fn abort(&mut self) -> Result<()> {
        self.0.abort().await
    }
}
