//! A client's socket as hyper sees it. It keeps hyper's buffers within the connection's permit, and gives up on a
//! client that has stalled.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::rt::{Sleep, Timer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Instant;

use crate::admission::{Admission, Permit, PermitKind};
use crate::support::lock;

/// What hyper takes for a connection whose heads fit in one read: a buffer for each way, and its state.
pub const CONNECTION_BYTES: usize = 24 << 10;

/// Bytes in one read. hyper's buffer starts at 8 KiB, and doubles whenever a read fills it.
const READ_BYTES: usize = (8 << 10) - 1;

/// The answer to a long head that has no room. Its route is unknown, so it has no dialect.
const NO_ROOM: &[u8] =
    b"HTTP/1.1 429 Too Many Requests\r\nretry-after: 1\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";

/// How long one client is waited for. It is also hyper's timer, which hyper sets whenever it begins to wait for a head.
#[derive(Clone)]
pub struct Patience {
    admission: Arc<Admission>,
    longest: Duration,
    /// The bytes read so far of the head that is awaited, if one is.
    head: Arc<Mutex<Option<usize>>>,
}

impl Patience {
    pub fn new(admission: Arc<Admission>, longest: Duration) -> Self {
        Self { admission, longest, head: Arc::default() }
    }

    /// What is read next is a body, which has a permit of its own.
    pub fn end_head(&self) {
        *lock(&self.head) = None;
    }

    fn stall_timeout(&self, holds: PermitKind) -> Pin<Box<dyn Sleep>> {
        Box::pin(GiveUp(Box::pin(self.admission.clone().stall_timeout(holds, Instant::now(), self.longest))))
    }
}

impl Timer for Patience {
    fn sleep(&self, _: Duration) -> Pin<Box<dyn Sleep>> {
        *lock(&self.head) = Some(0);
        self.stall_timeout(PermitKind::Connection)
    }

    fn sleep_until(&self, _: std::time::Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(self.longest)
    }
}

struct GiveUp(Pin<Box<dyn Future<Output = ()> + Send + Sync>>);

impl Future for GiveUp {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}

impl Sleep for GiveUp {}

pub struct Socket<'a> {
    stream: &'a mut TcpStream,
    buffers: Permit,
    patience: Patience,
    /// Set while the client takes nothing.
    stalled: Option<Pin<Box<dyn Sleep>>>,
}

impl<'a> Socket<'a> {
    /// `buffers` has [`CONNECTION_BYTES`].
    pub fn new(stream: &'a mut TcpStream, buffers: Permit, patience: Patience) -> Self {
        Self { stream, buffers, patience, stalled: None }
    }
}

impl AsyncRead for Socket<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let head = *lock(&self.patience.head);
        // The buffer doubles to hold a long head, and stays that large.
        let needed = CONNECTION_BYTES + 2 * head.filter(|&bytes| bytes >= READ_BYTES).unwrap_or(0);
        if needed > self.buffers.bytes() && self.buffers.try_resize(needed).is_err() {
            let _ = self.stream.try_write(NO_ROOM);
            return Poll::Ready(Err(io::ErrorKind::OutOfMemory.into()));
        }
        let mut part = ReadBuf::new(into.initialize_unfilled_to(into.remaining().min(READ_BYTES)));
        ready!(Pin::new(&mut *self.stream).poll_read(context, &mut part))?;
        let read = part.filled().len();
        into.advance(read);
        *lock(&self.patience.head) = head.map(|before| before + read);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, patience, stalled, .. } = &mut *self;
        if let Poll::Ready(written) = Pin::new(stream).poll_write_vectored(context, slices) {
            *stalled = None;
            return Poll::Ready(written);
        }
        ready!(stalled.get_or_insert_with(|| patience.stall_timeout(PermitKind::Request)).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    /// Otherwise hyper copies each response into a buffer that never shrinks.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}
