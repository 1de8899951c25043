//! Passes on a request's body untouched.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::flow_control::StreamPermit;
use super::half_close::UnsentRequest;

const DRAINING_TIME: Duration = Duration::from_secs(5);

/// The body of a request from the guest, whose rest is read and thrown away when it is dropped. A
/// client whose upload is cut off would report that, and not the answer which says why.
pub struct RequestBody {
    body: Option<Incoming>,
    permit: StreamPermit,
    _unsent: UnsentRequest,
}

impl RequestBody {
    pub fn new(body: Incoming, permit: StreamPermit, unsent: UnsentRequest) -> Self {
        Self { body: Some(body), permit, _unsent: unsent }
    }

    pub fn permit(&self) -> &StreamPermit {
        &self.permit
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let Self { body: Some(body), permit, .. } = &mut *self else { return Poll::Ready(None) };
        Pin::new(body).poll_frame(cx).map_ok(|frame| permit.attach(frame))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream()) {
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            tokio::spawn(tokio::time::timeout(DRAINING_TIME, drain));
        }
    }
}
