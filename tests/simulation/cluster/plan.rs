//! What a seed adds to the world's plan for a cluster.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use crate::simulation::plan::{Plan, Trouble, pick};

/// What may become of a cluster.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub enum Upset {
    Join,
    Drain,
    /// Some nodes cannot call some others.
    Partition,
    /// One node cannot reach the store.
    LoseStore,
    Alter,
    Reshard,
    Trouble(Trouble),
}

#[derive(Debug)]
pub struct ClusterPlan {
    pub upsets: Vec<Upset>,
    /// What a message usually takes at most.
    pub latency: Duration,
    /// The share of the messages that are slow, or with which their call breaks.
    pub fault_rate: f64,
    /// A dead node's address refuses calls. Otherwise it is silent, as when the machine has gone.
    pub refuses: bool,
    /// The nodes can tell from a socket that its process has ended.
    pub is_one_machine: bool,
    /// Some writes have no producer, and are never sent again.
    pub has_bare_writes: bool,
}

impl ClusterPlan {
    /// Also fits `plan` to a cluster.
    pub fn new(random: &mut StdRng, plan: &mut Plan) -> Self {
        use Upset::{Alter, Drain, Join, LoseStore, Partition, Reshard};
        plan.definition.shards = pick(random, [1, 2, 3, 4, 4, 5]);
        plan.settings.maintain = true;
        plan.settings.unmerged_generations = pick(random, [1, 2, 8]);
        plan.settings.memtable_age = Some(Duration::from_secs(pick(random, [5, 20])));
        plan.fault_rate = pick(random, [0.0, 0.002, 0.01, 0.04]);
        plan.steps = pick(random, [40, 60, 60, 120]);

        let mut upsets = vec![Drain, Drain, Partition, Partition, LoseStore, Alter, Reshard];
        upsets.extend([Trouble::Crash, Trouble::Pause, Trouble::Pause].map(Upset::Trouble));
        upsets.retain(|_| random.random_bool(0.6));
        let of_the_store = [Trouble::PowerCut, Trouble::Outage, Trouble::FullStore];
        upsets.extend(of_the_store.into_iter().filter(|_| random.random_bool(0.2)).map(Upset::Trouble));
        upsets.push(Join);
        let is_one_machine = plan.is_folder || random.random_bool(0.2);
        Self {
            upsets,
            latency: Duration::from_millis(pick(random, [1, 5, 30])),
            fault_rate: pick(random, [0.0, 0.005, 0.02, 0.05]),
            refuses: is_one_machine || random.random(),
            is_one_machine,
            has_bare_writes: random.random_bool(0.3),
        }
    }
}

/// Less than a failover takes, or more, or more than any node waits for.
pub fn a_while(random: &mut StdRng) -> Duration {
    Duration::from_secs(pick(random, [1, 3, 8, 8, 25])).mul_f64(random.random())
}
