//! Sends the guest's HTTP requests on to their server.

use std::sync::{Arc, Mutex};

use agentvm_sys::lock;
use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{COOKIE, HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::rt::Executor;
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;

use super::flow_control::{CONNECTION_WINDOW, SEND_BUFFER_LEN};
use super::half_close::GuestInput;
use super::request_body::RequestBody;
use crate::broker::firewall::attempt::Attempt;
use crate::broker::firewall::inspector::Inspector;
use crate::policy::{Host, Proxy};

/// The most that an HTTP/1 connection buffers, on either side.
pub const BUFFER_LEN: usize = 256 << 10;

/// The handle for sending requests on one connection to a server, in either version of HTTP.
enum Sender {
    Http1(http1::SendRequest<RequestBody>),
    /// With the window that each of its streams has.
    Http2(http2::SendRequest<RequestBody>, u32),
}

/// Runs the tasks of a [`Pool`]'s connections. Left to themselves, they would wait for ever for a
/// server that has stopped reading.
#[derive(Clone, Default)]
struct Tasks(Arc<Mutex<JoinSet<()>>>);

impl<F: Future + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let mut tasks = lock(&self.0);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move { drop(task.await) });
    }
}

/// Opens and reuses the connections to the server that carry the requests of one connection of the
/// guest's. They end when it is dropped.
pub struct Pool {
    inspector: Arc<Inspector>,
    is_encrypted: bool,
    /// Whether the guest speaks it. If the server does not, each stream takes a connection.
    wants_http2: bool,
    input: GuestInput,
    tasks: Tasks,
    idle: Arc<Mutex<Vec<(Host, Sender)>>>,
    /// Held while dialing, so that requests which arrive together share one HTTP/2 connection.
    dialing: tokio::sync::Mutex<()>,
}

impl Drop for Pool {
    fn drop(&mut self) {
        lock(&self.tasks.0).abort_all();
    }
}

impl Pool {
    pub fn new(
        inspector: Arc<Inspector>,
        is_encrypted: bool,
        wants_http2: bool,
        input: GuestInput,
    ) -> Self {
        Self {
            inspector,
            is_encrypted,
            wants_http2,
            input,
            tasks: Tasks::default(),
            idle: Arc::default(),
            dialing: Default::default(),
        }
    }

    pub async fn send(
        &self,
        mut request: Request<RequestBody>,
        attempt: &Attempt,
    ) -> Result<Response<Incoming>> {
        let (authority, host) = (authority_of(&request, attempt)?, attempt.host());
        let window = request.body().permit().download_window();
        loop {
            let (sender, is_new) = self.take(attempt, window).await?;
            self.address(&mut request, &authority, attempt, matches!(sender, Sender::Http2(..)))?;
            let outcome = match sender {
                Sender::Http2(mut sender, _) => sender.try_send_request(request).await,
                Sender::Http1(mut sender) => {
                    let outcome = sender.try_send_request(request).await;
                    let (idle, host) = (Arc::clone(&self.idle), host.clone());
                    tokio::spawn(async move {
                        if sender.ready().await.is_ok() {
                            lock(&idle).push((host, Sender::Http1(sender)));
                        }
                    });
                    outcome
                }
            };
            match outcome {
                Ok(response) => return Ok(response),
                // The server had closed an idle connection, and none of the request was sent.
                Err(mut error) => match error.take_message().filter(|_| !is_new) {
                    Some(unsent) => request = unsent,
                    None => return Err(error.into_error().into()),
                },
            }
        }
    }

    /// Also says whether it is new.
    async fn take(&self, attempt: &Attempt, window: u32) -> Result<(Sender, bool)> {
        let (_dialing, host) = (self.dialing.lock().await, attempt.host());
        if let Some(sender) = self.take_idle(&host, window) {
            return Ok((sender, false));
        }
        let sender = self.open(attempt, window).await?;
        if let Sender::Http2(shared, _) = &sender {
            lock(&self.idle).push((host, Sender::Http2(shared.clone(), window)));
        }
        Ok((sender, true))
    }

