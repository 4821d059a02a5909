//! Accepts connections, and keeps their number within a limit by closing the one that has been idle the longest.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::socket::{Activity, Socket};
use crate::system::rlimit;

/// Connections beyond those of the requests that may run and wait.
const SPARE_CONNECTIONS: usize = 512;
/// File descriptors that are left for the listener, the standard streams and the model's files.
const OTHER_FILES: usize = 24;
/// Bounds a request's headers, and what a connection holds of an answer that the kernel has not yet taken.
const BUFFER_BYTES: usize = 64 << 10;
/// A connection that has been quiet for less than this may be about to send its request.
const LEAST_IDLE_TIME: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_millis(5);

/// How many connections may be open, and how many of them may have a request that runs or waits. The second is less,
/// so that there is always room to answer `/health`, or to say that the queue is full.
pub fn limits(requests: usize) -> (usize, usize) {
    let files = rlimit::open_files().map_or(usize::MAX, |files| files.saturating_sub(OTHER_FILES).max(2));
    let connections = files.min(requests + SPARE_CONNECTIONS);
    (connections, requests.min(connections - connections.div_ceil(8).min(SPARE_CONNECTIONS)))
}

pub struct Connections {
    router: Router,
    limit: usize,
    write_timeout: Duration,
    open: Vec<(Arc<Activity>, JoinHandle<()>)>,
    stopping: watch::Sender<()>,
}

impl Connections {
    pub fn new(router: Router, limit: usize, write_timeout: Duration) -> Self {
        Self { router, limit, write_timeout, open: Vec::new(), stopping: watch::Sender::new(()) }
    }

    /// Never returns. Dropping the future closes the listener.
    pub async fn accept(&mut self, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    self.open.retain(|(_, task)| !task.is_finished());
                    while self.open.len() >= self.limit {
                        self.close_idlest().await;
                    }
                    self.serve(stream);
                }
                Err(why) if matches!(why.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                // The process or the system has run out of file descriptors, or of memory for sockets.
                Err(_) => self.close_idlest().await,
            }
        }
    }

    /// Closes one connection, or waits a moment if none is idle. One without a request goes before a slow reader.
    async fn close_idlest(&mut self) {
        let idle = self.open.iter().enumerate().filter_map(|(index, (activity, _))| {
            let time = activity.idle_time().filter(|&time| time >= LEAST_IDLE_TIME)?;
            Some((!activity.is_busy(), time, index))
        });
        match idle.max() {
            Some((.., index)) => {
                let (_, task) = self.open.swap_remove(index);
                task.abort();
                task.await.ok();
            }
            None => tokio::time::sleep(RETRY_AFTER).await,
        }
        self.open.retain(|(_, task)| !task.is_finished());
    }

    fn serve(&mut self, stream: TcpStream) {
        let socket = Socket::new(stream, self.write_timeout);
        let activity = Arc::clone(&socket.activity);
        let router = TowerToHyperService::new(self.router.clone());
        let for_requests = Arc::clone(&activity);
        let service = service_fn(move |mut request: hyper::Request<_>| {
            request.extensions_mut().insert(Arc::clone(&for_requests));
            router.call(request)
        });
        let mut stopping = self.stopping.subscribe();
        let task = tokio::spawn(async move {
            // One read can overshoot the buffer's size, so the headers need a limit of their own.
            let connection = http1::Builder::new()
                .max_buf_size(BUFFER_BYTES)
                .max_header_size(BUFFER_BYTES)
                .serve_connection(TokioIo::new(socket), service);
            let mut connection = pin!(connection);
            if let Either::Right(_) = select(connection.as_mut(), pin!(stopping.changed())).await {
                connection.as_mut().graceful_shutdown();
                connection.await.ok();
            }
        });
        self.open.push((activity, task));
    }

    /// Closes the idle connections, and waits for the others to finish their requests.
    pub async fn finish(self) {
        self.stopping.send_replace(());
        self.stopping.closed().await;
    }
}
