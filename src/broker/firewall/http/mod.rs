//! Serves the guest's HTTP, in the clear or inside intercepted TLS. Each request is evaluated and
//! then forwarded or refused, and bodies stream.

mod credentials;
mod flow_control;
mod half_close;
mod headers;
mod placeholders;
mod pool;
mod query;
mod request_body;
mod websocket;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use agentvm_sys::errors::one_line;
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Incoming};
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};

use self::credentials::SwapOutcome;
pub use self::flow_control::StreamBudget;
use self::flow_control::{
    CONNECTION_WINDOW, MAX_STREAMS, MAX_STREAMS_PER_CONNECTION, SEND_BUFFER_LEN, StreamPermit,
    UPLOAD_WINDOW,
};
pub use self::half_close::GuestInput;
use self::pool::{BUFFER_LEN, Pool};
use self::request_body::RequestBody;
use super::attempt::{Attempt, Verdict};
use super::dialer::Stream;
use super::inspector::Inspector;
use super::mask::{MaskedBody, SecretPatterns};
use super::turns::TurnSignal;
use crate::audit::TrafficKind;
use crate::policy::{Host, Secret, is_model_path};

const MAX_NOTES: usize = 4;

/// The body of a response to the guest.
type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// Says whether the guest's HTTP arrived in the clear or inside TLS.
pub enum Security {
    None,
    /// The guest believes that it is talking to this host.
    Tls(Host),
}

/// Answers the HTTP requests on one of the guest's connections.
struct Session {
    inspector: Arc<Inspector>,
    peer: SocketAddr,
    security: Security,
    input: GuestInput,
    pool: Pool,
}

pub async fn serve(
    inspector: Arc<Inspector>,
    guest: Stream,
    input: GuestInput,
    peer: SocketAddr,
    security: Security,
    is_http2: bool,
) -> Result<()> {
    let is_encrypted = matches!(security, Security::Tls(_));
    let pool = Pool::new(Arc::clone(&inspector), is_encrypted, is_http2, input.clone());
    let session = Arc::new(Session { inspector, peer, security, input, pool });
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let session = Arc::clone(&session);
        async move { Ok::<_, Infallible>(session.admit(request).await) }
    });
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .initial_stream_window_size(UPLOAD_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buf_size(SEND_BUFFER_LEN)
            .auto_date_header(false);
        return Ok(builder.serve_connection(TokioIo::new(guest), service).await?);
    }
    let mut builder = http1::Builder::new();
    builder.preserve_header_case(true).auto_date_header(false).half_close(true);
    let connection =
        builder.max_buf_size(BUFFER_LEN).serve_connection(TokioIo::new(guest), service);
    Ok(connection.with_upgrades().await?)
}

impl Session {
    /// Answers a request if the sandbox has room for one more.
    async fn admit(&self, request: Request<Incoming>) -> Response<Body> {
        let permit = match request.version() {
            Version::HTTP_2 => self.inspector.streams.admit(),
            _ => Some(StreamPermit::default()),
        };
        let (held, unsent) = (permit.clone().unwrap_or_default(), self.input.begin_request());
        let request = request.map(|body| RequestBody::new(body, held, unsent));
        let Some(permit) = permit else {
            let text = format!("the sandbox has {MAX_STREAMS} HTTP/2 requests open; finish some");
            log::debug!(target: "network", "http: {text}");
            return explain(StatusCode::SERVICE_UNAVAILABLE, &text);
        };
        let response = self.answer(request).await;
        response.map(|body| body.map_frame(move |frame| permit.attach(frame)).boxed_unsync())
    }

