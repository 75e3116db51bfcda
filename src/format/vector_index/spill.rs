//! Sorts codes into partitions, in a temporary file once they outgrow their share of memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::index::RowId;
use crate::index::vector::{Code, Codes};

/// A record is a row, an offset and a step, and then a code's bytes.
const HEADER_BYTES: usize = 16;

#[derive(Clone, Default)]
struct Bucket {
    /// Where its earlier records lie in the file.
    spilled: Vec<Range<u64>>,
    held: Vec<u8>,
    count: usize,
}

pub struct Buckets {
    dimensions: usize,
    buckets: Vec<Bucket>,
    /// What each bucket may hold in memory.
    held_bytes: usize,
    /// It has no name, so not even a crash leaves it behind.
    file: Option<File>,
}

impl Buckets {
    pub fn new(dimensions: usize, buckets: usize, memory_bytes: usize) -> Self {
        Self { dimensions, buckets: vec![Bucket::default(); buckets], held_bytes: memory_bytes / buckets, file: None }
    }

    pub fn count(&self, bucket: usize) -> usize {
        self.buckets[bucket].count
    }

    pub fn push(&mut self, bucket: usize, code: Code) -> io::Result<()> {
        let (bucket, record_bytes) = (&mut self.buckets[bucket], HEADER_BYTES + self.dimensions);
        if bucket.held.len() + record_bytes > self.held_bytes {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            let start = file.seek(SeekFrom::End(0))?;
            file.write_all(&bucket.held)?;
            bucket.spilled.push(start..start + bucket.held.len() as u64);
            bucket.held.clear();
        }
        if bucket.held.len() + record_bytes > bucket.held.capacity() {
            bucket.held.reserve_exact(
                bucket.held.len().min(self.held_bytes.saturating_sub(bucket.held.len())).max(record_bytes),
            );
        }
        bucket.held.put_u64_le(code.header.row);
        bucket.held.put_f32_le(code.header.offset);
        bucket.held.put_f32_le(code.header.step);
        bucket.held.put_slice(&code.bytes()[..self.dimensions]);
        bucket.count += 1;
        Ok(())
    }

    /// Some of a bucket's codes, counted in the order that they were pushed.
    pub fn read(&mut self, bucket: usize, wanted: Range<usize>) -> io::Result<Codes> {
        let (bucket, record_bytes) = (&self.buckets[bucket], HEADER_BYTES + self.dimensions);
        let mut codes = Codes::new(self.dimensions, wanted.len());
        let mut decode = |first: usize, records: &[u8]| {
            for (_, mut record) in
                (first..).zip(records.chunks_exact(record_bytes)).filter(|(at, _)| wanted.contains(at))
            {
                codes.push_bytes(RowId(record.get_u64_le()), record.get_f32_le(), record.get_f32_le(), record);
            }
        };
        let (mut first, mut records) = (0, Vec::new());
        for extent in &bucket.spilled {
            let count = (extent.end - extent.start) as usize / record_bytes;
            if let Some(file) = self.file.as_mut().filter(|_| first < wanted.end && first + count > wanted.start) {
                records.resize(count * record_bytes, 0);
                file.seek(SeekFrom::Start(extent.start))?;
                file.read_exact(&mut records)?;
                decode(first, &records);
            }
            first += count;
        }
        decode(first, &bucket.held);
        Ok(codes)
    }
}
