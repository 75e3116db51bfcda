//! What Pennon parses or trusts, as functions of any bytes. Each may refuse its input, but may not
//! panic, hang, or answer with an internal error. The tests run each on its seeds.

mod node;
mod requests;
mod stored;

pub struct Target {
    pub name: &'static str,
    /// Pennon's own output, or what its clients send.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Says whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
}

pub static TARGETS: [Target; 6] = [
    Target { name: "wal", seeds: stored::wal_seeds, run: stored::wal },
    Target { name: "manifests", seeds: stored::manifest_seeds, run: stored::manifest },
    Target { name: "indexes", seeds: stored::index_seeds, run: stored::index },
    Target { name: "requests", seeds: requests::request_seeds, run: requests::request },
    Target { name: "text", seeds: requests::text_seeds, run: requests::text },
    Target { name: "cursors", seeds: requests::cursor_seeds, run: requests::cursor },
];
