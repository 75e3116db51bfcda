//! The one line of progress, which is shown on a terminal only, and until a result replaces it.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;

use super::printable;

static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// For work of unknown length.
pub fn progress(line: impl AsRef<str>) {
    progress_of(0, None, line);
}

pub fn progress_of(done: u64, total: Option<u64>, line: impl AsRef<str>) {
    if !io::stderr().is_terminal() {
        return;
    }
    let mut bar = BAR.lock();
    let bar = bar.get_or_insert_with(|| {
        let (bar, template) = match total {
            Some(total) => (ProgressBar::new(total), "{bar:24} {percent:>3}%, {eta} left  {wide_msg}"),
            None => (ProgressBar::new_spinner(), "{spinner} {elapsed}  {wide_msg}"),
        };
        bar.set_style(ProgressStyle::with_template(template).expect("the template is well formed"));
        bar.enable_steady_tick(Duration::from_millis(100));
        bar
    });
    bar.set_position(done);
    bar.set_message(printable(line.as_ref()).into_owned());
}

pub fn clear_progress() {
    if let Some(bar) = BAR.lock().take() {
        bar.finish_and_clear();
    }
}

/// Has `print` write its lines above the bar.
pub(super) fn above_progress(print: impl FnOnce()) {
    match BAR.lock().as_ref() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}
