//! The stream as h2 is given it.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{authority::Mender, listener::Stream};

/// It does not offer vectored writes. Given those, h2 makes a system call for every message of 256 bytes or more,
/// which every denial is; without them, it copies messages of up to 1 KiB into its buffer.
pub struct Socket {
    stream: Box<dyn Stream>,
    mender: Mender,
    /// Bytes that may still be read in this turn. Left alone, h2 reads all that has arrived before it gives up one call.
    /// Whoever sets it sees to it that the task is woken for its next turn.
    ration: Arc<AtomicUsize>,
}

impl Socket {
    pub fn new(stream: Box<dyn Stream>, ration: Arc<AtomicUsize>) -> Self {
        Self { stream, mender: Mender::new(), ration }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let Self { stream, mender, ration } = &mut *self;
        let (left, room) = (ration.load(Relaxed), buffer.remaining());
        if left == 0 {
            return Poll::Pending;
        }
        ready!(mender.poll_read(Pin::new(stream), context, buffer))?;
        ration.store(left.saturating_sub(room - buffer.remaining()), Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
