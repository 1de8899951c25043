//! Finds the placeholders that a request still holds when it leaves, which the audit log notes.
//! A request's body is never searched.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::Request;
use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;

use crate::policy::Secret;

/// A note for each placeholder in the request's URL or headers, such as `API_KEY in the URL`.
pub fn find_unswapped<B>(request: &Request<B>, secrets: &[Secret]) -> Vec<String> {
    if secrets.is_empty() {
        return Vec::new();
    }
    let target = request.uri().path_and_query().map_or("", |it| it.as_str());
    let url = ("the URL", percent_decode_str(target).collect());
    let headers = request.headers().iter().map(|(name, value)| (name.as_str(), decode(value)));
    let mut notes = Vec::new();
    for (place, text) in [url].into_iter().chain(headers) {
        // One placeholder may begin with another, and two secrets may share one.
        let found = secrets.iter().rev().filter(|secret| holds(&text, &secret.placeholder));
        let secret = found.max_by_key(|secret| secret.placeholder.len());
        notes.extend(secret.map(|secret| format!("{} in {place:.64}", secret.name)));
    }
    notes
}

fn holds(text: &[u8], placeholder: &str) -> bool {
    memchr::memmem::find(text, placeholder.as_bytes()).is_some()
}

/// A header's value, or the user and password in it if it is Basic authentication.
fn decode(value: &HeaderValue) -> Vec<u8> {
    let value = value.as_bytes();
    let basic = value.split_at_checked(6).filter(|it| it.0.eq_ignore_ascii_case(b"basic "));
    let pair = basic.and_then(|(_, rest)| BASE64_STANDARD.decode(rest.trim_ascii()).ok());
    pair.unwrap_or_else(|| value.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{SecretLocation, SecretSource};

    #[test]
    fn a_placeholder_is_found_in_the_url_and_in_any_header() {
        let secret = |name: &str, placeholder: &str| Secret {
            name: name.into(),
            source: SecretSource::File("/key".into()),
            hosts: Vec::new(),
            location: SecretLocation::Query("key".into()),
            placeholder: placeholder.into(),
        };
        let secrets = [secret("KEY", "fake"), secret("KEY2", "fake2"), secret("SAME", "fake")];
        let request = Request::get("/?k=f%61ke")
            .header("accept", "*/*")
            .header("authorization", format!("Basic {}", BASE64_STANDARD.encode("git:fake")))
            .header("x-note", "Bearer fake2");
        assert_eq!(
            find_unswapped(&request.body("fake").unwrap(), &secrets),
            ["KEY in the URL", "KEY in authorization", "KEY2 in x-note"]
        );
        assert!(find_unswapped(&Request::new("fake"), &secrets).is_empty());
    }
}