    fn take_idle(&self, host: &Host, window: u32) -> Option<Sender> {
        let mut idle = lock(&self.idle);
        idle.retain(|(own, sender)| match sender {
            // The guest's FIN may have been passed on to it.
            Sender::Http1(_) if self.input.has_ended() => false,
            Sender::Http1(sender) => own == host && !sender.is_closed(),
            Sender::Http2(sender, _) => own == host && !sender.is_closed(),
        });
        let index = idle.iter().rposition(|(_, sender)| match sender {
            Sender::Http1(_) => true,
            Sender::Http2(_, own) => *own == window,
        })?;
        match &idle[index].1 {
            Sender::Http2(shared, _) => Some(Sender::Http2(shared.clone(), window)),
            Sender::Http1(_) => Some(idle.remove(index).1),
        }
    }

    /// Proxies take plain HTTP/1 as it is, and many refuse a tunnel for it.
    fn relaying_proxy(&self, attempt: &Attempt) -> Option<&Proxy> {
        self.inspector
            .evaluator
            .proxy_for(attempt)
            .filter(|_| !self.is_encrypted && !self.wants_http2)
    }

    async fn open(&self, attempt: &Attempt, window: u32) -> Result<Sender> {
        let inspector = &self.inspector;
        let server = match self.relaying_proxy(attempt) {
            Some(_) => inspector.dialer.dial_first_hop(attempt, true).await?,
            None => inspector.dialer.dial(attempt, true).await?,
        };
        let (server, is_http2) = match self.is_encrypted {
            true => inspector.dialer.secure(server, &attempt.host(), self.wants_http2).await?,
            false => (server, self.wants_http2),
        };
        if is_http2 {
            let (sender, connection) = http2::Builder::new(self.tasks.clone())
                .initial_stream_window_size(window)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .max_send_buf_size(SEND_BUFFER_LEN)
                .handshake(TokioIo::new(server))
                .await?;
            self.tasks.execute(connection);
            return Ok(Sender::Http2(sender, window));
        }
        let server = if self.wants_http2 { server } else { self.input.pass_end_to(server) };
        let (mut sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(BUFFER_LEN)
            .handshake(TokioIo::new(server))
            .await?;
        self.tasks.execute(connection.with_upgrades());
        sender.ready().await?;
        Ok(Sender::Http1(sender))
    }

    /// Writes the request's target as the next hop wants it.
    fn address(
        &self,
        request: &mut Request<RequestBody>,
        authority: &str,
        attempt: &Attempt,
        is_http2: bool,
    ) -> Result<()> {
        let proxy = self.relaying_proxy(attempt);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let scheme = if self.is_encrypted { "https" } else { "http" };
        *request.uri_mut() = match (is_http2, proxy) {
            (true, _) => {
                Uri::builder().scheme(scheme).authority(authority).path_and_query(path).build()?
            }
            // A proxy goes where this says, so it is the host and port that were evaluated.
            (false, Some(_)) => {
                let place = match (attempt.host().bracketed(), attempt.peer.port()) {
                    (host, 80) => host,
                    (host, port) => format!("{host}:{port}"),
                };
                Uri::builder().scheme(scheme).authority(place).path_and_query(path).build()?
            }
            (false, None) => Uri::builder().path_and_query(path).build()?,
        };
        *request.version_mut() = if is_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        let headers = request.headers_mut();
        if is_http2 {
            headers.remove(HOST);
            return Ok(());
        }
        headers.insert(HOST, authority.try_into()?);
        let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if crumbs.len() > 1 {
            let joined = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))?;
            headers.insert(COOKIE, joined);
        }
        if let Some(authorization) = proxy.and_then(|proxy| proxy.authorization.as_ref()) {
            headers.insert(PROXY_AUTHORIZATION, authorization.try_into()?);
        }
        Ok(())
    }
}

/// As the guest wrote it, since signatures cover it. It has been checked to be one host.
fn authority_of(request: &Request<RequestBody>, attempt: &Attempt) -> Result<String> {
    Ok(match (request.uri().authority(), request.headers().get(HOST)) {
        (Some(authority), _) => authority.to_string(),
        (None, Some(host)) => host.to_str().context("read the Host")?.to_owned(),
        (None, None) => format!("{}:{}", attempt.host().bracketed(), attempt.peer.port()),
    })
}
