//! Who is there: heartbeats, joining, leaving, and taking the dead off the map.
//!
//! Only the store's heartbeats can make a node dead, so one that merely cannot be reached keeps its shards, and
//! a node outside the cluster's network takes none. A wrong verdict costs a failover, since claims fence.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::Membership;
use super::calls::{PING_TIME, Peer, Topic};
use super::records::{Survey, heartbeat_path};
use crate::error::{Error, Result};

/// Google Cloud Storage takes one write a second to a name. A node that is alone beats half as often, since only a newcomer listens.
const BEAT_EVERY: Duration = Duration::from_secs(1);
/// A node is dead once it neither answers nor has beaten for this long, ...
const SILENCE: Duration = Duration::from_secs(4);
/// ... or has not beaten for this long though it answers, since it then cannot reach the store.
const LONG_SILENCE: Duration = Duration::from_secs(15);
/// After its own heartbeats have failed, a node gives the others this long to resume theirs.
const RECOVERY: Duration = Duration::from_secs(5);
pub(super) const TICK: Duration = Duration::from_millis(500);
/// While all answer, the store is listed only this often.
const LIST_EVERY: Duration = Duration::from_secs(10);
const LIST_ALONE_EVERY: Duration = Duration::from_secs(60);
const INTRODUCTION_TIME: Duration = Duration::from_secs(3);

impl Membership {
    async fn beat(&self) -> Result<()> {
        let (start, path) = (Instant::now(), heartbeat_path(self.me.id));
        let put = self.store().put(&path, self.me.address.clone()).await;
        if put.is_err() || start.elapsed() > SILENCE / 2 {
            self.faltered.store(Some(Instant::now()));
        }
        put
    }

    pub(super) async fn keep_beating(&self) {
        loop {
            let (start, period) = (Instant::now(), if self.is_alone() { 2 * BEAT_EVERY } else { BEAT_EVERY });
            sleep(period).await;
            // The whole machine may have stood still.
            if start.elapsed() > period + SILENCE / 4 {
                self.faltered.store(Some(Instant::now()));
            }
            if let Err(error) = self.beat().await {
                tracing::debug!("a heartbeat failed: {error}");
            }
        }
    }

    /// Keeps this node in the cluster, and the cluster's map true.
    pub(super) async fn keep_company(self: &Arc<Self>) {
        let (mut listed, mut complaint, mut is_new) = (Instant::now(), String::new(), true);
        while !self.is_leaving.load(Ordering::SeqCst) {
            let outcome = match self.is_member() {
                true => self.look_around(&mut listed).await,
                false => {
                    is_new = true;
                    self.join().await.inspect_err(|error| *self.obstacle.lock() = Some(error.clone()))
                }
            };
            // A try that has failed may turn out to have made it a member.
            if self.is_member() && std::mem::take(&mut is_new) {
                self.settle_in();
            }
            let now = outcome.err().map(|error| error.to_string()).unwrap_or_default();
            if !now.is_empty() && now != complaint {
                tracing::warn!("{now}");
            }
            complaint = now;
            let _ = tokio::time::timeout(TICK, self.wake.notified()).await;
        }
    }

    async fn look_around(&self, listed: &mut Instant) -> Result<()> {
        let (peers, version) = (self.peers(), self.map().version);
        let answers = ping(&peers).await;
        let is_due = listed.elapsed() > if peers.is_empty() { LIST_ALONE_EVERY } else { LIST_EVERY };
        let has_faltered = self.faltered.load().is_some_and(|time| time >= *listed);
        if is_due
            || has_faltered
            || answers.iter().any(|answer| answer.as_ref().ok().is_none_or(|&theirs| theirs > version))
        {
            let start = Instant::now();
            let dead = self.dead(&peers, &answers, &self.refresh().await?).await;
            *listed = start;
            self.commit(|map| {
                if map.member(self.me.id).is_some() && !dead.is_empty() {
                    map.members.retain(|member| !dead.contains(&member.id));
                    map.rehome();
                }
                Ok(())
            })
            .await?;
        }
        self.rebalance().await
    }