    async fn answer(&self, mut request: Request<RequestBody>) -> Response<Body> {
        let evaluator = &self.inspector.evaluator;
        let (attempt, mut verdict) = self.evaluate(&request).await;
        let has_secrets = verdict.passes() && evaluator.has_secrets(&attempt);
        if verdict.passes()
            && let Err(error) = self.swap_secrets(&mut request, &attempt, &mut verdict)
        {
            let _ = evaluator.record(&attempt, &Verdict::refusal(one_line(&error)));
            return explain(StatusCode::SERVICE_UNAVAILABLE, &one_line(&error));
        }
        let recorded = evaluator.record(&attempt, &verdict);
        if !verdict.passes() {
            return self.refuse(&attempt, &verdict);
        }
        let patterns = has_secrets.then(|| self.inspector.secret_store.patterns());
        let response = async {
            recorded?;
            self.forward(request, &attempt, patterns.clone()).await
        };
        response.await.unwrap_or_else(|error| {
            let mut text =
                format!("cannot forward the request to {}: {}", attempt.host(), one_line(&error));
            // An error may quote the server.
            if patterns.is_some_and(|patterns| patterns.occur_in(text.as_bytes())) {
                text = format!("cannot forward the request to {}", attempt.host());
            }
            log::debug!(target: "network", "http: {text}");
            explain(StatusCode::BAD_GATEWAY, &text)
        })
    }

    /// The secrets that may go to this host on this connection.
    fn secrets_due<'a>(&'a self, attempt: &Attempt) -> impl Iterator<Item = &'a Secret> + use<'a> {
        let (host, is_encrypted) = (attempt.host(), matches!(self.security, Security::Tls(_)));
        let secrets = self.inspector.evaluator.policy.secrets.iter();
        secrets.filter(move |it| it.may_go_to(&host, self.peer.port(), is_encrypted))
    }

    /// Puts the secrets into a request. The notes that it adds to the verdict are how an owner
    /// learns that a client sends its key in another place, or to another host.
    fn swap_secrets(
        &self,
        request: &mut Request<RequestBody>,
        attempt: &Attempt,
        verdict: &mut Verdict,
    ) -> Result<()> {
        let Inspector { evaluator, secret_store, .. } = &*self.inspector;
        if evaluator.has_secrets(attempt) {
            let SwapOutcome { sent, removed } =
                credentials::swap(request, self.secrets_due(attempt), |it| secret_store.value(it))?;
            verdict.secrets = sent;
            for location in removed.iter().take(MAX_NOTES) {
                verdict.reason += &format!("; removed {:.64}", location.to_string());
            }
        }
        let unswapped = placeholders::find_unswapped(request, &evaluator.policy.secrets);
        for note in unswapped.iter().take(MAX_NOTES) {
            verdict.reason += &format!("; unswapped {note}");
        }
        Ok(())
    }

    async fn evaluate(&self, request: &Request<RequestBody>) -> (Attempt, Verdict) {
        let line = Some((request.method().to_string(), request.uri().path().to_owned()));
        let refuse = |claim: Option<&Host>, line, reason: String| {
            let name = claim.and_then(Host::name).cloned();
            (Attempt::new(TrafficKind::Http, name, self.peer, line), Verdict::refusal(reason))
        };
        let claim = match (claimed_host(request), &self.security) {
            (Err(error), _) => return refuse(None, line, one_line(&error)),
            (Ok(Some(claim)), Security::Tls(host)) if claim != *host => {
                return refuse(
                    Some(&claim),
                    line,
                    format!("the request's TLS connection is for {host}"),
                );
            }
            (Ok(_), Security::Tls(host)) => Some(host.clone()),
            (Ok(claim), Security::None) => claim,
        };
        let (attempt, verdict) =
            self.inspector.evaluate_claim(TrafficKind::Http, claim.as_ref(), self.peer, line).await;
        if !verdict.passes() {
            return (attempt, verdict);
        }
        let reason = if request.method() == Method::CONNECT {
            "a tunnel would hide where it leads; name the proxy in the profile".into()
        } else if self.inspector.evaluator.has_secrets(&attempt) && claim != Some(attempt.host()) {
            format!("the client must ask for {} by name", attempt.host())
        } else {
            return (attempt, verdict);
        };
        (attempt, Verdict::refusal(reason))
    }

    fn refuse(&self, attempt: &Attempt, verdict: &Verdict) -> Response<Body> {
        let (profile, host) = (&self.inspector.evaluator.profile, attempt.host().bracketed());
        let (port, reason) = (self.peer.port(), &verdict.reason);
        let mut text =
            format!("the profile \"{profile}\" blocked this request to {host}:{port}: {reason}");
        if let Some(rule) = &verdict.suggestion {
            text += &format!("\nThe sandbox's owner can allow it with the rule {rule:?}.");
        }
        explain(StatusCode::FORBIDDEN, &text)
    }

    /// `patterns` are what to mask in the response.
    async fn forward(
        &self,
        mut request: Request<RequestBody>,
        attempt: &Attempt,
        patterns: Option<Arc<SecretPatterns>>,
    ) -> Result<Response<Body>> {
        let (version, is_head) = (request.version(), request.method() == Method::HEAD);
        let is_upgrade = headers::prepare_request(
            request.headers_mut(),
            self.inspector.evaluator.intercepts(attempt),
            patterns.is_some(),
        );
        let guest = is_upgrade.then(|| hyper::upgrade::on(&mut request));
        let turns = self.inspector.turns.as_ref().filter(|_| is_model_path(request.uri().path()));
        let snapshot = turns.filter(|_| request.method() == Method::POST).map(TurnSignal::ask);
        let mut response = self.pool.send(request, attempt).await?;
        if let Some(snapshot) = snapshot {
            snapshot.await;
        }
        log::trace!(target: "network", "http: {} answered {}", attempt.host(), response.status());
        *response.version_mut() = version;

        let is_upgraded = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if let Some(patterns) = &patterns {
            let has_body = !is_head && !response.body().is_end_stream();
            ensure!(
                !(has_body || is_upgraded) || !headers::is_compressed(response.headers()),
                "the server's response is compressed, so the secret could not be masked in it"
            );
            patterns.mask_headers(response.headers_mut());
            credentials::restore_in_redirect(response.headers_mut(), self.secrets_due(attempt));
            response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        }
        if is_upgraded {
            let guest = guest.context("the server switched protocols unasked")?;
            let server = hyper::upgrade::on(&mut response);
            log::trace!(target: "network", "http: relaying a WebSocket with {}", attempt.host());
            tokio::spawn(websocket::relay(guest, server, patterns.clone(), turns.cloned()));
        } else {
            headers::drop_hop_by_hop(response.headers_mut());
        }
        Ok(response.map(|body| match patterns {
            Some(patterns) => MaskedBody::new(body, patterns).boxed_unsync(),
            None => body.boxed_unsync(),
        }))
    }
}

