//! Which threads do which work.
//!
//! The runtime that accepts connections also commits writes, and does little else. Reads run on
//! their own threads, so a long one holds up no acknowledgement. Linking, flushing and maintenance
//! run on threads of lower priority, so reads get the CPU first.

use std::future::Future;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use crate::error::Result;

/// A thread this nice gets about a tenth of a core that another thread wants too.
const BACKGROUND_NICENESS: i32 = 10;
/// Checking or indexing this much takes about as long as waking another thread twice.
const INLINE_BYTES: usize = 32 << 10;

/// The threads, and with them the clock, and the randomness that the engine is handed.
#[derive(Clone, Debug)]
pub struct Runtimes {
    pub query: Handle,
    pub background: Handle,
    random: Arc<Mutex<StdRng>>,
}

impl Runtimes {
    /// Starts the threads, which then run until the process ends.
    pub fn start() -> io::Result<Self> {
        let keep = |runtime: Runtime| Box::leak(Box::new(runtime)).handle().clone();
        rayon::ThreadPoolBuilder::new()
            .thread_name(|_| "parallel".into())
            .start_handler(|_| lower_priority())
            .build_global()
            .map_err(io::Error::other)?;
        let threads = |name| {
            let mut builder = Builder::new_multi_thread();
            builder.enable_all().thread_name(name);
            builder
        };
        Ok(Self {
            query: keep(threads("query").build()?),
            background: keep(threads("background").on_thread_start(lower_priority).build()?),
            ..Self::current()
        })
    }

    /// Runs everything on the caller's runtime, whose clock a test can then control.
    pub fn current() -> Self {
        Self::seeded(rand::random())
    }

    /// As `current`, with the same ids in every run.
    pub fn seeded(seed: [u8; 32]) -> Self {
        let random = Arc::new(Mutex::new(StdRng::from_seed(seed)));
        Self { query: Handle::current(), background: Handle::current(), random }
    }

    pub fn new_id(&self) -> Uuid {
        uuid::Builder::from_random_bytes(self.random.lock().random()).into_uuid()
    }

    /// Runs a read on the query threads. Dropping the future stops it at its next await.
    pub async fn read<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        AbortOnDropHandle::new(self.query.spawn(work)).await?
    }
}

/// Runs a long computation on a thread of its own, at the priority of the calling runtime.
pub async fn compute<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs work on `bytes` of data here if that is quicker than handing it to another thread.
pub async fn compute_if_large<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if bytes < INLINE_BYTES { work() } else { compute(work).await }
}

/// Only Linux keeps a niceness for each thread. Elsewhere the call would slow the whole process.
fn lower_priority() {
    if cfg!(target_os = "linux") {
        // SAFETY: `setpriority` takes no pointers. If it fails, the thread keeps its priority.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, BACKGROUND_NICENESS) };
    }
}