    async fn dead(&self, peers: &[Arc<Peer>], answers: &[Result<u64>], survey: &Survey) -> Vec<Uuid> {
        let is_steady = self.faltered.load().is_none_or(|time| time.elapsed() > RECOVERY) && survey.has(self.me.id);
        let mut dead = Vec::new();
        for (Peer { member, .. }, answer) in peers.iter().map(Arc::as_ref).zip(answers) {
            let silence = survey.silence(member.id, self.me.id).unwrap_or(SILENCE);
            let has_ended = match (&member.socket, &self.me.socket, answer) {
                (Some((stack, socket)), Some((our_stack, ours)), Err(_)) if stack == our_stack => {
                    socket == ours || self.network.is_vacant(*socket).await
                }
                _ => false,
            };
            if has_ended || is_steady && silence >= if answer.is_ok() { LONG_SILENCE } else { SILENCE } {
                tracing::warn!(node = %member.address, "a node is gone, and its shards move");
                dead.push(member.id);
            }
        }
        dead
    }

    async fn join(&self) -> Result<()> {
        let refusal = |reason| Error::Unavailable(format!("this node has not joined the store's cluster: {reason}"));
        // Whatever it had before it was taken for dead has other owners now.
        self.align_all().await;
        while !self.is_member() {
            let survey = self.refresh().await?;
            if !survey.has(self.me.id) {
                self.beat().await.map_err(|error| refusal(error.to_string()))?;
                continue;
            }
            let peers = self.peers();
            let mut gone = self.dead(&peers, &ping(&peers).await, &survey).await;
            for peer in peers.iter().filter(|peer| !gone.contains(&peer.member.id)).collect::<Vec<_>>() {
                let reply = peer.ask::<bool>(Topic::Introduce(self.me.clone()), INTRODUCTION_TIME).await;
                let is_on_this_store =
                    reply.map_err(|error| refusal(format!("the node at {}: {error}", peer.member.address)))?;
                gone.extend((!is_on_this_store).then_some(peer.member.id));
            }
            self.commit(|map| {
                // One that has joined meanwhile has yet to be met.
                let has_met_all = map.members.iter().all(|member| peers.iter().any(|peer| peer.member.id == member.id));
                if has_met_all && !self.is_leaving.load(Ordering::SeqCst) {
                    map.members.retain(|member| !gone.contains(&member.id));
                    map.members.push(self.me.clone());
                    map.rehome();
                }
                Ok(())
            })
            .await?;
            if self.is_leaving.load(Ordering::SeqCst) {
                break;
            }
        }
        Ok(())
    }

    fn settle_in(self: &Arc<Self>) {
        if !self.is_alone() {
            tracing::info!("this node has joined {} others", self.peers().len());
        }
        let this = self.clone();
        tokio::spawn(async move { this.stopping.run_until_cancelled(this.open_share()).await });
    }

    /// Hands this node's shards to the others, if there are any. It goes on passing requests to them.
    pub async fn drain(&self) -> Result<()> {
        self.is_leaving.store(true, Ordering::SeqCst);
        if self.is_alone() {
            return Ok(());
        }
        self.change(|map| {
            map.members.iter_mut().filter(|member| member.id == self.me.id).for_each(|me| me.is_leaving = true);
            map.rehome();
            Ok(())
        })
        .await?;
        self.align_all().await;
        Ok(())
    }

    /// Closes the tables, and takes this node off the map so that nobody waits for it.
    pub async fn leave(&self) -> Result<()> {
        self.is_leaving.store(true, Ordering::SeqCst);
        self.stopping.cancel();
        self.catalog.close().await;
        self.commit(|map| {
            map.members.retain(|member| member.id != self.me.id);
            map.rehome();
            Ok(())
        })
        .await?;
        self.store().remove(&heartbeat_path(self.me.id)).await
    }
}

pub(super) async fn ping(peers: &[Arc<Peer>]) -> Vec<Result<u64>> {
    join_all(Vec::from_iter(peers.iter().map(|peer| peer.ask(Topic::Ping, PING_TIME)))).await
}
