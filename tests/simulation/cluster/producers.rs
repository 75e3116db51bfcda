//! Clients that write streams, and send what is not acknowledged again through any node.

use std::time::Duration;

use rand::RngExt;
use tokio::sync::mpsc;

use super::script::Script;
use crate::kit::model::Write;
use crate::simulation::plan::pick;

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Producer {
    name: &'static str,
    /// It closes when the stream fails, or its node ends.
    stream: Option<mpsc::UnboundedSender<usize>>,
    resend_at: Option<Duration>,
}

impl Producer {
    pub fn new(name: &'static str) -> Self {
        Self { name, stream: None, resend_at: None }
    }
}

impl Script {
    /// Adds to a producer's stream, or leaves that as it is, perhaps hanging, and begins another.
    pub(super) fn produce(&mut self) {
        let random = &mut self.fleet.world.random;
        let (which, count) = (random.random_range(0..self.producers.len()), pick(random, [1, 1, 3]));
        if random.random_bool(0.15) {
            self.producers[which].stream = None;
        }
        for _ in 0..count {
            let write = self.any_write();
            let at = self.history.lock().add(Some(self.producers[which].name), write);
            let _ = self.producers[which].stream.as_ref().map(|stream| stream.send(at));
        }
        match self.producers[which].stream {
            Some(_) => self.fleet.wake_all(),
            None => self.open_stream(which),
        }
    }

    pub(super) fn any_write(&mut self) -> Write {
        let world = &mut self.fleet.world;
        let least_sequence = world.plan.least_sequence(world.now);
        Write::any(&mut world.random, least_sequence)
    }

    /// Replaces the streams that have failed, each after a pause.
    pub(super) fn resend(&mut self) {
        for which in 0..self.producers.len() {
            let (producer, world) = (&mut self.producers[which], &mut self.fleet.world);
            if producer.stream.take_if(|stream| stream.is_closed()).is_some() {
                producer.resend_at = Some(world.now + LONGEST_PAUSE.mul_f64(world.random.random()));
            }
            if producer.resend_at.take_if(|time| *time <= world.now).is_some() {
                self.open_stream(which);
            }
        }
    }

    /// Ends the streams that have nothing left to send, and says whether that is all of them.
    pub(super) fn close_streams(&mut self) -> bool {
        let is_done = self.producers.iter().all(|it| self.history.lock().unacknowledged(it.name).is_empty());
        if is_done && self.producers.iter().any(|producer| producer.stream.is_some()) {
            self.producers.iter_mut().for_each(|producer| producer.stream = None);
            self.fleet.wake_all();
        }
        is_done
    }

    fn open_stream(&mut self, which: usize) {
        let (name, (stream, writes)) = (self.producers[which].name, mpsc::unbounded_channel());
        let unacknowledged = self.history.lock().unacknowledged(name);
        if unacknowledged.is_empty() {
            return;
        }
        unacknowledged.into_iter().for_each(|at| stream.send(at).unwrap());
        self.producers[which] = Producer { stream: Some(stream), ..Producer::new(name) };
        self.call(&format!("stream {name}"), false, move |caller| async move { caller.stream(name, writes).await });
    }
}
