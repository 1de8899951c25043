//! Makes the inspector's own connections: to a server, or to it through the profile's proxy.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context as TaskContext, Poll, ready};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::Empty;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper_util::rt::TokioIo;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::allowed::AllowedConnection;
use super::attempt::Attempt;
use super::crypto;
use super::dns::Resolver;
use super::evaluator::RuleEvaluator;
use crate::broker::sockets;
use crate::policy::{Host, Proxy};

const MAX_CONNECTIONS: usize = 2048;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 4;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The guest's own probes end at the broker.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// Any asynchronous byte stream that can be both read and written.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
/// A connection of any kind: plain, TLS or tunnelled.
pub type Stream = Box<dyn Duplex>;

/// Connects to the hosts that the rules have allowed, directly or through the proxy, and speaks TLS
/// to them.
pub struct Dialer {
    evaluator: Arc<RuleEvaluator>,
    resolver: Arc<Resolver>,
    http1: TlsConnector,
    /// Offers both.
    http2: TlsConnector,
    room: Arc<Semaphore>,
}

impl Dialer {
    pub fn new(
        evaluator: Arc<RuleEvaluator>,
        resolver: Arc<Resolver>,
        certificates: Vec<CertificateDer<'static>>,
    ) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        let builder = ClientConfig::builder_with_provider(crypto::provider())
            .with_safe_default_protocol_versions()?;
        let config = builder.with_root_certificates(roots).with_no_client_auth();
        let offering = |protocols: &[&str]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self {
            evaluator,
            resolver,
            http1: offering(&["http/1.1"]),
            http2: offering(&["h2", "http/1.1"]),
            room: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        })
    }

    /// Verifies that `server` is `host`. Also says whether it has chosen HTTP/2.
    pub async fn secure(
        &self,
        server: Stream,
        host: &Host,
        offer_http2: bool,
    ) -> Result<(Stream, bool)> {
        let connector = if offer_http2 { &self.http2 } else { &self.http1 };
        let handshake = connector.connect(ServerName::try_from(host.to_string())?, server);
        let server = timeout(HANDSHAKE_TIMEOUT, handshake).await?.map_err(|error| {
            let is_unknown_issuer = error.to_string().contains("UnknownIssuer");
            anyhow!(
                "{error}{}",
                if is_unknown_issuer { "; name its CA in the profile's ca_file" } else { "" }
            )
        })?;
        let is_http2 = server.get_ref().1.alpn_protocol() == Some(b"h2");
        let (reader, writer) = tokio::io::split(server);
        Ok((Box::new(tokio::io::join(EofTolerant(reader), writer)), is_http2))
    }

    /// A stream to the host of an attempt that has been allowed. `is_inspected` says that each
    /// request on it will be evaluated.
    pub async fn dial(&self, attempt: &Attempt, is_inspected: bool) -> Result<Stream> {
        let first_hop = self.dial_first_hop(attempt, is_inspected).await?;
        let Some(proxy) = self.evaluator.proxy_for(attempt) else { return Ok(first_hop) };
        timeout(HANDSHAKE_TIMEOUT, ask_for_tunnel(first_hop, proxy, attempt)).await?
    }

    /// To the proxy if there is one for this host, and otherwise to the host.
    pub async fn dial_first_hop(&self, attempt: &Attempt, is_inspected: bool) -> Result<Stream> {
        let permit = Arc::clone(&self.room).try_acquire_owned();
        let permit = permit.ok().context("the sandbox has too many connections")?;
        let allowed = AllowedConnection::new(&self.evaluator, attempt, is_inspected)?;
        let proxy = self.evaluator.proxy_for(attempt);
        let socket = match proxy {
            Some(proxy) => self.connect_to_proxy(proxy).await.context("connect to the proxy")?,
            None => self.connect_to_host(attempt).await?,
        };
        let stream: Stream = Box::new(CountedSocket { socket, allowed, _permit: permit });
        match proxy.filter(|proxy| proxy.is_encrypted) {
            Some(proxy) => Ok(self.secure(stream, &proxy.host, false).await?.0),
            None => Ok(stream),
        }
    }

    /// The guest has seen its connection succeed, so it is for us to try the name's other
    /// addresses. Each is checked just before it is dialed.
    async fn connect_to_host(&self, attempt: &Attempt) -> Result<TcpStream> {
        let error = match connect(attempt.peer).await {
            Ok(socket) => return Ok(socket),
            Err(error) => error,
        };
        let Some(name) = self.evaluator.name_to_look_up(attempt) else {
            return Err(error);
        };
        let others = self.resolver.addresses(name).await.into_iter();
        for address in others.filter(|&address| address != attempt.peer.ip()).take(MAX_ADDRESSES) {
            let other = Attempt { peer: (address, attempt.peer.port()).into(), ..attempt.clone() };
            if self.evaluator.evaluate(&other).passes()
                && let Ok(socket) = connect(other.peer).await
            {
                return Ok(socket);
            }
        }
        Err(error)
    }

    async fn connect_to_proxy(&self, proxy: &Proxy) -> Result<TcpStream> {
        log::trace!(
            target: "network",
            "inspector: connecting to the proxy {} port {}",
            proxy.host,
            proxy.port,
        );
        let addresses = match &proxy.host {
            Host::Name(name) => self.resolver.real_addresses(name).await,
            &Host::Address(address) => vec![address],
        };
        let mut outcome = Err(anyhow!("{} has no address", proxy.host));
        for address in addresses.into_iter().take(MAX_ADDRESSES) {
            outcome = connect((address, proxy.port).into()).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

async fn connect(peer: SocketAddr) -> Result<TcpStream> {
    let connected =
        async { anyhow::Ok(timeout(CONNECT_TIMEOUT, TcpStream::connect(peer)).await??) };
    let socket = connected.await.inspect_err(|error| {
        log::debug!(target: "network", "inspector {peer}: cannot connect: {error}");
    })?;
    log::trace!(target: "network", "inspector {peer}: connected");
    socket.set_nodelay(true)?;
    sockets::keep_alive(&socket, KEEP_ALIVE)?;
    Ok(socket)
}

async fn ask_for_tunnel(stream: Stream, proxy: &Proxy, attempt: &Attempt) -> Result<Stream> {
    let place = format!("{}:{}", attempt.host().bracketed(), attempt.peer.port());
    let mut request = hyper::Request::connect(&place).header(HOST, &place);
    if let Some(authorization) = &proxy.authorization {
        request = request.header(PROXY_AUTHORIZATION, authorization);
    }
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        builder.title_case_headers(true).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let response = sender.send_request(request.body(Empty::<bytes::Bytes>::new())?).await?;
    log::trace!(
        target: "network", "inspector: the proxy answered {} for {place}", response.status()
    );
    ensure!(response.status().is_success(), "the proxy answered {}", response.status());
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
}

/// Reads a TLS stream, and takes a close without `close_notify` for an ordinary end. Many servers
/// close so. Clients accept that, and leave it to HTTP to notice a body that is too short.
struct EofTolerant<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for EofTolerant<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut TaskContext<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match ready!(Pin::new(&mut self.0).poll_read(cx, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            read => Poll::Ready(read),
        }
    }
}

/// A TCP socket that counts its bytes, and passes none once the rules no longer allow it.
struct CountedSocket {
    socket: TcpStream,
    allowed: AllowedConnection,
    _permit: OwnedSemaphorePermit,
}

impl CountedSocket {
    fn check(&mut self) -> io::Result<()> {
        if self.allowed.is_revoked() {
            Err(io::Error::other("the rules no longer allow this connection"))
        } else {
            Ok(())
        }
    }
}

impl AsyncRead for CountedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut TaskContext<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.check()?;
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        self.allowed.counter.add(0, buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for CountedSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut TaskContext<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut TaskContext<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.check()?;
        let len = ready!(Pin::new(&mut self.socket).poll_write_vectored(cx, parts))?;
        self.allowed.counter.add(len, 0);
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut TaskContext<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut TaskContext<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
