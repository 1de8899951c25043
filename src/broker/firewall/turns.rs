//! Asks for a snapshot when the guest asks a model, and holds the answer back until that is taken.

use std::io;
use std::os::unix::net as blocking;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::control::{self, FirewallReply};
use super::dialer::Stream;

/// An answer waits no longer than this, as when a slow command has locked the container.
const MAX_HOLD: Duration = Duration::from_secs(30);
/// Less than any request to a model, and more than the pings and acknowledgements of HTTP/2 and
/// WebSockets.
const MIN_REQUEST_LEN: usize = 100;

/// Ends when an answer may go to the guest.
type Hold = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The broker's end of the snapshotter's socket. It has one question open at a time, and all the
/// requests that come meanwhile share the next.
#[derive(Clone)]
pub struct TurnSignal {
    /// How many requests there have been.
    asked: watch::Sender<u64>,
    /// How many of them came before the latest snapshot began.
    served: watch::Receiver<u64>,
}

impl TurnSignal {
    /// To be called on the inspector's thread.
    pub fn start(snapshotter: blocking::UnixStream) -> Result<Self> {
        snapshotter.set_nonblocking(true)?;
        let snapshotter = UnixStream::from_std(snapshotter)?;
        let ((asked, questions), (answers, served)) = (watch::channel(0), watch::channel(0));
        tokio::spawn(async move {
            if let Err(error) = relay(snapshotter, questions, answers).await {
                log::debug!(target: "network", "turns: the snapshotter has ended: {error}");
            }
        });
        Ok(Self { asked, served })
    }

    /// Asks at once for a snapshot of the files as they are from now on.
    pub fn ask(&self) -> Hold {
        self.asked.send_modify(|count| *count += 1);
        let (own, mut served) = (*self.asked.borrow(), self.served.clone());
        Box::pin(async move {
            if tokio::time::timeout(MAX_HOLD, served.wait_for(|&it| it >= own)).await.is_err() {
                log::debug!(target: "network", "turns: passing on an answer before its snapshot");
            }
        })
    }

    /// For a connection to a model whose requests cannot be told apart, since they are encrypted or
    /// are messages on a WebSocket. Whatever the guest sends counts as one, unless it is very short.
    pub fn watch(&self, guest: Stream) -> Stream {
        Box::new(WatchedGuest { guest, signal: self.clone(), sent: 0, hold: None })
    }
}

async fn relay(
    mut snapshotter: UnixStream,
    mut asked: watch::Receiver<u64>,
    served: watch::Sender<u64>,
) -> Result<()> {
    while asked.changed().await.is_ok() {
        let count = *asked.borrow_and_update();
        snapshotter.write_u8(0).await?;
        match control::receive::<FirewallReply<()>>(&mut snapshotter).await? {
            Ok(()) => log::debug!(target: "network", "turns: the files are saved"),
            Err(reason) => log::debug!(target: "network", "turns: the snapshot failed: {reason}"),
        }
        served.send_replace(count);
    }
    Ok(())
}

/// The guest's end of a connection, to which nothing is written while a snapshot is due.
struct WatchedGuest {
    guest: Stream,
    signal: TurnSignal,
    /// What the guest has sent since it was last answered, or a snapshot was last asked for.
    sent: usize,
    hold: Option<Hold>,
}

impl AsyncRead for WatchedGuest {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.guest).poll_read(cx, buffer))?;
        self.sent += buffer.filled().len() - before;
        if self.sent >= MIN_REQUEST_LEN {
            let hold = self.signal.ask();
            self.sent = 0;
            // A write may be waiting for the hold that this one replaces.
            if self.hold.replace(hold).is_some() {
                cx.waker().wake_by_ref();
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WatchedGuest {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Some(hold) = &mut self.hold {
            ready!(hold.as_mut().poll(cx));
        }
        (self.hold, self.sent) = (None, 0);
        Pin::new(&mut self.guest).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.guest).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::task::Waker;

    use agentvm_sys::socket;
    use tokio::io::AsyncReadExt;

    use super::*;

    /// Runs `test` with a signal and the snapshotter's end of its socket.
    fn with_signal(test: impl AsyncFnOnce(TurnSignal, blocking::UnixStream)) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (ours, theirs) = blocking::UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        runtime.block_on(async { test(TurnSignal::start(ours).unwrap(), theirs).await });
    }

    /// Waits until some have come, and counts them.
    async fn questions(mut snapshotter: &blocking::UnixStream) -> usize {
        loop {
            match snapshotter.read(&mut [0; 64]) {
                Ok(count) => return count,
                Err(_) => tokio::task::yield_now().await,
            }
        }
    }

    fn answer(snapshotter: &blocking::UnixStream) {
        socket::send(snapshotter, &FirewallReply::Ok(())).unwrap();
    }

    fn is_held(future: impl Future) -> bool {
        std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    #[test]
    fn a_flood_shares_one_snapshot_but_none_that_began_before_it() {
        with_signal(async |signal, snapshotter| {
            let first = signal.ask();
            assert_eq!(questions(&snapshotter).await, 1);
            let mut flood: Vec<_> = (0..10_000).map(|_| signal.ask()).collect();
            answer(&snapshotter);
            first.await;
            assert_eq!(questions(&snapshotter).await, 1);
            assert!(is_held(&mut flood[0]));
            answer(&snapshotter);
            for hold in flood {
                hold.await;
            }
            assert!((&snapshotter).read(&mut [0]).is_err());

            drop(snapshotter);
            tokio::time::timeout(MAX_HOLD / 2, signal.ask()).await.unwrap();
        });
    }

    #[test]
    fn an_answer_waits_for_its_snapshot_and_a_ping_for_none() {
        with_signal(async |signal, snapshotter| {
            let (mut guest, ours) = tokio::io::duplex(1024);
            let mut ours = signal.watch(Box::new(ours));
            for _ in 0..10 {
                guest.write_all(&[0; 40]).await.unwrap();
                ours.read_exact(&mut [0; 40]).await.unwrap();
                assert!(!is_held(ours.write_all(b"pong")));
            }
            guest.write_all(&[0; MIN_REQUEST_LEN]).await.unwrap();
            ours.read_exact(&mut [0; MIN_REQUEST_LEN]).await.unwrap();
            assert_eq!(questions(&snapshotter).await, 1);
            assert!(is_held(ours.write_all(b"rm -rf")));
            answer(&snapshotter);
            ours.write_all(b"rm -rf").await.unwrap();
        });
    }
}
