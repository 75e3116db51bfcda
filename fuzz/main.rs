//! libFuzzer's way into one of the targets, which `PENNON_FUZZ_TARGET` names. `fuzz/run` builds and starts it.

#![no_main]

mod targets;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::LazyLock;

use targets::{TARGETS, Target};

/// A little over the largest request.
const LARGEST_ALLOCATION: usize = 300 << 20;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("PENNON_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("PENNON_FUZZ_TARGET names a target")
});

/// libFuzzer sees single allocations only through a sanitizer, which stable Rust lacks.
struct Limited;

#[global_allocator]
static ALLOCATOR: Limited = Limited;

// SAFETY: it passes every call on to the system's allocator, or reports a failure, which ends the process.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        if layout.size() > LARGEST_ALLOCATION { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: it came from `System.alloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Writes the seeds into `PENNON_FUZZ_CORPUS`, before libFuzzer reads that folder.
#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize() -> c_int {
    if let Some(corpus) = std::env::var_os("PENNON_FUZZ_CORPUS").map(PathBuf::from) {
        for (number, seed) in (TARGET.seeds)().iter().enumerate() {
            std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("the corpus can be written");
        }
    }
    // Pennon catches the panics of Arrow's and Lance's decoders. One that it misses fails the input anyway.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let is_ours = panic.location().is_some_and(|location| !location.file().starts_with('/'));
        if is_ours || std::env::var_os("RUST_BACKTRACE").is_some() {
            report(panic);
        }
        if is_ours {
            std::process::abort();
        }
    }));
    0
}

/// # Safety
/// `data` points to `len` bytes, and is not null.
#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, len: usize) -> c_int {
    // SAFETY: as libFuzzer promises.
    (TARGET.run)(unsafe { std::slice::from_raw_parts(data, len) });
    0
}
