//! A request's way to the store and back, and the faults that it meets.

use object_store::path::Path;
use rand::RngExt;
use rand::seq::IndexedRandom;

use super::{Event, NodeId, World};
use crate::kit::WAL;
use crate::simulation::connection::{ReplyTo, failure};
use crate::simulation::disk::{Call, Reply, already_exists};
use crate::simulation::plan::{Fault, Trouble};

impl World {
    pub(super) fn send(&mut self, node: NodeId, call: Call, reply_to: ReplyTo) {
        let is_faulty = self.is_stormy && self.random.random_bool(self.plan.fault_rate);
        let mut fault = if is_faulty { self.plan.faults.choose(&mut self.random).copied() } else { None };
        if self.now < self.refusing.0 && (self.refusing.1 == Trouble::Outage || matches!(call, Call::Put { .. }))
            || self.now < self.nodes[&node].cut_off_until
        {
            fault = Some(Fault::Fail);
        }
        if let Some(fault) = fault {
            self.record.count(format!("{fault:?}"), 1);
        }
        let mut reply_to = Some(reply_to);
        if fault == Some(Fault::LandLate) {
            let (delay, reply) = (self.delay(false), Err(failure("timed out")));
            self.schedule(delay, Event::Reply { node, call: call.clone(), reply_to: reply_to.take().unwrap(), reply });
        }
        let delay = self.delay(matches!(fault, Some(Fault::LandLate | Fault::SlowRequest)));
        self.schedule(delay, Event::Land { node, call, reply_to, fault });
    }

    pub(super) fn land(&mut self, node: NodeId, call: Call, reply_to: Option<ReplyTo>, fault: Option<Fault>) {
        if self.plan.is_folder && !self.nodes.contains_key(&node) {
            return;
        }
        let mut reply = match (fault, &call) {
            (Some(Fault::Fail), _) => Err(failure("refused")),
            (Some(Fault::Conflict), Call::Put { path, only_new: true, .. }) => Err(already_exists(path)),
            _ => self.disk.carry_out(&call, self.time_of_day()),
        };
        self.note(node, &(&call, fault, reply.is_ok()));
        self.requests += 1;
        if let Some(folder) = call.folder().filter(|_| !self.plan.is_folder) {
            self.sync(&folder);
        }
        match (fault, &call, &mut reply) {
            (Some(Fault::LoseReply), ..) => reply = Err(failure("the reply was lost")),
            (Some(Fault::Panic), Call::Put { path, .. }, Ok(reply)) => reply.is_fatal = path.as_ref().contains(WAL),
            _ => {}
        }
        if let Some(reply_to) = reply_to {
            let delay = self.delay(fault == Some(Fault::SlowReply));
            self.schedule(delay, Event::Reply { node, call, reply_to, reply });
        }
    }

    pub(super) fn reply(&mut self, id: NodeId, call: &Call, reply_to: ReplyTo, reply: object_store::Result<Reply>) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let folder = call.folder().filter(|_| reply.is_ok() && !matches!(call, Call::Delete(_)));
        let trouble = node.doom.take_if(|doom| doom.is_due(folder.as_ref())).map(|doom| doom.trouble);
        // In a folder the sync is a put's last step, which a dying node may not reach. A delete has none.
        if let Some(trouble @ (Trouble::Crash | Trouble::PowerCut)) = trouble
            && self.random.random()
        {
            return self.befall(id, trouble);
        }
        if let Some(folder) = folder {
            self.sync(&folder);
        }
        let _ = reply_to.send(reply);
        let Some(trouble) = trouble else { return self.wake(id) };
        let polls = self.random.random_range(0..5);
        self.run(id, Some(polls));
        self.befall(id, trouble);
    }

    fn sync(&mut self, folder: &Path) {
        self.disk.sync(folder);
        self.show_history();
    }
}
