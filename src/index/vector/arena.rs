//! A table that grows without moving, so that threads read it while another appends.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

/// Chunks double in size after every eight, so at most an eighth of the space is unused.
const CHUNKS_PER_DOUBLING: usize = 8;
const CHUNKS: usize = 30 * CHUNKS_PER_DOUBLING;

type Chunk<T> = Box<[UnsafeCell<MaybeUninit<T>>]>;

/// Rows of `width` values each, which are never dropped.
pub struct Arena<T> {
    width: usize,
    chunks: Box<[OnceLock<Chunk<T>>; CHUNKS]>,
    /// The rows below this are initialised, and are never again written through `&mut`.
    len: AtomicU32,
    /// The bytes allocated. Its lock admits one appender at a time.
    allocated: Mutex<usize>,
}

// SAFETY: threads share only the rows below `len`, and only by `&T`.
unsafe impl<T: Send + Sync> Sync for Arena<T> {}

impl<T: Default> Arena<T> {
    pub fn new(width: usize) -> Self {
        let chunks = Box::new([const { OnceLock::new() }; CHUNKS]);
        Self { width, allocated: Mutex::new(size_of_val(&*chunks)), chunks, len: AtomicU32::new(0) }
    }

    pub fn len(&self) -> u32 {
        self.len.load(Ordering::Acquire)
    }

    pub fn bytes(&self) -> usize {
        *self.allocated.lock()
    }

    /// Appends a row of default values, which `fill` may change before anyone sees them.
    pub fn push<R>(&self, fill: impl FnOnce(&mut [T]) -> R) -> R {
        let mut allocated = self.allocated.lock();
        let row = self.len();
        let (chunk, place, chunk_rows) = locate(row);
        let chunk = self.chunks[chunk].get_or_init(|| {
            *allocated += chunk_rows * self.width * size_of::<T>();
            // SAFETY: a `MaybeUninit` needs no initialising, and nor does a cell around one.
            unsafe { Box::new_uninit_slice(chunk_rows * self.width).assume_init() }
        });
        let first = UnsafeCell::raw_get(chunk[place * self.width..][..self.width].as_ptr()).cast::<T>();
        // SAFETY: the row lies in the chunk. Readers stop short of it, and the lock keeps other appenders out.
        let result = fill(unsafe {
            (0..self.width).for_each(|at| first.add(at).write(T::default()));
            std::slice::from_raw_parts_mut(first, self.width)
        });
        self.len.store(row + 1, Ordering::Release);
        result
    }

    #[inline(always)]
    pub fn get(&self, row: u32) -> &[T] {
        assert!(row < self.len());
        let (chunk, place, _) = locate(row);
        // SAFETY: `push` allocated the chunk and initialised the row before it raised `len`.
        unsafe {
            let chunk = self.chunks.get_unchecked(chunk).get().unwrap_unchecked();
            std::slice::from_raw_parts(chunk.as_ptr().add(place * self.width).cast(), self.width)
        }
    }
}

/// A row's chunk, its place in that chunk, and how many rows the chunk holds.
#[inline(always)]
fn locate(row: u32) -> (usize, usize, usize) {
    let shifted = row as usize + CHUNKS_PER_DOUBLING;
    let doublings = (shifted.ilog2() - CHUNKS_PER_DOUBLING.ilog2()) as usize;
    let chunk = doublings * CHUNKS_PER_DOUBLING + (shifted >> doublings) - CHUNKS_PER_DOUBLING;
    (chunk, shifted & ((1 << doublings) - 1), 1 << doublings)
}
