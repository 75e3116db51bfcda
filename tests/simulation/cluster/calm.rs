//! The end of a run: the faults stop, and the cluster must come right by itself.

use std::time::Duration;

use pennon::table::Job;

use super::clients::Caller;
use super::fleet::Host;
use super::script::Script;
use crate::kit::Row;
use crate::simulation::clients::TABLE;
use crate::simulation::plan::{CELLS, Trouble};
use crate::simulation::script::CLEAN_UP;
use crate::simulation::world::NodeId;

/// Longer than a lease, and than a message can be late.
const SETTLING: Duration = Duration::from_secs(7);
const STRANGER_EVERY: u64 = 4;
/// Longer than it takes to give a node up.
const STRANGER_STAYS: Duration = Duration::from_secs(8);

impl Script {
    /// Returns the table's rows.
    pub(super) fn calm(&mut self, seed: u64) -> Vec<Row> {
        let world = &mut self.fleet.world;
        world.is_stormy = false;
        world.nodes.values_mut().for_each(|node| node.doom = None);
        let ends = world.nodes.values().map(|node| node.paused_until.max(node.cut_off_until));
        let end = ends.chain(self.fleet.wires.cuts.values().copied()).fold(world.refusing.0, Duration::max);
        let left = end.saturating_sub(world.now);
        self.pass(left);
        self.wait_until("stopping", |script| script.fleet.hosts.values().all(|host| host.stopping.is_none()));
        while self.fleet.hosts.len() < 2 {
            self.fleet.start();
        }
        self.wait_until("writing", |script| script.close_streams() && script.calls.is_empty());
        self.wait_until("late requests", |script| script.fleet.world.is_quiet());
        self.wait_until("spreading and merging", Self::is_in_order);
        // An idle node may learn only from a call that its shards were taken while it was away.
        self.call("scan", false, |mut caller| async move { caller.scan().await.map(drop) });
        self.pass(SETTLING);
        self.wait_until("settling", |script| script.calls.is_empty() && script.is_in_order());
        if seed.is_multiple_of(STRANGER_EVERY) {
            self.shun_a_stranger();
        }
        self.serve_through_every_node();
        self.reopen()
    }

    /// Whether all nodes are members and no others are, the shards are spread evenly, and everything is merged.
    fn is_in_order(&mut self) -> bool {
        let (hosts, mut buckets, mut loads) = (&self.fleet.hosts, Vec::new(), Vec::new());
        let agrees = |host: &Host| {
            let first = &hosts.values().next().unwrap().cluster;
            host.cluster.check_ready().is_ok()
                && host.cluster.members().len() == hosts.len()
                && host.cluster.addresses(TABLE, CELLS as usize) == first.addresses(TABLE, CELLS as usize)
        };
        let mut count = None;
        for host in hosts.values() {
            let before = buckets.len();
            for table in host.catalog.open_tables() {
                let shards = table.shards();
                let mut statuses = shards.shards().iter().map(|shard| shard.status());
                let is_done = statuses.all(|it| !it.has_failed && it.memtable_rows + it.generations == 0);
                if !is_done || !table.is_aligned() || table.is_replaced() {
                    return false;
                }
                count = Some(shards.count());
                buckets.extend_from_slice(shards.buckets());
            }
            loads.push(buckets.len() - before);
        }
        buckets.sort_unstable();
        loads.sort_unstable();
        count.is_some_and(|count| buckets.into_iter().eq(0..count))
            && loads[loads.len() - 1] - loads[0] <= 1
            && hosts.values().all(agrees)
    }

    /// A node that the others cannot call has the store, and may be able to call them.
    fn shun_a_stranger(&mut self) {
        let members = self.nodes();
        let (stranger, until) = (self.fleet.start(), self.fleet.world.now + STRANGER_STAYS);
        for &member in &members {
            self.fleet.wires.cuts.insert((member, stranger), until);
            self.fleet.wires.cuts.extend(stranger.is_multiple_of(2).then_some(((stranger, member), until)));
        }
        self.pass(STRANGER_STAYS / 2);
        let answer = self.finish(stranger, "scan", |mut caller| async move { caller.scan().await });
        self.pass(until.saturating_sub(self.fleet.world.now));
        let Host { cluster, catalog, .. } = &self.fleet.hosts[&stranger];
        assert!(answer.is_err() && cluster.check_ready().is_err() && catalog.open_tables().is_empty());
        self.fleet.befall(stranger, Trouble::Crash);
        assert!(self.is_in_order(), "a node that could not be reached has disturbed the cluster");
    }

    fn serve_through_every_node(&mut self) {
        for entry in self.nodes() {
            let (node, write) = (self.route(entry, false), self.any_write());
            let at = self.history.lock().add(None, write);
            let serve = |mut caller: Caller| async move {
                caller.write_once(at).await?;
                caller.get().await?;
                let rows = caller.check_reads().await?;
                caller
                    .follow()
                    .await
                    .map(|followed| assert!(followed.is_none_or(|it| it == rows), "the feed is behind"))
            };
            self.finish(node, "serve", serve).unwrap();
        }
        self.run_at_leader(&[Job::Verify, CLEAN_UP]);
    }

    /// The store alone must hold the table.
    fn reopen(&mut self) -> Vec<Row> {
        self.fleet.befall(self.nodes()[0], Trouble::PowerCut);
        let node = self.fleet.start();
        self.wait_until("joining", |script| script.fleet.hosts[&node].cluster.check_ready().is_ok());
        self.run_at_leader(&[Job::Compact, Job::Verify]);
        self.finish(node, "read", |mut caller| async move { caller.check_reads().await }).unwrap()
    }

    fn run_at_leader(&mut self, jobs: &[Job]) {
        for &job in jobs {
            let leader = self.route(self.nodes()[0], true);
            self.finish(leader, "inspect", |caller| async move { caller.client.run(job).await }).unwrap();
        }
    }

    fn nodes(&self) -> Vec<NodeId> {
        self.fleet.hosts.keys().copied().collect()
    }
}
