//! The memory that gRPC connections tie up while they wait for their peers: unfinished calls and unread replies.
//!
//! The caps on connections and streams alone would allow ten million of those.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;

use super::worker::Services;

/// For all of an instance's connections.
const MAX_BACKLOG_BYTES: usize = 128 << 20;
/// What a stream takes while it waits: its task, h2's state, and a message that is not large.
pub const WAITING_CALL_BYTES: usize = 8 << 10;
/// What h2 keeps of a stream, besides the reply that is queued on it.
const QUEUED_REPLY_BYTES: usize = 2 << 10;

/// What one connection's calls share.
pub struct Link {
    pub services: Arc<Services>,
    waiting_bytes: AtomicUsize,
    /// Running totals of replies' bytes.
    queued: AtomicUsize,
    written: AtomicUsize,
    connection: AtomicWaker,
}

impl Link {
    pub fn new(services: Arc<Services>) -> Arc<Self> {
        let [waiting_bytes, queued, written] = Default::default();
        Arc::new(Self { services, waiting_bytes, queued, written, connection: AtomicWaker::new() })
    }

    /// Counts these bytes until the guard is dropped.
    pub fn wait(&self, bytes: usize) -> Waiting<'_> {
        self.waiting_bytes.fetch_add(bytes, Relaxed);
        self.connection.wake();
        Waiting { link: self, bytes }
    }

    pub fn reply(self: Arc<Self>, bytes: Bytes) -> Reply {
        let size = QUEUED_REPLY_BYTES + bytes.len();
        self.queued.fetch_add(size, Relaxed);
        Reply { link: self, bytes, size }
    }
}

pub struct Waiting<'a> {
    link: &'a Link,
    bytes: usize,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.link.waiting_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// h2 drops it once it is written, or its stream is gone.
pub struct Reply {
    link: Arc<Link>,
    bytes: Bytes,
    size: usize,
}

impl Buf for Reply {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.link.written.fetch_add(self.size, Relaxed);
    }
}

/// A connection's share of the instance's backlog.
pub struct Share<'a> {
    link: &'a Link,
    bytes: usize,
    queued_at_last_look: usize,
}

impl<'a> Share<'a> {
    pub fn new(link: &'a Link) -> Self {
        Self { link, bytes: 0, queued_at_last_look: 0 }
    }

    /// Call it once the connection has written what it can; one that keeps up then holds nothing. It may grow only to as
    /// much as it leaves free, so that the greedy are stopped while there is still room for the rest.
    pub fn fits(&mut self, connection: &Waker) -> bool {
        let Link { services, waiting_bytes, queued, written, .. } = self.link;
        self.link.connection.register(connection);
        let bytes = waiting_bytes.load(Relaxed) + queued.load(Relaxed).wrapping_sub(written.load(Relaxed));
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes > before {
            let total = services.backlog_bytes.fetch_add(bytes - before, Relaxed) + (bytes - before);
            return total + bytes <= MAX_BACKLOG_BYTES;
        } else if bytes < before {
            services.backlog_bytes.fetch_sub(before - bytes, Relaxed);
        }
        true
    }

    /// Whether the peer has taken as much as was queued for it when this was last asked.
    pub fn has_kept_up(&mut self) -> bool {
        let due = std::mem::replace(&mut self.queued_at_last_look, self.link.queued.load(Relaxed));
        self.link.written.load(Relaxed).wrapping_sub(due).cast_signed() >= 0
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.link.services.backlog_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
