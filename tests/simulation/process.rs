//! One node, which runs only when it is told to. Dropping it is a crash: each task ends at whichever await it is at.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use pennon::budget::Budget;
use pennon::runtime::Runtimes;
use pennon::store::Store;
use pennon::table::Catalog;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::connection::Connection;
use super::plan::Plan;

pub struct Process {
    catalog: Arc<Catalog>,
    runtime: Runtime,
    idle: Arc<Notify>,
    /// How fast its monotonic clock runs.
    pace: f64,
    /// The world's time when it last ran.
    pub ran_at: Duration,
}

impl Process {
    pub fn start(plan: &Plan, connection: Connection, pace: f64, now: Duration) -> Self {
        let idle = Arc::new(Notify::new());
        let parked = idle.clone();
        let mut builder = Builder::new_current_thread();
        // With an interval of one, `run` gets its turn after each poll of a task.
        builder.enable_time().start_paused(true).event_interval(1).on_thread_park(move || parked.notify_waiters());
        let runtime = builder.build().unwrap();
        let mut store = Store::new(Arc::new(connection.clone()), Budget::new(plan.memory));
        if plan.is_folder {
            store = store.with_folders(Arc::new(connection));
        }
        let catalog = runtime.block_on(async { Catalog::new(store, plan.settings, Runtimes::current()) });
        Self { catalog, runtime, idle, pace, ran_at: now }
    }

    pub fn spawn<F>(&self, task: impl FnOnce(Arc<Catalog>) -> F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.runtime.spawn(task(self.catalog.clone()))
    }

    /// Whether something outside it has woken one of its tasks.
    pub fn is_woken(&self) -> bool {
        self.runtime.metrics().global_queue_depth() > 0
    }

    /// Moves its clock on, and polls its tasks until all of them wait, or else only `polls` times.
    pub fn run(&mut self, now: Duration, polls: Option<usize>) {
        let passed = (now - std::mem::replace(&mut self.ran_at, now)).mul_f64(self.pace);
        self.runtime.block_on(async {
            tokio::time::advance(passed).await;
            let Some(polls) = polls else { return self.idle.notified().await };
            let mut turns = 0..polls;
            let count_down = poll_fn(|context| {
                context.waker().wake_by_ref();
                turns.next().map_or(Poll::Ready(()), |_| Poll::Pending)
            });
            count_down.await;
        });
    }
}
