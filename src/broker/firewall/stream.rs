//! Serves one inspected connection: reads its first bytes, and then refuses, tunnels or intercepts
//! it.

use std::io::Cursor;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::attempt::{Attempt, Verdict};
use super::dialer::{Duplex, Stream};
use super::http::{self, GuestInput, Security};
use super::inspector::Inspector;
use super::sniff::{self, SniffedProtocol};
use crate::audit::TrafficKind;
use crate::policy::{Host, WEB_PORTS, is_model_host};

/// FTP, SSH, SMTP, POP3, IMAP, MySQL and NATS, whose servers speak first.
const GREETING_PORTS: [u16; 8] = [21, 22, 25, 110, 143, 587, 3306, 4222];
/// On other ports, a guest that is silent for this long is taken to wait for the server.
const SILENCE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(120);
/// For a connection that only a name could still save.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);
const TLS_ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
/// How much of the guest's first bytes, or of a server's greeting, is read at once.
const READ_LEN: usize = 2048;
const BUFFER_LEN: usize = 64 << 10;

pub async fn serve(
    inspector: Arc<Inspector>,
    mut guest: UnixStream,
    input: GuestInput,
    peer: SocketAddr,
) -> Result<()> {
    let evaluator = &inspector.evaluator;
    let (mut unnamed, mut verdict) =
        inspector.evaluate_unnamed(TrafficKind::Tcp, peer, None, false);
    let (mut first, mut early) = (Vec::with_capacity(READ_LEN), None);

    let silence = if GREETING_PORTS.contains(&peer.port()) { Duration::ZERO } else { SILENCE };
    if (verdict.passes() || evaluator.may_ask(&unnamed, &verdict))
        && !WEB_PORTS.contains(&peer.port())
        && !evaluator.intercepts(&unnamed)
        && matches!(timeout(silence, guest.read_buf(&mut first)).await, Err(_) | Ok(Ok(0)))
    {
        (unnamed, verdict) = inspector.settle(unnamed, verdict).await;
        evaluator.record(&unnamed, &verdict)?;
        if !verdict.passes() {
            return Ok(());
        }
        let mut server = inspector.dialer.dial(&unnamed, false).await?;
        if !guest_speaks_first(&mut guest, &mut first, &mut server).await? {
            return tunnel(guest, &[], server).await;
        }
        early = Some(server);
    }

    let may_pass = evaluator.evaluate(&unnamed).passes();
    // A JVM on the emulator can take many seconds to begin its handshake.
    let has_allowed_name = evaluator.evaluate(&evaluator.identify(TrafficKind::Tcp, peer)).passes();
    let time_limit = if may_pass || has_allowed_name { TIMEOUT } else { SHORT_TIMEOUT };
    let protocol = timeout(time_limit, read_protocol(&mut guest, &mut first)).await;
    let protocol = protocol.ok().flatten();
    log::trace!(target: "network", "inspector {peer}: the first bytes show {protocol:?}");
    let (kind, claim) = match protocol {
        Some(SniffedProtocol::Tls(name)) => (TrafficKind::Tls, name.map(Host::Name)),
        Some(protocol @ (SniffedProtocol::Http1 | SniffedProtocol::Http2)) => {
            drop(early);
            let (guest, is_http2) = (replay(first, guest), protocol == SniffedProtocol::Http2);
            return http::serve(inspector, guest, input, peer, Security::None, is_http2).await;
        }
        Some(SniffedProtocol::Other) => match early {
            Some(server) => return tunnel(guest, &first, server).await,
            None => (TrafficKind::Tcp, None),
        },
        None if first.is_empty() && may_pass => return Ok(()),
        None if first.is_empty() => return evaluator.record(&unnamed, &verdict),
        None | Some(SniffedProtocol::Malformed) => {
            return evaluator
                .record(&unnamed, &Verdict::refusal("the connection's TLS or HTTP is malformed"));
        }
    };
    drop(early);

    serve_non_http(inspector, guest, input, first, peer, kind, claim).await
}

