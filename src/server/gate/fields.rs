//! Counts the fields of a protobuf message while it arrives.
//!
//! An empty item of a list is two bytes on the wire and up to hundreds once decoded, so a limit on a
//! message's size does not bound its memory.

use tonic::Status;

use crate::server::descriptors::MessageType;
use crate::server::limits::MESSAGE_FIELDS;

const DEEPEST: usize = 32;

pub(super) struct Fields {
    /// The messages that enclose the next byte, each with the position of its end.
    open: Vec<(&'static MessageType, u64)>,
    position: u64,
    /// The bytes before this position belong to a value that needs no reading.
    skip_to: u64,
    next: Varint,
    /// The bits of it that have arrived, and how many they are.
    varint: (u64, u32),
    count: usize,
}

enum Varint {
    Key,
    Value,
    Length { field: u64 },
}

impl Fields {
    /// Nothing for a message too short to pass the limit.
    pub fn of(message: &'static MessageType, bytes: usize) -> Option<Self> {
        let open = (bytes > 2 * MESSAGE_FIELDS).then(|| vec![(message, bytes as u64)])?;
        Some(Self { open, position: 0, skip_to: 0, next: Varint::Key, varint: (0, 0), count: 0 })
    }

    pub fn read(&mut self, mut bytes: &[u8]) -> Result<(), Status> {
        while let Some(&byte) = bytes.first() {
            let skipped = self.skip_to.saturating_sub(self.position).min(bytes.len() as u64);
            self.position += skipped.max(1);
            bytes = &bytes[skipped.max(1) as usize..];
            if skipped == 0 {
                let (bits, shift) = self.varint;
                let bits = bits | u64::from(byte & 0x7F).checked_shl(shift).ok_or_else(malformed)?;
                self.varint = if byte < 0x80 { self.take(bits).map(|()| (0, 0))? } else { (bits, shift + 7) };
            }
        }
        Ok(())
    }

    fn take(&mut self, varint: u64) -> Result<(), Status> {
        self.open.retain(|(_, end)| self.position <= *end);
        let &(message, message_end) = self.open.last().ok_or_else(malformed)?;
        match std::mem::replace(&mut self.next, Varint::Key) {
            Varint::Key => {
                self.count += 1;
                match varint & 7 {
                    0 => self.next = Varint::Value,
                    1 => self.skip_to = self.position + 8,
                    2 => self.next = Varint::Length { field: varint >> 3 },
                    5 => self.skip_to = self.position + 4,
                    _ => return Err(malformed()),
                }
            }
            Varint::Value => {}
            Varint::Length { field } => {
                let end = self.position.checked_add(varint).filter(|&end| end <= message_end).ok_or_else(malformed)?;
                match message.field(field) {
                    Some(_) if self.open.len() == DEEPEST => return Err(malformed()),
                    Some(inner) => self.open.push((inner, end)),
                    None => self.skip_to = end,
                }
            }
        }
        if self.count > MESSAGE_FIELDS {
            let message =
                format!("a request may have at most {MESSAGE_FIELDS} fields, counting the items of its lists");
            return Err(Status::out_of_range(message));
        }
        Ok(())
    }
}

fn malformed() -> Status {
    Status::invalid_argument("the request is not a valid protobuf message")
}
