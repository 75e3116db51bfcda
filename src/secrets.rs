//! Keeps credentials out of errors and logs.
//!
//! A store's reply can quote the request's token, and a client's error can quote a URL with its
//! password. No list of such places would be complete, so the values themselves are looked for.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::RwLock;

const MASK: &str = "[hidden]";
/// A shorter value is part of too many words.
const LEAST_BYTES: usize = 4;

static KNOWN: RwLock<Vec<Weak<Vec<String>>>> = RwLock::new(Vec::new());

/// Values that `scrub` takes out for as long as this lives.
#[derive(Clone, Default)]
pub struct Hidden {
    _values: Arc<Vec<String>>,
}

impl std::fmt::Debug for Hidden {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(MASK)
    }
}

pub fn hide(values: impl IntoIterator<Item = String>) -> Hidden {
    let in_url = |value: &str| url::form_urlencoded::byte_serialize(value.as_bytes()).collect();
    let values = values.into_iter().filter(|value| value.len() >= LEAST_BYTES);
    let values = Arc::new(values.flat_map(|value| [in_url(&value), value]).collect());
    let mut known = KNOWN.write();
    known.retain(|values| values.strong_count() > 0);
    known.push(Arc::downgrade(&values));
    Hidden { _values: values }
}

pub fn scrub(text: impl ToString) -> String {
    let text = text.to_string();
    let known: Vec<_> = KNOWN.read().iter().filter_map(Weak::upgrade).collect();
    let mut found: Vec<_> =
        known.iter().flat_map(|values| values.iter()).filter(|value| text.contains(*value)).collect();
    // One secret may be part of another.
    found.sort_by_key(|value| std::cmp::Reverse(value.len()));
    found.into_iter().fold(text, |text, value| text.replace(value, MASK))
}

/// Standard error for a logger, which writes each event in one call.
pub struct Log;

impl io::Write for Log {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(scrub(String::from_utf8_lossy(event)).as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
