//! A node's way to the store. It only posts requests, and the world answers them.

use std::sync::mpsc::Sender;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyMode, CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use pennon::store::Folders;
use tokio::sync::oneshot;

use super::disk::{Call, Object, Reply, Source};

pub type ReplyTo = oneshot::Sender<Result<Reply>>;

#[derive(Debug, Clone)]
pub struct Connection(pub Sender<(Call, ReplyTo)>);

pub fn failure(reason: impl ToString) -> Error {
    Error::Generic { store: "simulated", source: reason.to_string().into() }
}

impl Connection {
    async fn call(&self, call: Call) -> Result<Reply> {
        let (reply_to, reply) = oneshot::channel();
        self.0.send((call, reply_to)).unwrap();
        let reply = reply.await.expect("the world answers every living node")?;
        if reply.is_fatal {
            // Unlike `panic!`, this passes the hook that fails the run.
            std::panic::resume_unwind(Box::new("a planned panic"));
        }
        Ok(reply)
    }
}

impl std::fmt::Display for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the simulated store")
    }
}

#[async_trait]
impl Folders for Connection {
    async fn sync(&self, folder: &Path) -> pennon::error::Result<()> {
        self.call(Call::Sync(folder.clone())).await?;
        Ok(())
    }
}

#[async_trait]
impl ObjectStore for Connection {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (source, only_new) = (Source::Bytes(payload.into()), options.mode == PutMode::Create);
        self.call(Call::Put { path: path.clone(), source, only_new }).await?;
        Ok(PutResult { e_tag: None, version: None, extensions: Default::default() })
    }

    async fn put_multipart_opts(&self, path: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        panic!("{path} is too large for a simulation")
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let Object { meta, bytes } = self.call(Call::Get(path.clone())).await?.objects.remove(0);
        let range = options.range.map_or(Ok(0..meta.size), |range| range.as_range(meta.size)).map_err(failure)?;
        let part = bytes.slice(range.start as usize..range.end as usize);
        let payload = GetResultPayload::Stream(stream::iter([Ok(part)]).boxed());
        Ok(GetResult { payload, meta, range, attributes: Default::default(), extensions: Default::default() })
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let connection = self.clone();
        let delete = move |path: Path| {
            let connection = connection.clone();
            async move { connection.call(Call::Delete(path.clone())).await.map(|_| path) }
        };
        paths.map_ok(delete).try_buffered(10).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let first = (self.clone(), prefix.cloned().unwrap_or_default(), None);
        let pages = stream::try_unfold(Some(first), |next| async move {
            let Some((connection, prefix, after)) = next else { return Ok::<_, Error>(None) };
            let page = connection.call(Call::List { prefix: prefix.clone(), after }).await?;
            let last = page.objects.last().map(|object| object.meta.location.clone());
            let listed = stream::iter(page.objects).map(|object| Ok(object.meta));
            Ok(Some((listed, page.has_more.then_some((connection, prefix, last)))))
        });
        pages.try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let Reply { objects, folders, .. } = self.call(Call::Folders(prefix.cloned().unwrap_or_default())).await?;
        let objects = objects.into_iter().map(|object| object.meta).collect();
        Ok(ListResult { common_prefixes: folders, objects, extensions: Default::default() })
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let (source, only_new) = (Source::Copy(from.clone()), options.mode == CopyMode::Create);
        self.call(Call::Put { path: to.clone(), source, only_new }).await.map(drop)
    }
}
