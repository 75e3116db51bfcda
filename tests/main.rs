//! Tests of the whole engine in one process, on a store that can be made to fail.
//! `tests/python` drives the real binary.

mod kit;

mod client;

mod changes;

mod damage;

mod drops;

mod durability;

mod fencing;

mod fuzz_seeds;

mod layers;

mod maintenance;

mod memory;

mod model;

mod recovery;

mod replicas;

mod simulation;

mod streams;
