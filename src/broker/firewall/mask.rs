//! Overwrites secrets in what a server sends back. Lengths never change, so framing stays right.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::HeaderValue;
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const MASK: u8 = b'*';
/// A shorter encoding would turn up in innocent data.
const MIN_ENCODED_LEN: usize = 8;
/// A body that ends with this much of a secret's beginning is taken to have been cut off.
const MIN_TRUNCATED_LEN: usize = 4;
pub const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Finds and overwrites the secrets in a buffer, in each encoding that a server commonly echoes
/// them in.
#[derive(Default)]
pub struct SecretPatterns(Vec<Finder<'static>>);

impl SecretPatterns {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let all: BTreeSet<String> = secrets.flat_map(spellings).collect();
        Self(all.iter().map(|spelling| Finder::new(spelling).into_owned()).collect())
    }

    pub fn occur_in(&self, bytes: &[u8]) -> bool {
        self.0.iter().any(|pattern| pattern.find(bytes).is_some())
    }

    pub fn mask(&self, bytes: Bytes) -> Bytes {
        let mut copy: Option<Vec<u8>> = None;
        for pattern in &self.0 {
            for at in pattern.find_iter(&bytes) {
                copy.get_or_insert_with(|| bytes.to_vec())[at..][..pattern.needle().len()]
                    .fill(MASK);
            }
        }
        copy.map_or(bytes, Bytes::from)
    }

    pub fn mask_headers(&self, headers: &mut HeaderMap) {
        let is_in_name = |name: &str| {
            let lower = |pattern: &Finder<'_>| pattern.needle().to_ascii_lowercase();
            let mut fitting = self.0.iter().filter(|pattern| pattern.needle().len() <= name.len());
            fitting.any(|pattern| memchr::memmem::find(name.as_bytes(), &lower(pattern)).is_some())
        };
        let to_remove: Vec<_> =
            headers.keys().filter(|it| is_in_name(it.as_str())).cloned().collect();
        to_remove.iter().for_each(|name| drop(headers.remove(name)));
        for value in headers.values_mut().filter(|value| self.occur_in(value.as_bytes())) {
            let masked = self.mask(Bytes::copy_from_slice(value.as_bytes()));
            *value =
                HeaderValue::from_maybe_shared(masked).unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// The length of the longest end of `bytes` that a pattern begins with.
    fn overhang(&self, bytes: &[u8]) -> usize {
        let of = |pattern: &[u8]| {
            let tail = &bytes[bytes.len().saturating_sub(pattern.len() - 1)..];
            let mut starts = memchr::memchr_iter(pattern[0], tail);
            starts.find(|&at| pattern.starts_with(&tail[at..])).map(|at| tail.len() - at)
        };
        self.0.iter().filter_map(|pattern| of(pattern.needle())).max().unwrap_or(0)
    }
}

fn spellings(secret: &str) -> Vec<String> {
    let json = secret.replace('\\', "\\\\").replace('"', "\\\"");
    let mut all = vec![json.replace('/', "\\/"), json];
    // Some encoders leave a slash as it is, or write their digits in lower case. A URL inside
    // another, as in a redirect to a login page, is encoded twice.
    let upper = utf8_percent_encode(secret, RESERVED);
    let lower =
        upper.clone().map(|it| if it.starts_with('%') { it.to_lowercase() } else { it.into() });
    for encoded in [upper.to_string(), lower.collect()] {
        all.push(encoded.replace("%2F", "/").replace("%2f", "/"));
        all.extend([encoded.replace('%', "%25"), encoded]);
    }
    // Inside base64 it may begin at any of three offsets. The digits at its edges also hold bits
    // of its neighbours.
    for offset in 0..3_usize {
        let shifted = [&[0; 2][..offset], secret.as_bytes()].concat();
        let own = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
        for alphabet in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
            all.extend(alphabet.encode(&shifted).get(own.clone()).map(str::to_owned));
        }
    }
    all.retain(|spelling| spelling.len() >= MIN_ENCODED_LEN);
    all.extend(Some(secret.to_owned()).filter(|secret| !secret.is_empty()));
    all
}

/// Masks the secrets in a stream that arrives in pieces. It holds bytes back only while they could
/// be the beginning of a secret.
pub struct Masker {
    pub patterns: Arc<SecretPatterns>,
    held: Bytes,
}

impl Masker {
    pub fn new(patterns: Arc<SecretPatterns>) -> Self {
        Self { patterns, held: Bytes::new() }
    }

    pub fn push(&mut self, chunk: Bytes) -> Bytes {
        let joined =
            if self.held.is_empty() { chunk } else { [&self.held[..], &chunk].concat().into() };
        let mut masked = self.patterns.mask(joined);
        self.held = masked.split_off(masked.len() - self.patterns.overhang(&masked));
        masked
    }

    pub fn finish(&mut self) -> Bytes {
        let held = std::mem::take(&mut self.held);
        if held.len() < MIN_TRUNCATED_LEN { held } else { vec![MASK; held.len()].into() }
    }
}

/// An HTTP response's body with the secrets in it masked. If the body fails, what was held back is
/// lost with it.
pub struct MaskedBody {
    body: Incoming,
    masker: Masker,
    has_ended: bool,
    trailers: Option<HeaderMap>,
}

impl MaskedBody {
    pub fn new(body: Incoming, patterns: Arc<SecretPatterns>) -> Self {
        Self {
            has_ended: body.is_end_stream(),
            body,
            masker: Masker::new(patterns),
            trailers: None,
        }
    }
}

impl Body for MaskedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let Self { body, masker, has_ended, trailers } = self.get_mut();
        while !*has_ended {
            let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose()?;
            let data = match frame.map(Frame::into_data) {
                Some(Ok(data)) => masker.push(data),
                last => {
                    *trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    trailers.iter_mut().for_each(|trailers| masker.patterns.mask_headers(trailers));
                    *has_ended = true;
                    masker.finish()
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.has_ended && self.trailers.is_none()
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;
    use proptest::prelude::*;

    use super::*;

    const KEY: &str = "sk-ab/sk-abc+123";

    fn masker() -> Masker {
        Masker::new(Arc::new(SecretPatterns::new([KEY].into_iter())))
    }

    #[test]
    fn common_encodings_are_masked() {
        let basic =
            ["", "a:", "ab:", "git:"].map(|user| BASE64_STANDARD.encode(format!("{user}{KEY}")));
        let others = [
            KEY,
            "sk-ab%2Fsk-abc%2B123",
            "sk-ab%2fsk-abc%2b123",
            "sk-ab/sk-abc%2B123",
            "sk-ab%252Fsk-abc%252B123",
            "sk-ab\\/sk-abc+123",
        ]
        .map(String::from);
        for echo in basic.into_iter().chain(others) {
            let masked = masker().push(format!("{echo}\n").into());
            assert!(masked.iter().filter(|&&byte| byte == MASK).count() >= KEY.len(), "{echo}");
        }
    }

    #[test]
    fn an_event_is_not_held_back_and_a_truncated_secret_is_not_let_out() {
        let mut masker = masker();
        assert_eq!(masker.push("data: sk-\n\n".into()), "data: sk-\n\n");
        assert_eq!(masker.push("key: sk-ab/sk".into()), "key: ");
        assert_eq!(masker.finish(), "********");
    }

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(256))]

        #[test]
        fn no_way_of_splitting_a_body_gets_a_secret_through(
            text in r"(sk-ab/sk-abc\+123|sk-ab/|sk|x){0,8}\n",
            sizes in prop::collection::vec(1..20usize, 1..9),
        ) {
            let (mut masker, mut rest, mut out) = (masker(), Bytes::from(text.clone()), Vec::new());
            for &size in sizes.iter().cycle().take(text.len()) {
                out.extend(masker.push(rest.split_to(size.min(rest.len()))));
            }
            out.extend(masker.finish());
            let expected = text.replace(KEY, &"*".repeat(KEY.len()));
            prop_assert_eq!(String::from_utf8(out).unwrap(), expected);
        }
    }
}
