//! Passes the end of the guest's HTTP/1 connection on to the server.
//!
//! A client that has given up and one that has only finished sending look the same: both send a
//! FIN. So the server gets one too, after the request, and decides as it would without us.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;

use crate::broker::firewall::dialer::Stream;

/// Says whether the guest may still send something on one of its connections.
#[derive(Clone)]
pub struct GuestInput {
    has_ended: watch::Receiver<bool>,
    /// The number of requests that have not yet been handed whole to a server's connection.
    unsent: Arc<AtomicUsize>,
}

/// Holds back the guest's FIN until it is dropped.
pub struct UnsentRequest(Arc<AtomicUsize>);

impl Drop for UnsentRequest {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl GuestInput {
    /// `has_ended` becomes true when the guest's FIN or reset arrives.
    pub fn new(has_ended: watch::Receiver<bool>) -> Self {
        Self { has_ended, unsent: Arc::default() }
    }

    pub fn has_ended(&self) -> bool {
        *self.has_ended.borrow()
    }

    pub fn begin_request(&self) -> UnsentRequest {
        self.unsent.fetch_add(1, Ordering::Relaxed);
        UnsentRequest(Arc::clone(&self.unsent))
    }

    /// Wraps a connection to a server, so that its sending half closes when the guest's has.
    pub fn pass_end_to(&self, server: Stream) -> Stream {
        let mut has_ended = self.has_ended.clone();
        let end = async move {
            // Nobody watches a connection that has become a WebSocket, whose relay does this job.
            if has_ended.wait_for(|&has_ended| has_ended).await.is_err() {
                std::future::pending().await
            }
        };
        let state = State::Open(Box::pin(end));
        Box::new(HalfClosing { server, unsent: Arc::clone(&self.unsent), state })
    }
}

/// How far the guest's FIN has come.
enum State {
    Open(Pin<Box<dyn Future<Output = ()> + Send>>),
    Arrived,
    PassedOn,
}

/// A connection to a server that closes its sending half in a flush, which hyper does whenever it
/// is woken and has written all that it holds.
struct HalfClosing {
    server: Stream,
    unsent: Arc<AtomicUsize>,
    state: State,
}

impl AsyncRead for HalfClosing {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.server).poll_read(cx, buffer)
    }
}

impl AsyncWrite for HalfClosing {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.server).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.server).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.server.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.server).poll_flush(cx))?;
        if let State::Open(end) = &mut self.state
            && end.as_mut().poll(cx).is_ready()
        {
            self.state = State::Arrived;
        }
        if matches!(self.state, State::Arrived) && self.unsent.load(Ordering::Relaxed) == 0 {
            // If the server has closed the connection already, its answer may still be unread.
            let _ = ready!(self.poll_shutdown(cx));
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if matches!(self.state, State::PassedOn) {
            return Poll::Ready(Ok(()));
        }
        let outcome = ready!(Pin::new(&mut self.server).poll_shutdown(cx));
        self.state = State::PassedOn;
        Poll::Ready(outcome)
    }
}