/// The host that a request is for. Wherever it names one, it must name the same.
fn claimed_host<B>(request: &Request<B>) -> Result<Option<Host>> {
    let in_headers = request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes);
    let in_line = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    let mut claim = None;
    for text in in_line.into_iter().chain(in_headers) {
        let host = str::from_utf8(text).ok().and_then(|text| Host::with_port(text).ok());
        let (host, _) = host.context("the request's Host header is not a host name")?;
        ensure!(claim.as_ref().is_none_or(|other| *other == host), "the request names two hosts");
        claim = Some(host);
    }
    Ok(claim)
}

fn explain(status: StatusCode, text: &str) -> Response<Body> {
    let body = Full::new(Bytes::from(format!("agentvm: {text}\n")));
    let mut response = Response::new(body.map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    let plain = HeaderValue::from_static("text/plain; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, plain);
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_names_one_host_or_none() {
        let claim = |uri: &str, hosts: &[&str]| {
            let builder = hosts.iter().fold(Request::get(uri), |it, host| it.header(HOST, *host));
            claimed_host(&builder.body(()).unwrap()).ok().map(|host| host.map(|it| it.to_string()))
        };
        assert_eq!(claim("/", &[]), Some(None));
        assert_eq!(claim("http://a.test/", &["A.Test.:80"]), Some(Some("a.test".into())));
        assert_eq!(claim("http://b.test/", &["a.test"]), None);
        assert_eq!(claim("/", &["a.test", "b.test"]), None);
        assert_eq!(claim("/", &["a.test@b.test"]), None);
        assert_eq!(claim("/", &["a.test:80@b.test"]), None);
    }
}
