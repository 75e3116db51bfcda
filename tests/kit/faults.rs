//! One node's connection to a store, which fails, lies and stalls on request.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;
use pennon::store::Folders;
use tokio_util::sync::CancellationToken;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Op {
    /// A put, the start of a multipart upload, or a copy, by its target.
    Put,
    /// A get, or a copy, by its source.
    Get,
    List,
    Delete,
    /// A sync of a folder, other than that which ends a put.
    Sync,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// An error, with nothing done.
    Fail,
    /// The request is carried out, and the caller gets an error.
    LoseReply,
    /// "Already exists", with nothing stored.
    Conflict,
    /// The request waits until the rule is lifted.
    Stall,
    /// The request is carried out, and its reply waits until the rule is lifted.
    StallReply,
    /// The task that asks panics.
    Panic,
}

#[derive(Debug)]
struct Pattern {
    /// Any, if none.
    op: Option<Op>,
    part: String,
    fault: Fault,
    /// How many requests to let pass first.
    skipped: usize,
    left: usize,
    rule: Rule,
}

#[derive(Debug, Clone, Default)]
pub struct Rule {
    met: CancellationToken,
    lifted: CancellationToken,
    refused: CancellationToken,
    thread: Arc<OnceLock<ThreadId>>,
}

impl Rule {
    /// Waits until a request has met this rule.
    pub async fn met(&self) {
        self.met.cancelled().await;
    }

    /// The thread that made the first request to meet it.
    pub fn thread(&self) -> Option<ThreadId> {
        self.thread.get().copied()
    }

    pub fn is_in_force(&self) -> bool {
        self.met.is_cancelled() && !self.lifted.is_cancelled()
    }

    pub fn lift(&self) {
        self.lifted.cancel();
    }

    /// A stalled request fails when the rule is lifted.
    pub fn refuse(&self) {
        self.refused.cancel();
    }
}

#[derive(Debug, Clone)]
pub struct Faults {
    store: Arc<dyn ObjectStore>,
    patterns: Arc<Mutex<Vec<Pattern>>>,
    /// Each request holds this for reading, so that a crash can wait out those under way.
    alive: Arc<tokio::sync::RwLock<bool>>,
}

impl Faults {
    pub fn new(store: Arc<dyn ObjectStore>) -> Self {
        Self { store, patterns: Arc::default(), alive: Arc::new(true.into()) }
    }

    /// Applies to every request whose path contains `part`, until the rule is lifted.
    pub fn always(&self, op: Op, part: &str, fault: Fault) -> Rule {
        self.add(0..usize::MAX, Some(op), part, fault)
    }

    pub fn once(&self, op: Op, part: &str, fault: Fault) -> Rule {
        self.add(0..1, Some(op), part, fault)
    }

    /// Stalls the one request, of any kind, that follows so many others.
    pub fn stall_after(&self, requests: usize) -> Rule {
        self.add(requests..requests + 1, None, "", Fault::Stall)
    }

    fn add(&self, requests: Range<usize>, op: Option<Op>, part: &str, fault: Fault) -> Rule {
        let (rule, skipped, left) = (Rule::default(), requests.start, requests.len());
        self.patterns.lock().push(Pattern { op, part: part.into(), fault, skipped, left, rule: rule.clone() });
        rule
    }

    /// No request reaches the store after this.
    pub async fn cut_off(&self) {
        *self.alive.write().await = false;
    }

    async fn request<T>(&self, op: Op, path: &Path, request: impl Future<Output = Result<T>>) -> Result<T> {
        let applies = |pattern: &&mut Pattern| {
            pattern.op.is_none_or(|only| only == op)
                && pattern.left > 0
                && !pattern.rule.lifted.is_cancelled()
                && path.as_ref().contains(&pattern.part)
        };
        let found = self.patterns.lock().iter_mut().find(applies).and_then(|pattern| {
            if let Some(skipped) = pattern.skipped.checked_sub(1) {
                pattern.skipped = skipped;
                return None;
            }
            pattern.left -= 1;
            Some((pattern.fault, pattern.rule.clone()))
        });
        let Some((fault, rule)) = found else { return self.carry_out(request).await };
        rule.thread.get_or_init(|| thread::current().id());
        let failure = || Error::Generic { store: "faults", source: format!("{fault:?} of {op:?} {path}").into() };
        if matches!(fault, Fault::LoseReply | Fault::StallReply) {
            let reply = self.carry_out(request).await;
            rule.met.cancel();
            if fault == Fault::LoseReply {
                return Err(failure());
            }
            rule.lifted.cancelled().await;
            return reply;
        }
        rule.met.cancel();
        match fault {
            Fault::Conflict => Err(Error::AlreadyExists { path: path.to_string(), source: failure().into() }),
            Fault::Stall => {
                rule.lifted.cancelled().await;
                if rule.refused.is_cancelled() { Err(failure()) } else { self.carry_out(request).await }
            }
            Fault::Panic => panic!("{}", failure()),
            _ => Err(failure()),
        }
    }

    async fn carry_out<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let alive = self.alive.read().await;
        if *alive { request.await } else { Err(Error::Generic { store: "faults", source: "crashed".into() }) }
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Faults({})", self.store)
    }
}

#[async_trait]
impl Folders for Faults {
    async fn sync(&self, folder: &Path) -> pennon::error::Result<()> {
        Ok(self.request(Op::Sync, folder, async { Ok(()) }).await?)
    }
}

#[async_trait]
impl ObjectStore for Faults {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.request(Op::Put, path, self.store.put_opts(path, payload, options)).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.request(Op::Put, path, self.store.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.request(Op::Get, path, self.store.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let faults = self.clone();
        let delete = move |path: Path| {
            let faults = faults.clone();
            async move { faults.request(Op::Delete, &path, faults.store.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (faults, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let listed = async move {
            let objects: Vec<_> =
                faults.request(Op::List, &prefix, faults.store.list(Some(&prefix)).try_collect()).await?;
            Ok::<_, Error>(stream::iter(objects).map(Ok))
        };
        stream::once(listed).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.request(Op::List, &prefix.cloned().unwrap_or_default(), self.store.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.request(Op::Get, from, async { Ok(()) }).await?;
        self.request(Op::Put, to, self.store.copy_opts(from, to, options)).await
    }
}
