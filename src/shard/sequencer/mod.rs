//! Decides each write of a shard, in order, against what is stored and what still waits for its put.
//!
//! The WAL gets the results as whole rows, tombstones and notes, so replay decides nothing. A write is
//! decided while earlier ones are being logged, and is answered after them: a row that made it a
//! duplicate, or made it skip, is durable by then.

mod ahead;
mod decide;
mod judge;
mod known;
mod marks;
mod ranks;
mod rounds;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

pub(super) use self::ahead::{ReadAhead, read_ahead};
use self::decide::Decision;
use self::known::Known;
pub(super) use self::marks::{ALL, noted_number, rows_done};
pub use self::ranks::ranks;
use self::waiting::Waiting;
use super::commit::{Command, Decided, InTurn};
use super::state::State;
use super::write::{Columns, Part, Plan, Waiter};
use crate::error::{Error, Result};

/// An idle sequencer lets go of its copies of applied rows after this long.
const IDLE: Duration = Duration::from_millis(100);

pub(super) enum Request {
    /// The last is from `read_ahead`.
    Write(Part, Arc<Plan>, Waiter, Option<Arc<Columns>>),
    InTurn(InTurn),
    /// Replies once every earlier write is answered, and takes no more.
    Drain(oneshot::Sender<Result<()>>),
}

struct Sequencer {
    state: Arc<State>,
    commit: mpsc::UnboundedSender<Command>,
    waiting: Waiting,
    /// The requests that were queued when the log could not be settled, which fail without another try.
    doomed: Option<(usize, Error)>,
}

pub(super) async fn run(
    state: Arc<State>,
    mut queue: mpsc::UnboundedReceiver<Request>,
    commit: mpsc::UnboundedSender<Command>,
) -> Result<()> {
    let mut this = Sequencer { state, commit, waiting: Waiting::default(), doomed: None };
    loop {
        let request = tokio::select! {
            biased;
            request = queue.recv() => request.ok_or_else(|| this.state.stopped())?,
            () = async { tokio::time::sleep(IDLE).await }, if this.waiting.holds_much() => {
                this.waiting.forget_applied();
                continue;
            }
        };
        this.doomed = this.doomed.take().and_then(|(left, error)| Some((left.checked_sub(1)?, error)));
        match request {
            Request::Write(part, plan, waiter, _ahead) => match this.decide(part, &plan, &waiter, queue.len()).await {
                Ok(decision) => this.log(decision, plan, waiter)?,
                Err(error) => waiter.answer(&this.state, Err(error)),
            },
            Request::InTurn(task) => this.send(Command::InTurn(task))?,
            Request::Drain(reply) => return this.send(Command::InTurn(InTurn::Reply(reply))),
        }
    }
}

impl Sequencer {
    async fn decide(&mut self, part: Part, plan: &Arc<Plan>, waiter: &Waiter, queued: usize) -> Result<Decision> {
        self.state.check()?;
        if self.state.unsettled.load(Ordering::SeqCst) {
            self.settle(queued).await?;
        }
        // Only now has every write that a failed put took with it been answered.
        waiter.check_earlier()?;
        self.waiting.forget_applied();
        let (streams, notes) = (self.state.streams.load_full(), self.waiting.notes());
        if decide::is_blind(plan, &streams) {
            let known = Known::new(self.state.clone(), streams, notes);
            return decide::blindly(&known, part, plan).await;
        }
        let waiting = self.waiting.rows(&self.state)?;
        let (known, plan) = (Known::new(self.state.clone(), streams, notes).with_rows(waiting)?, plan.clone());
        self.state.runtimes.read(async move { decide::by_lookup(&known, part, &plan).await }).await
    }

    async fn settle(&mut self, queued: usize) -> Result<()> {
        if let Some((_, error)) = &self.doomed {
            return Err(error.clone());
        }
        let (reply, settled) = oneshot::channel();
        self.send(Command::Settle(reply))?;
        let settled = settled.await.unwrap_or_else(|_| Err(self.state.stopped()));
        self.waiting = Waiting::default();
        self.doomed = settled.clone().err().map(|error| (queued, error));
        settled
    }

    fn log(&mut self, decision: Decision, plan: Arc<Plan>, waiter: Waiter) -> Result<()> {
        let Decision { changes, notes, outcome } = decision;
        let mut write = Box::new(Decided { changes: Arc::new(changes), notes, plan, outcome, waiter });
        write.waiter.grow_to(&self.state, write.bytes());
        self.waiting.add(&write.changes, &write.notes);
        self.send(Command::Write(write))
    }

    fn send(&self, command: Command) -> Result<()> {
        self.commit.send(command).map_err(|_| self.state.stopped())
    }
}
