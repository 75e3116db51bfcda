//! Which threads do which work, and where ids and the time of day come from.
//!
//! The runtime that accepts connections also commits writes, and does little else. Long reads run on
//! their own threads, so they hold up no acknowledgement. Linking, flushing and maintenance
//! run on threads of lower priority, so reads get the CPU first.
//!
//! The engine takes its ids from `new_id`, the time of day from `now`, and intervals from
//! `tokio::time`, so that `simulate` can replay a run from a seed.

mod background;
mod shortcut;

use std::cell::RefCell;
use std::future::Future;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use chrono::{DateTime, Utc};
use futures::FutureExt;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

pub use self::background::{Background, Hurry};
use self::shortcut::Shortcut;
use crate::error::Result;

/// Checking or indexing this much takes about as long as waking another thread twice.
const INLINE_BYTES: usize = 32 << 10;
/// Each thread costs some megabytes of the allocator's pages, which no budget counts, and many shards
/// would otherwise start hundreds at once. Several to a core still keep a disk busy.
const BLOCKING_THREADS_PER_CORE: usize = 8;

thread_local! {
    /// What stands in for chance and the time of day within `simulate`.
    static SIMULATED: RefCell<Option<(SmallRng, DateTime<Utc>)>> = const { RefCell::new(None) };
}

/// The threads that the engine is handed.
#[derive(Clone, Debug)]
pub struct Runtimes {
    pub query: Handle,
    pub background: Background,
    /// Held by the read that runs on its caller's thread.
    shortcut: Arc<Mutex<Shortcut>>,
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
        let low = keep(threads("background").on_thread_start(lower_priority).build()?);
        Ok(Self {
            query: keep(threads("query").build()?),
            background: Background::new(low, keep(threads("hurried").build()?)),
            ..Self::current()
        })
    }

    /// Runs everything on the caller's runtime, whose clock a test can then control.
    pub fn current() -> Self {
        let background = Background::new(Handle::current(), Handle::current());
        Self { query: Handle::current(), background, shortcut: Arc::new(Shortcut::new().into()) }
    }

    /// Runs a read. Dropping the future stops it at its next await.
    ///
    /// Waking a query thread, and this one again, takes longer than most reads do. So one read at a
    /// time starts here, and moves to the query threads only if it has to wait or yields.
    pub async fn read<T: Send + 'static>(&self, work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
        let mut work = work.boxed();
        if let Some(mut shortcut) = self.shortcut.try_lock()
            && let start = Instant::now()
            && shortcut.is_open(start)
        {
            let polled = work.poll_unpin(&mut Context::from_waker(Waker::noop()));
            shortcut.charge(start, start.elapsed());
            if let Poll::Ready(result) = polled {
                return result;
            }
        }
        AbortOnDropHandle::new(self.query.spawn(work)).await?
    }
}

/// A runtime's threads. Work on files and long computations queue for a bounded number of further ones.
pub fn threads(name: &str) -> Builder {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = Builder::new_multi_thread();
    builder.enable_all().thread_name(name).max_blocking_threads(BLOCKING_THREADS_PER_CORE * cores.max(2));
    builder
}

/// A random id.
pub fn new_id() -> Uuid {
    let seeded = SIMULATED.with_borrow_mut(|simulated| simulated.as_mut().map(|(random, _)| random.random()));
    seeded.map_or_else(Uuid::new_v4, |bytes| uuid::Builder::from_random_bytes(bytes).into_uuid())
}

/// The time of day, for what is stored or is compared with the store's times. It may jump.
pub fn now() -> DateTime<Utc> {
    SIMULATED.with_borrow(|simulated| simulated.as_ref().map_or_else(Utc::now, |(_, now)| *now))
}

/// `now`, in whole seconds since 1970.
pub fn unix_seconds() -> u64 {
    now().timestamp().max(0) as u64
}

/// Runs one step of a simulation on this thread. Ids follow from `seed`, the time of day is `now`,
/// and `compute` uses no other thread.
pub fn simulate(seed: u64, now: DateTime<Utc>, step: impl FnOnce()) {
    SIMULATED.set(Some((SmallRng::seed_from_u64(seed), now)));
    step();
    SIMULATED.set(None);
}

/// Runs a long computation on a thread of its own, at the priority of the calling runtime.
/// Such threads are few, so it must not wait for work that has yet to get one.
pub async fn compute<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let work: Box<dyn FnOnce() -> Result<T> + Send> = Box::new(work);
    let is_simulated = SIMULATED.with_borrow(Option::is_some);
    if is_simulated { tokio::spawn(async { work() }) } else { tokio::task::spawn_blocking(work) }.await?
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
    #[cfg(target_os = "linux")]
    {
        // SAFETY: the struct holds only integers, for which zero is valid. It means the default policy.
        let unset: libc::sched_attr = unsafe { std::mem::zeroed() };
        let attributes = libc::sched_attr {
            size: size_of_val(&unset) as u32,
            // About a tenth of a core that another thread wants too.
            sched_nice: 10,
            // Since Linux 6.12, a thread that wakes interrupts one with a longer time slice at once.
            // The default slice is at most 3 ms.
            sched_runtime: 3_100_000,
            ..unset
        };
        // SAFETY: the pointer is to a live struct of the size that it states. If the call fails, nothing changes.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
}
