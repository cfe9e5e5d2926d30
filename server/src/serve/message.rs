//! A request's message or body, gathered within its limits.

use std::mem;

use bytes::{Bytes, BytesMut};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::api::MAX_MESSAGE_BYTES;

/// For all the large messages that an instance holds at once.
pub const MAX_LARGE_BYTES: usize = 128 << 20;
/// A message up to this size is not counted against that, so that large ones cannot crowd out ordinary calls.
const SMALL_MESSAGE_BYTES: usize = 4 << 10;

/// It names the limit.
pub struct TooLarge(pub &'static str);

/// It keeps its share of the room for large messages until it is dropped.
pub struct Message<'a> {
    bytes: Bytes,
    room: &'a Semaphore,
    share: Option<SemaphorePermit<'a>>,
}

impl<'a> Message<'a> {
    /// `room` has a permit for each byte.
    pub fn new(room: &'a Semaphore) -> Self {
        Self { bytes: Bytes::new(), room, share: None }
    }

    /// Makes room for at least this many bytes in all.
    pub fn expect(&mut self, length: usize) -> Result<(), TooLarge> {
        let held = self.share.as_ref().map_or(0, SemaphorePermit::num_permits);
        if length > MAX_MESSAGE_BYTES {
            return Err(TooLarge("a message is at most 1 MiB"));
        } else if length > SMALL_MESSAGE_BYTES.max(held) {
            let too_many = |_| TooLarge("more than 128 MiB of large messages are in flight");
            let more = self.room.try_acquire_many((length - held) as u32).map_err(too_many)?;
            match &mut self.share {
                Some(share) => share.merge(more),
                None => self.share = Some(more),
            }
        }
        Ok(())
    }

    /// Most messages come in one chunk, which is not copied. Later chunks extend one buffer in place.
    pub fn push(&mut self, chunk: Bytes) {
        if self.bytes.is_empty() {
            self.bytes = chunk;
        } else if !chunk.is_empty() {
            let mut buffer = BytesMut::from(self.take());
            buffer.extend_from_slice(&chunk);
            self.bytes = buffer.freeze();
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn take(&mut self) -> Bytes {
        mem::take(&mut self.bytes)
    }
}
