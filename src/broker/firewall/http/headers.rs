//! Removes or rewrites the headers that the inspector must not pass on as they are.

use hyper::HeaderMap;
use hyper::header::{
    ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, HeaderName, HeaderValue, TE, TRANSFER_ENCODING,
    UPGRADE,
};

const HOP_BY_HOP: [&str; 8] = [
    "alt-svc",
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

/// With these, some servers take a request for another than the one that was evaluated.
const OVERRIDES: [&str; 7] = [
    "forwarded",
    "x-forwarded-host",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// With these, an echo of a secret could come back compressed, or a piece at a time.
const UNMASKABLE: [&str; 5] =
    ["grpc-accept-encoding", "if-range", "range", "request-range", "sec-websocket-extensions"];

const ENCODINGS: [&str; 4] =
    ["content-encoding", "grpc-encoding", "sec-websocket-extensions", "transfer-encoding"];

fn remove(headers: &mut HeaderMap, names: &[&'static str]) {
    names.iter().for_each(|&name| drop(headers.remove(HeaderName::from_static(name))));
}

pub fn drop_hop_by_hop(headers: &mut HeaderMap) {
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    remove(headers, &HOP_BY_HOP);
}

/// Returns whether it asks for a WebSocket, which is the only upgrade that is passed on.
pub fn prepare_request(headers: &mut HeaderMap, is_inspected: bool, is_masked: bool) -> bool {
    let has = |name, word: &str| {
        headers
            .get(name)
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(word.as_bytes()))
    };
    let (is_upgrade, takes_trailers) = (has(UPGRADE, "websocket"), has(TE, "trailers"));
    drop_hop_by_hop(headers);
    if !takes_trailers {
        headers.remove(TE);
    }
    if is_upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
    if is_inspected {
        remove(headers, &OVERRIDES);
    }
    if is_masked {
        remove(headers, &UNMASKABLE);
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    is_upgrade
}

pub fn is_compressed(headers: &HeaderMap) -> bool {
    let is_plain = |name: &str, value: &HeaderValue| {
        let value = value.as_bytes().trim_ascii().to_ascii_lowercase();
        matches!(&value[..], b"" | b"identity")
            || name == "transfer-encoding" && value == b"chunked"
    };
    ENCODINGS.iter().any(|&name| !headers.get_all(name).iter().all(|value| is_plain(name, value)))
}