/// Waits for either end to speak. The server's greeting is passed on, but the guest's bytes stay in
/// `first`, to be examined before the server gets any.
async fn guest_speaks_first(
    guest: &mut UnixStream,
    first: &mut Vec<u8>,
    server: &mut Stream,
) -> Result<bool> {
    let mut greeting = Vec::with_capacity(READ_LEN);
    tokio::select! {
        // A guest that will never speak may still be listening.
        read = guest.read_buf(first) => Ok(read? > 0),
        read = server.read_buf(&mut greeting) => {
            read?;
            guest.write_all(&greeting).await?;
            Ok(false)
        }
    }
}

/// Intercepts, tunnels or refuses a connection that is not plain HTTP.
async fn serve_non_http(
    inspector: Arc<Inspector>,
    mut guest: UnixStream,
    input: GuestInput,
    first: Vec<u8>,
    peer: SocketAddr,
    kind: TrafficKind,
    claim: Option<Host>,
) -> Result<()> {
    let evaluator = &inspector.evaluator;
    let (attempt, mut verdict) = inspector.evaluate_claim(kind, claim.as_ref(), peer, None).await;
    let is_intercepted = verdict.passes() && evaluator.intercepts(&attempt);
    if is_intercepted && kind == TrafficKind::Tls {
        let host = claim.unwrap_or(Host::Address(peer.ip()));
        return intercept(inspector, replay(first, guest), input, &attempt, host).await;
    }
    if is_intercepted {
        verdict = Verdict::refusal("only HTTP may go to a host with a secret or a request rule");
    }
    evaluator.record(&attempt, &verdict)?;
    if verdict.passes() {
        let server = inspector.dialer.dial(&attempt, false).await?;
        let is_to_model = attempt.name.as_ref().is_some_and(is_model_host);
        return match inspector.turns.as_ref().filter(|_| is_to_model) {
            Some(turns) => tunnel(turns.watch(Box::new(guest)), &first, server).await,
            None => tunnel(guest, &first, server).await,
        };
    }
    if kind == TrafficKind::Tls {
        guest.write_all(&TLS_ACCESS_DENIED).await?;
    }
    Ok(())
}

/// Answers the guest's TLS as `host`, and serves the requests inside it.
async fn intercept(
    inspector: Arc<Inspector>,
    guest: Stream,
    input: GuestInput,
    attempt: &Attempt,
    host: Host,
) -> Result<()> {
    let authority = inspector.authority.get().context("this sandbox has no CA")?;
    log::debug!(target: "network", "inspector {}: intercepting TLS for {host}", attempt.peer);
    let acceptor = TlsAcceptor::from(authority.impersonate(&host)?);
    match timeout(TIMEOUT, acceptor.accept(guest)).await? {
        Ok(guest) => {
            let is_http2 = guest.get_ref().1.alpn_protocol() == Some(b"h2");
            let (guest, security) = (Box::new(guest), Security::Tls(host));
            http::serve(inspector, guest, input, attempt.peer, security, is_http2).await
        }
        Err(error) => {
            let reason = format!("the client may not trust the sandbox's CA: {error}");
            inspector.evaluator.record(attempt, &Verdict::refusal(reason))
        }
    }
}

/// `None` if the connection ends first.
async fn read_protocol(guest: &mut UnixStream, first: &mut Vec<u8>) -> Option<SniffedProtocol> {
    loop {
        if let Some(protocol) = sniff::classify(first) {
            return Some(protocol);
        }
        first.reserve(READ_LEN);
        guest.read_buf(first).await.ok().filter(|&len| len > 0)?;
    }
}

/// The connection as it was before we read from it.
fn replay(first: Vec<u8>, guest: UnixStream) -> Stream {
    let (reader, writer) = guest.into_split();
    Box::new(tokio::io::join(Cursor::new(first).chain(reader), writer))
}

async fn tunnel(mut guest: impl Duplex, first: &[u8], mut server: Stream) -> Result<()> {
    server.write_all(first).await?;
    server.flush().await?;
    tokio::io::copy_bidirectional_with_sizes(&mut guest, &mut server, BUFFER_LEN, BUFFER_LEN)
        .await?;
    Ok(())
}
