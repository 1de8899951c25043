//! One connection of the guest's, from its first bytes to a refusal, a tunnel or interception.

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
use super::dialer::Stream;
use super::http::{self, Security};
use super::inspector::Gateway;
use super::sniff::{self, Opening};
use crate::audit::TrafficKind;
use crate::policy::{Host, WEB_PORTS};

/// FTP, SSH, SMTP, POP3, IMAP, MySQL and NATS, whose servers speak first.
const GREETING_PORTS: [u16; 8] = [21, 22, 25, 110, 143, 587, 3306, 4222];
/// On other ports, a guest that is silent for this long is taken to wait for the server.
const SILENCE: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(120);
/// For a connection that only a name could still save.
const SHORT_PATIENCE: Duration = Duration::from_secs(5);
const TLS_ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
/// How much of an opening or a greeting is read at once.
const READ_LEN: usize = 2048;
const BUFFER_LEN: usize = 64 << 10;

pub async fn serve(gateway: Arc<Gateway>, mut guest: UnixStream, peer: SocketAddr) -> Result<()> {
    let judge = &gateway.judge;
    let (unnamed, verdict) = gateway.examine_unnamed(TrafficKind::Tcp, peer, None, false);
    let (mut first, mut early) = (Vec::with_capacity(READ_LEN), None);

    let silence = if GREETING_PORTS.contains(&peer.port()) { Duration::ZERO } else { SILENCE };
    if verdict.passes()
        && !WEB_PORTS.contains(&peer.port())
        && !judge.intercepts(&unnamed)
        && matches!(timeout(silence, guest.read_buf(&mut first)).await, Err(_) | Ok(Ok(0)))
    {
        judge.record(&unnamed, &verdict)?;
        let mut server = gateway.dialer.dial(&unnamed, false).await?;
        if !guest_speaks_first(&mut guest, &mut first, &mut server).await? {
            return tunnel(guest, &[], server).await;
        }
        early = Some(server);
    }

    let may_pass = judge.weigh(&unnamed).passes();
    let patience = if may_pass { PATIENCE } else { SHORT_PATIENCE };
    let opening = timeout(patience, read_opening(&mut guest, &mut first)).await;
    let (kind, claim) = match opening.ok().flatten() {
        Some(Opening::Tls(name)) => (TrafficKind::Tls, name.map(Host::Name)),
        Some(opening @ (Opening::Http1 | Opening::Http2)) => {
            drop(early);
            let (guest, is_http2) = (replay(first, guest), opening == Opening::Http2);
            return http::serve(gateway, guest, peer, Security::None, is_http2).await;
        }
        Some(Opening::Other) => match early {
            Some(server) => return tunnel(guest, &first, server).await,
            None => (TrafficKind::Tcp, None),
        },
        None if first.is_empty() && may_pass => return Ok(()),
        None if first.is_empty() => return judge.record(&unnamed, &verdict),
        None | Some(Opening::Garbled) => {
            return judge.record(&unnamed, &Verdict::refusal("its TLS or HTTP is malformed"));
        }
    };
    drop(early);

    settle(gateway, guest, first, peer, kind, claim).await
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
async fn settle(
    gateway: Arc<Gateway>,
    mut guest: UnixStream,
    first: Vec<u8>,
    peer: SocketAddr,
    kind: TrafficKind,
    claim: Option<Host>,
) -> Result<()> {
    let judge = &gateway.judge;
    let (attempt, mut verdict) = gateway.examine(kind, claim.as_ref(), peer, None).await;
    let is_intercepted = verdict.passes() && judge.intercepts(&attempt);
    if is_intercepted && kind == TrafficKind::Tls {
        let host = claim.unwrap_or(Host::Address(peer.ip()));
        return intercept(gateway, replay(first, guest), &attempt, host).await;
    }
    if is_intercepted {
        verdict = Verdict::refusal("only HTTP may go to a host with a secret or a request rule");
    }
    judge.record(&attempt, &verdict)?;
    if verdict.passes() {
        return tunnel(guest, &first, gateway.dialer.dial(&attempt, false).await?).await;
    }
    if kind == TrafficKind::Tls {
        guest.write_all(&TLS_ACCESS_DENIED).await?;
    }
    Ok(())
}

/// Answers the guest's TLS as `host`, and serves the requests inside it.
async fn intercept(
    gateway: Arc<Gateway>,
    guest: Stream,
    attempt: &Attempt,
    host: Host,
) -> Result<()> {
    let authority = gateway.authority.get().context("this sandbox has no CA")?;
    let acceptor = TlsAcceptor::from(authority.impersonate(&host)?);
    match timeout(PATIENCE, acceptor.accept(guest)).await? {
        Ok(guest) => {
            let is_http2 = guest.get_ref().1.alpn_protocol() == Some(b"h2");
            http::serve(gateway, Box::new(guest), attempt.peer, Security::Tls(host), is_http2).await
        }
        Err(error) => {
            let reason = format!("the client may not trust the sandbox's CA: {error}");
            gateway.judge.record(attempt, &Verdict::refusal(reason))
        }
    }
}

/// `None` if the connection ends first.
async fn read_opening(guest: &mut UnixStream, first: &mut Vec<u8>) -> Option<Opening> {
    loop {
        if let Some(opening) = sniff::classify(first) {
            return Some(opening);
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

async fn tunnel(mut guest: UnixStream, first: &[u8], mut server: Stream) -> Result<()> {
    server.write_all(first).await?;
    server.flush().await?;
    tokio::io::copy_bidirectional_with_sizes(&mut guest, &mut server, BUFFER_LEN, BUFFER_LEN)
        .await?;
    Ok(())
}
