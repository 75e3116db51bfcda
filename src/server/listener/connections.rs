//! The open connections, and which of them give way to others.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::server::limits::CONTENDED_TIME;

pub(in crate::server) struct Connection {
    activity: Mutex<Activity>,
    /// Cancelled to close the connection, and once it has closed.
    pub(super) closed: CancellationToken,
}

#[derive(Clone, Copy)]
struct Activity {
    /// Calls in progress, and pieces of replies on their way out.
    uses: usize,
    unread_bytes: usize,
    /// When it was accepted, or a use last ended.
    last_used: Instant,
    /// Since when its client has had something to read, and has not.
    unread_since: Instant,
}

/// Keeps a connection from counting as idle.
pub(in crate::server) struct Use {
    connection: Arc<Connection>,
    unread_bytes: usize,
}

impl Connection {
    pub(super) fn new() -> Arc<Self> {
        let now = Instant::now();
        let activity = Activity { uses: 0, unread_bytes: 0, last_used: now, unread_since: now };
        Arc::new(Self { activity: activity.into(), closed: CancellationToken::new() })
    }

    pub fn call(self: &Arc<Self>) -> Use {
        self.reply(0)
    }

    pub fn reply(self: &Arc<Self>, unread_bytes: usize) -> Use {
        let mut activity = self.activity.lock();
        if activity.unread_bytes == 0 {
            activity.unread_since = Instant::now();
        }
        activity.uses += 1;
        activity.unread_bytes += unread_bytes;
        Use { connection: self.clone(), unread_bytes }
    }

    /// Notes that the client has made room for more of a large reply.
    pub fn is_reading(&self) {
        self.activity.lock().unread_since = Instant::now();
    }

    fn idle_since(&self) -> Option<Instant> {
        let activity = self.activity.lock();
        (activity.uses == 0).then_some(activity.last_used)
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut activity = self.connection.activity.lock();
        activity.uses -= 1;
        activity.unread_bytes -= self.unread_bytes;
        activity.last_used = Instant::now();
    }
}

pub(super) struct Connections {
    open: Vec<Arc<Connection>>,
    limit: usize,
}

impl Connections {
    pub fn new(limit: usize) -> Self {
        Self { open: Vec::new(), limit }
    }

    /// At the limit, a new connection takes the place of the one that has idled longest, if any is idle.
    pub fn admit(&mut self) -> Option<Arc<Connection>> {
        if self.open.len() >= self.limit {
            self.forget_closed();
        }
        if self.open.len() >= self.limit {
            let idle = self.open.iter().enumerate().filter_map(|(place, open)| Some((open.idle_since()?, place)));
            let (_, place) = idle.min()?;
            self.open.swap_remove(place).closed.cancel();
        }
        self.open.push(Connection::new());
        self.open.last().cloned()
    }

    pub fn close_idle(&self, idle_for: Duration) {
        let is_idle = |open: &&Arc<Connection>| open.idle_since().is_some_and(|since| since.elapsed() >= idle_for);
        self.open.iter().filter(is_idle).for_each(|open| open.closed.cancel());
    }

    /// Closes the connections that have gone longest without reading, until unread replies fit in `share`.
    /// Nothing short of that takes back bytes that a connection has queued.
    pub fn shed_unread(&mut self, share: usize) {
        self.forget_closed();
        let activities = self.open.iter().map(|open| (*open.activity.lock(), open));
        let mut behind: Vec<_> = activities.filter(|(activity, _)| activity.unread_bytes > 0).collect();
        let mut unread: usize = behind.iter().map(|(activity, _)| activity.unread_bytes).sum();
        behind.sort_by_key(|(activity, _)| activity.unread_since);
        for (activity, open) in behind {
            if unread <= share || activity.unread_since.elapsed() < CONTENDED_TIME {
                break;
            }
            tracing::warn!(
                bytes = activity.unread_bytes,
                limit = share,
                "closed a connection that left replies unread"
            );
            open.closed.cancel();
            unread -= activity.unread_bytes;
        }
    }

    fn forget_closed(&mut self) {
        self.open.retain(|open| !open.closed.is_cancelled());
    }
}
