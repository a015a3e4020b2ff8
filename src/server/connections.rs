//! Accepts connections, and limits their number and how slow they may be.

use std::io::{self, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{Sleep, sleep, timeout};

use super::options::ServerOptions;

const MAX_CONNECTIONS: usize = 1000;
const MAX_HEADER_BYTES: usize = 64 << 10;
const TOO_MANY: &[u8] = b"HTTP/1.1 503 Service Unavailable\r\n\
    retry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

/// Serves until the sender of `stop` is dropped, and then waits for the requests in flight.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    options: &ServerOptions,
    mut stop: oneshot::Receiver<()>,
) {
    let open = GracefulShutdown::new();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(options.client_timeout);
    http.max_header_size(MAX_HEADER_BYTES);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = &mut stop => break,
        };
        let Ok((socket, _)) = accepted else {
            // Usually there is no file descriptor left, until another connection closes.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        if open.count() >= MAX_CONNECTIONS {
            socket.into_std().and_then(|mut socket| socket.write_all(TOO_MANY)).ok();
            continue;
        }
        // A token should not wait for the next one to fill a packet.
        socket.set_nodelay(true).ok();
        let socket = TimedWrites { socket, limit: options.client_timeout, deadline: None };
        let service = TowerToHyperService::new(router.clone());
        tokio::spawn(open.watch(http.serve_connection(TokioIo::new(socket), service)));
    }
    drop(listener);
    if timeout(options.drain_timeout, open.shutdown()).await.is_err() {
        tracing::warn!("requests still in flight after {:?} were cut off", options.drain_timeout);
    }
}

/// A socket whose writes fail once the client has read nothing for `limit`.
struct TimedWrites {
    socket: TcpStream,
    limit: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for TimedWrites {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for TimedWrites {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, limit, deadline } = &mut *self;
        if let Poll::Ready(written) = Pin::new(socket).poll_write(context, bytes) {
            *deadline = None;
            return Poll::Ready(written);
        }
        ready!(deadline.get_or_insert_with(|| Box::pin(sleep(*limit))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
