//! Sizes HTTP/2's flow-control windows, so that a stream which is not read stalls no other, and
//! all of a sandbox's streams together buffer a bounded amount.
//!
//! A connection's window is too large ever to fill. What bounds the memory is the window of each
//! stream, and the number of streams.

use std::sync::Arc;

use bytes::Bytes;
use hyper::body::Frame;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub const CONNECTION_WINDOW: u32 = 1 << 30;
/// The guest is near, so it needs little.
pub const UPLOAD_WINDOW: u32 = 128 << 10;
/// What one stream may have waiting to be written, in each direction.
pub const SEND_BUFFER_LEN: usize = 32 << 10;
pub const MAX_STREAMS_PER_CONNECTION: u32 = 100;
pub const MAX_STREAMS: usize = 512;

/// A download from a distant server is slow without a large window, but only a few can have one.
const MAX_LARGE_WINDOWS: usize = 32;
const LARGE_WINDOW: u32 = 1 << 20;
const SMALL_WINDOW: u32 = 64 << 10;

/// Counts the HTTP/2 streams of one sandbox.
pub struct StreamBudget {
    streams: Arc<Semaphore>,
    large_windows: Arc<Semaphore>,
}

impl Default for StreamBudget {
    fn default() -> Self {
        Self {
            streams: Arc::new(Semaphore::new(MAX_STREAMS)),
            large_windows: Arc::new(Semaphore::new(MAX_LARGE_WINDOWS)),
        }
    }
}

impl StreamBudget {
    /// `None` at the limit. A stream that waited would hold its upload meanwhile.
    pub fn admit(&self) -> Option<StreamPermit> {
        Some(StreamPermit(Some(Arc::new(Share {
            _stream: Arc::clone(&self.streams).try_acquire_owned().ok()?,
            large_window: Arc::clone(&self.large_windows).try_acquire_owned().ok(),
        }))))
    }
}

/// One stream's part of the [`StreamBudget`].
struct Share {
    _stream: OwnedSemaphorePermit,
    large_window: Option<OwnedSemaphorePermit>,
}

/// Counts a stream against the [`StreamBudget`] until its last clone is dropped. The default counts
/// nothing, and is for HTTP/1, whose connections are counted.
#[derive(Clone, Default)]
pub struct StreamPermit(Option<Arc<Share>>);

impl StreamPermit {
    /// How far the server may run ahead of the guest.
    pub fn download_window(&self) -> u32 {
        let is_large = self.0.as_ref().is_some_and(|share| share.large_window.is_some());
        if is_large { LARGE_WINDOW } else { SMALL_WINDOW }
    }

    /// Keeps the stream counted until the frame has been written, which may be long after its body
    /// has ended.
    pub fn attach(&self, frame: Frame<Bytes>) -> Frame<Bytes> {
        let Some(share) = &self.0 else { return frame };
        frame.map_data(|data| Bytes::from_owner(CountedData { data, _share: Arc::clone(share) }))
    }
}

/// A piece of a body that keeps its stream counted.
struct CountedData {
    data: Bytes,
    _share: Arc<Share>,
}

impl AsRef<[u8]> for CountedData {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_counts_until_its_last_byte_is_written() {
        let budget = StreamBudget::default();
        let permits: Vec<_> = std::iter::from_fn(|| budget.admit()).collect();
        assert_eq!(permits.len(), MAX_STREAMS);
        assert_eq!(permits.iter().map(StreamPermit::download_window).sum::<u32>(), 62 << 20);

        let unwritten = permits[0].attach(Frame::data(Bytes::from("data")));
        drop(permits);
        let others: Vec<_> = std::iter::from_fn(|| budget.admit()).collect();
        assert_eq!(others.len(), MAX_STREAMS - 1);
        drop(unwritten);
        assert_eq!(budget.admit().unwrap().download_window(), LARGE_WINDOW);
    }
}
