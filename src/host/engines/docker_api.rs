//! One request to the Docker daemon. In HTTP/1.0 an answer has no chunks, and ends with its stream.

use std::io::{Read, Write};

use anyhow::{Context, Result, bail};
use serde_json::Value;

const MAX_ANSWER_LEN: u64 = 1 << 20;

pub fn get(to: impl Write, from: impl Read, path: &str) -> Result<Value> {
    exchange(to, from, &format!("GET {path} HTTP/1.0\r\nHost: docker\r\n\r\n"))
}

pub fn post(to: impl Write, from: impl Read, path: &str, body: &Value) -> Result<Value> {
    let body = body.to_string();
    let head =
        format!("Host: docker\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    let answer = exchange(to, from, &format!("POST {path} HTTP/1.0\r\n{head}\r\n\r\n{body}"))?;
    match answer["message"].as_str() {
        Some(complaint) => bail!("Docker: {complaint}"),
        None => Ok(answer),
    }
}

fn exchange(mut to: impl Write, from: impl Read, request: &str) -> Result<Value> {
    let mut answer = String::new();
    let talked = to
        .write_all(request.as_bytes())
        .and_then(|()| from.take(MAX_ANSWER_LEN).read_to_string(&mut answer));
    let (_, body) =
        talked.ok().and(answer.split_once("\r\n\r\n")).context("Docker did not answer")?;
    serde_json::from_str(body).context("read Docker's answer")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_answer_is_its_body_or_the_daemons_complaint() {
        let ask = |answer: &str| {
            let answer = post(std::io::sink(), answer.as_bytes(), "/", &json!({}));
            answer.map_err(|error| error.to_string())
        };
        assert_eq!(ask("HTTP/1.0 201\r\n\r\n{\"Id\":\"a\"}"), Ok(json!({"Id": "a"})));
        assert_eq!(ask("HTTP/1.0 409\r\n\r\n{\"message\":\"no\"}").unwrap_err(), "Docker: no");
        assert_eq!(ask("HTTP/1.0 2").unwrap_err(), "Docker did not answer");
    }
}
