//! Several nodes that share one table, in the same `world` as the rivals.
//!
//! A `fleet` gives each node a `Membership`, whose calls go through a `port` and over the `network`. The `script` sends
//! `clients` to any node while nodes come and go. The `history` holds only what those clients can see, and each
//! key's part of it must be `linearizable`.

mod calm;
mod clients;
mod fleet;
mod history;
mod linearizable;
mod network;
mod plan;
mod port;
mod producers;
mod script;

use super::{check_replay, check_seeds};

#[test]
fn many_nodes_act_as_one_under_every_fault() {
    check_seeds(0..60, script::run);
}

#[test]
fn a_seed_replays_exactly() {
    check_replay(0..4, script::run);
}
