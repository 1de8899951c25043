//! That requests to an intercepted host do not hold each other up, and end with their client.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::server::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_rustls::client::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::namespace::patience;
use crate::profile::Site;

/// More than all the windows and buffers on the way.
const LARGE: usize = 3 << 20;
static PIECE: [u8; 16 << 10] = [b'x'; 16 << 10];

/// Tells the test when the server lets go of a request.
struct Open(mpsc::UnboundedSender<&'static str>);

impl Drop for Open {
    fn drop(&mut self) {
        let _ = self.0.send("closed");
    }
}

/// A body that has `left` more bytes, and then ends or falls silent.
#[derive(Default)]
struct Filler {
    left: usize,
    stays_open: bool,
    _open: Option<Open>,
}

impl Filler {
    fn of(len: usize) -> Self {
        Self { left: len, ..Self::default() }
    }

    fn unfinished() -> Self {
        Self { stays_open: true, ..Self::of(1) }
    }
}

impl Body for Filler {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let len = self.left.min(PIECE.len());
        self.left -= len;
        match len {
            0 if self.stays_open => Poll::Pending,
            0 => Poll::Ready(None),
            _ => Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(&PIECE[..len]))))),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0 && !self.stays_open
    }
}

async fn respond(request: Request<Incoming>, open: Open) -> hyper::Result<Response<Filler>> {
    let _ = open.0.send("arrived");
    let body = match request.uri().path() {
        "/silent" => std::future::pending().await,
        "/events" => Filler::unfinished(),
        "/endless" => Filler::of(usize::MAX),
        "/large" => Filler::of(LARGE),
        _ => Filler::of(request.collect().await?.to_bytes().len()),
    };
    Ok(Response::new(Filler { _open: Some(open), ..body }))
}

/// A firewall in front of a server that answers with [`respond`].
struct Scene {
    site: Site,
    events: mpsc::UnboundedReceiver<&'static str>,
}

impl Scene {
    /// The server speaks `protocol`. `half_close` says whether it answers a client that has sent a FIN.
    fn new(protocol: &'static str, half_close: bool) -> Self {
        let (site, listener, mut config) = Site::listen();
        config.alpn_protocols = vec![protocol.into()];
        listener.set_nonblocking(true).unwrap();
        let listener = TcpListener::from_std(listener).unwrap();
        let (acceptor, (sender, events)) =
            (TlsAcceptor::from(Arc::new(config)), mpsc::unbounded_channel());
        let service = hyper::service::service_fn(move |it| respond(it, Open(sender.clone())));
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let stream = TokioIo::new(acceptor.accept(socket).await.unwrap());
                if protocol == "h2" {
                    let mut builder = http2::Builder::new(TokioExecutor::new());
                    builder.initial_stream_window_size(1 << 16);
                    builder.initial_connection_window_size(1 << 30);
                    tokio::spawn(builder.serve_connection(stream, service.clone()));
                } else {
                    let mut builder = http1::Builder::new();
                    builder.half_close(half_close);
                    tokio::spawn(builder.serve_connection(stream, service.clone()));
                }
            }
        });
        Self { site, events }
    }

    async fn connect(&self, protocol: &str) -> TlsStream<UnixStream> {
        let mut config = (*self.site.client).clone();
        config.alpn_protocols = vec![protocol.into()];
        let socket = UnixStream::from_std(self.site.dial()).unwrap();
        let connector = TlsConnector::from(Arc::new(config));
        connector.connect("api.test".try_into().unwrap(), socket).await.unwrap()
    }

    /// Aborting the task closes the connection.
    async fn connect_http2(&self) -> (SendRequest<Filler>, JoinHandle<()>) {
        let (near, mut far) = tokio::io::duplex(1 << 16);
        let mut stream = self.connect("h2").await;
        let wire = async move { drop(tokio::io::copy_bidirectional(&mut far, &mut stream).await) };
        let wire = tokio::spawn(wire);
        let mut builder = Builder::new(TokioExecutor::new());
        builder.initial_stream_window_size(1 << 16).initial_connection_window_size(1 << 30);
        let (sender, connection) = builder.handshake(TokioIo::new(near)).await.unwrap();
        tokio::spawn(connection);
        (sender, wire)
    }

    async fn expect(&mut self, event: &str, subject: &str) {
        assert_eq!(soon(subject, self.events.recv()).await, Some(event), "{subject}");
    }
}

async fn soon<T>(subject: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(patience(), future).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting: {subject}"))
}

fn post(path: &str, body: Filler) -> Request<Filler> {
    Request::post(format!("https://api.test{path}")).body(body).unwrap()
}

