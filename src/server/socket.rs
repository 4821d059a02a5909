//! A client's socket, which fails once the client has read nothing for too long, and records when it was last in use.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

/// Whether a connection waits for its client or for the server.
pub struct Activity(Mutex<State>);

struct State {
    /// When bytes last moved, in either direction.
    last_transfer: Instant,
    /// The requests that have been accepted, and not yet answered in full.
    requests: usize,
    is_write_blocked: bool,
}

/// Marks a connection as having a request in progress, until it is dropped.
pub struct Busy(Arc<Activity>);

impl Activity {
    pub fn busy(self: Arc<Self>) -> Busy {
        self.0.lock().requests += 1;
        Busy(self)
    }

    /// How long it has waited for its client to send or to read. `None` if the client is waiting for the server.
    pub fn idle_time(&self) -> Option<Duration> {
        let state = self.0.lock();
        (state.requests == 0 || state.is_write_blocked).then(|| state.last_transfer.elapsed())
    }

    pub fn is_busy(&self) -> bool {
        self.0.lock().requests > 0
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.requests -= 1;
        state.last_transfer = Instant::now();
    }
}

pub struct Socket {
    stream: TcpStream,
    pub activity: Arc<Activity>,
    write_timeout: Duration,
    /// Set while a write is blocked.
    deadline: Option<Pin<Box<Sleep>>>,
}

impl Socket {
    pub fn new(stream: TcpStream, write_timeout: Duration) -> Self {
        stream.set_nodelay(true).ok();
        let state = State { last_transfer: Instant::now(), requests: 0, is_write_blocked: false };
        Self { stream, activity: Arc::new(Activity(Mutex::new(state))), write_timeout, deadline: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(context, buffer));
        self.activity.0.lock().last_transfer = Instant::now();
        Poll::Ready(read)
    }
}

impl AsyncWrite for Socket {
    fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context, bytes: &[IoSlice]) -> Poll<io::Result<usize>> {
        let Self { stream, activity, write_timeout, deadline } = self.get_mut();
        let written = match Pin::new(&mut *stream).poll_write_vectored(context, bytes) {
            Poll::Ready(written) => written,
            Poll::Pending => {
                activity.0.lock().is_write_blocked = true;
                ready!(deadline.get_or_insert_with(|| Box::pin(sleep(*write_timeout))).as_mut().poll(context));
                // The kernel reports room only once much of its buffer is free, which a slow reader may not have
                // reached. A direct write tells that reader from one that has stopped.
                SockRef::from(&*stream).send_vectored(bytes).map_err(|_| ErrorKind::TimedOut.into())
            }
        };
        *deadline = None;
        let mut state = activity.0.lock();
        state.is_write_blocked = false;
        state.last_transfer = Instant::now();
        Poll::Ready(written)
    }

    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
