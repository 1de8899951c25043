//! One request to a Docker daemon.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use agentvm_sys::signal::Interrupts;
use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::Value;

const MAX_ANSWER_LEN: usize = 16 << 20;
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(15);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(600);

/// The daemon's answer that there is no such thing.
#[derive(Debug, thiserror::Error)]
#[error("Docker: {0}")]
pub struct Missing(String);

/// Asks the daemon that `docker` is set up to reach. A request with a body is a POST.
pub fn ask(path: &str, body: Option<&Value>) -> Result<Value> {
    // The client knows about contexts, TLS and SSH, and lends its connection.
    let (ours, theirs) = UnixStream::pair()?;
    let mut client = Interrupts::shield(&mut Command::new("docker"))
        .args(["system", "dial-stdio"])
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .stderr(Stdio::null())
        .spawn()
        .context("run docker")?;
    let answer = ask_on(ours, path, body);
    let _ = client.kill();
    client.wait()?;
    answer
}

/// Asks the daemon at the other end of `stream`. It starts no thread, since commands fork.
pub fn ask_on(stream: UnixStream, path: &str, body: Option<&Value>) -> Result<Value> {
    let (method, patience) = match body {
        Some(_) => (Method::POST, CHANGE_TIMEOUT),
        None => (Method::GET, LOOK_UP_TIMEOUT),
    };
    let request = Request::builder().method(method).uri(path);
    let request = (request.header(HOST, "docker").header(CONTENT_TYPE, "application/json"))
        .body(Full::from(body.map(Value::to_string).unwrap_or_default()))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answer = runtime
        .block_on(async { tokio::time::timeout(patience, exchange(stream, request)).await? });
    let (status, body) = answer.ok().context("Docker did not answer")?;

    let body: Value = match body.is_empty() {
        true => Value::Null,
        false => serde_json::from_slice(&body).context("read Docker's answer")?,
    };
    match (status, body["message"].as_str()) {
        (status, _) if status.is_success() => Ok(body),
        (StatusCode::NOT_FOUND, Some(complaint)) => bail!(Missing(complaint.into())),
        (status, complaint) => bail!("Docker: {}", complaint.unwrap_or(status.as_str())),
    }
}

async fn exchange(
    stream: UnixStream,
    request: Request<Full<Bytes>>,
) -> Result<(StatusCode, Bytes)> {
    stream.set_nonblocking(true)?;
    let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, MAX_ANSWER_LEN).collect().await.map_err(|it| anyhow!(it))?;
    Ok((head.status, body.to_bytes()))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use serde_json::json;

    use super::*;

    fn answered(answer: &'static str) -> Result<Value> {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            BufReader::new(&theirs).lines().find(|line| line.as_ref().unwrap().is_empty());
            theirs.write_all(answer.as_bytes()).unwrap();
        });
        ask_on(ours, "/", None)
    }

    #[test]
    fn an_answer_is_its_body_or_the_daemons_complaint() {
        let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n\
                       4\r\n{\"Id\r\n6\r\n\":\"a\"}\r\n0\r\n\r\n";
        assert_eq!(answered(chunked).unwrap(), json!({"Id": "a"}));
        let refusal = answered("HTTP/1.1 409 No\r\n\r\n{\"message\":\"no\"}").unwrap_err();
        assert_eq!((refusal.to_string().as_str(), refusal.is::<Missing>()), ("Docker: no", false));
        assert_eq!(answered("HTTP/1.1 2").unwrap_err().to_string(), "Docker did not answer");
    }

    #[test]
    fn only_the_daemons_own_404_says_that_a_thing_is_missing() {
        let is_missing = |answer| answered(answer).unwrap_err().is::<Missing>();
        assert!(is_missing("HTTP/1.1 404 No\r\n\r\n{\"message\":\"No such container\"}"));
        assert!(!is_missing("HTTP/1.1 404 No\r\n\r\n"));
    }
}