async fn body_len(client: &mut SendRequest<Filler>, request: Request<Filler>) -> usize {
    let response = client.send_request(request).await.unwrap();
    response.collect().await.unwrap().to_bytes().len()
}

#[tokio::test]
async fn unread_downloads_do_not_stall_another() {
    for protocol in ["h2", "http/1.1"] {
        let scene = Scene::new(protocol, false);
        let (mut client, _wire) = scene.connect_http2().await;
        let mut unread = Vec::new();
        // The last of these find the large windows taken.
        for count in [8, 32] {
            for _ in 0..count {
                let response = client.send_request(post("/endless", Filler::default()));
                unread.push(soon(protocol, response).await.unwrap());
            }
            let download = body_len(&mut client, post("/large", Filler::default()));
            assert_eq!(soon(protocol, download).await, LARGE);
        }
    }
}

#[tokio::test]
async fn unread_uploads_do_not_stall_another() {
    let scene = Scene::new("h2", false);
    let (mut client, _wire) = scene.connect_http2().await;
    let stalled = |_| client.send_request(post("/silent", Filler::of(usize::MAX)));
    let _unread: Vec<_> = (0..16).map(stalled).collect();
    let upload = body_len(&mut client, post("/echo", Filler::of(LARGE)));
    assert_eq!(soon("the upload", upload).await, LARGE);
}

#[tokio::test]
async fn streams_past_the_limit_are_refused_until_others_end() {
    let mut scene = Scene::new("h2", false);
    let mut held = Vec::new();
    for _ in 0..8 {
        let (mut client, _wire) = scene.connect_http2().await;
        for _ in 0..64 {
            held.push(client.send_request(post("/silent", Filler::default())));
            scene.expect("arrived", "a stream within the limit").await;
        }
    }
    let (mut client, _wire) = scene.connect_http2().await;
    let mut status =
        async || client.send_request(post("/echo", Filler::default())).await.unwrap().status();
    assert_eq!(status().await, 503);
    held.pop();
    scene.expect("closed", "the dropped stream").await;
    assert_eq!(status().await, 200);
}

#[tokio::test]
async fn an_abandoned_http1_request_ends_at_the_server() {
    let mut scene = Scene::new("http/1.1", false);
    for (path, len) in [("/silent", 0), ("/events", 0), ("/endless", 0), ("/echo", 9)] {
        let mut stream = scene.connect("http/1.1").await;
        let head =
            format!("POST {path} HTTP/1.1\r\nHost: api.test\r\nContent-Length: {len}\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        scene.expect("arrived", path).await;
        if matches!(path, "/events" | "/endless") {
            stream.read_u8().await.unwrap();
        }
        // A guest that closes its socket sends only a FIN, until something more is sent to it.
        stream.get_mut().0.shutdown().await.unwrap();
        let _half_open = (path != "/endless").then_some(stream);
        scene.expect("closed", path).await;
    }
}

#[tokio::test]
async fn a_client_that_has_only_finished_sending_gets_its_answers() {
    let scene = Scene::new("http/1.1", true);
    let mut stream = scene.connect("http/1.1").await;
    let request = "POST /echo HTTP/1.1\r\nHost: api.test\r\nContent-Length: 5\r\n\r\nhello";
    stream.write_all(request.repeat(2).as_bytes()).await.unwrap();
    stream.shutdown().await.unwrap();
    let mut answers = String::new();
    soon("the answers", stream.read_to_string(&mut answers)).await.unwrap();
    assert_eq!(answers.matches("xxxxx").count(), 2, "{answers}");
}

#[tokio::test]
async fn an_abandoned_http2_request_ends_at_the_server() {
    for (protocol, closes) in [("h2", false), ("h2", true), ("http/1.1", false), ("http/1.1", true)]
    {
        let mut scene = Scene::new(protocol, false);
        for path in ["/silent", "/events", "/endless", "/echo"] {
            let subject = format!("{path} from an {protocol} server; connection closed: {closes}");
            let (mut client, wire) = scene.connect_http2().await;
            let body = if path == "/echo" { Filler::unfinished() } else { Filler::default() };
            let mut pending = Box::pin(client.send_request(post(path, body)));
            scene.expect("arrived", &subject).await;
            let has_head = matches!(path, "/events" | "/endless");
            let response = if has_head { Some(pending.as_mut().await.unwrap()) } else { None };
            let _kept = closes.then_some((pending, response)).inspect(|_| wire.abort());
            scene.expect("closed", &subject).await;
        }
    }
}
