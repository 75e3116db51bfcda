//! Work that yields the CPU to reads, unless writers wait for it.
//!
//! A thread that has lowered its priority may not raise it again, so it is the work that moves to other threads.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Debug)]
pub struct Background {
    low: Handle,
    normal: Handle,
    hurries: Arc<Hurries>,
}

/// Counts the `Hurry`s. A `watch` channel would wake the tasks in a random order, which a simulation cannot replay.
#[derive(Debug, Default)]
struct Hurries {
    count: AtomicUsize,
    changed: Notify,
}

/// While one lives, all background work runs at normal priority, since any job may hold a lock that the awaited one needs.
pub struct Hurry(Arc<Hurries>);

impl Background {
    /// The two runtimes have threads of low and of normal priority.
    pub fn new(low: Handle, normal: Handle) -> Self {
        Self { low, normal, hurries: Arc::default() }
    }

    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.low.spawn(self.clone().run(work.boxed()))
    }

    pub fn hurry(&self) -> Hurry {
        self.hurries.count.fetch_add(1, SeqCst);
        self.hurries.changed.notify_waiters();
        Hurry(self.hurries.clone())
    }

    async fn run<T: Send + 'static>(self, mut work: BoxFuture<'static, T>) -> T {
        loop {
            let rest = match until(work, self.hurries.clone(), |count| count > 0).await {
                Ok(done) => return done,
                Err(rest) => rest,
            };
            let hurried = self.normal.spawn(until(rest, self.hurries.clone(), |count| count == 0));
            work = match AbortOnDropHandle::new(hurried).await.map_err(|error| error.try_into_panic()) {
                Ok(Ok(done)) => return done,
                Ok(Err(rest)) => rest,
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                // The runtimes are shutting down, and this task is next.
                Err(Err(_)) => std::future::pending().await,
            };
        }
    }
}

/// The work's result, or what is left of it once it `must_move`.
async fn until<T>(
    mut work: BoxFuture<'static, T>,
    hurries: Arc<Hurries>,
    must_move: fn(usize) -> bool,
) -> Result<T, BoxFuture<'static, T>> {
    let time_to_move = async move {
        loop {
            let changed = hurries.changed.notified();
            if must_move(hurries.count.load(SeqCst)) {
                break;
            }
            changed.await;
        }
    };
    tokio::select! {
        biased;
        () = time_to_move => Err(work),
        done = &mut work => Ok(done),
    }
}

impl Drop for Hurry {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, SeqCst);
        self.0.changed.notify_waiters();
    }
}
