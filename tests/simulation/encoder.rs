//! Lance encodes pages on a thread of its own, whose timing no seed controls. This keeps that
//! thread occupied, and lets it through its queue only while everything else stands still.

use std::convert::Infallible;
use std::sync::mpsc::{Receiver, Sender, channel};

use lance_core::utils::tokio::spawn_cpu;

pub struct Encoder {
    /// The thread waits until this is dropped.
    _hold: Sender<Infallible>,
    held: Receiver<()>,
}

impl Encoder {
    pub fn hold() -> Self {
        let encoder = Self::queue();
        encoder.held.recv().unwrap();
        encoder
    }

    /// Returns once all work that was queued is done, and has woken its tasks.
    pub fn catch_up(&mut self) {
        *self = Self::queue();
        self.held.recv().unwrap();
    }

    fn queue() -> Self {
        let ((hold, released), (arrived, held)) = (channel(), channel());
        drop(spawn_cpu(move || {
            arrived.send(()).unwrap();
            released.recv()
        }));
        Self { _hold: hold, held }
    }
}
