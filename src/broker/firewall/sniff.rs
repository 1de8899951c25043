//! Tells from a connection's first bytes which protocol it speaks, and which host it asks for.

use rustls::server::Acceptor;

use crate::policy::{HostName, Request};

/// More than the longest ClientHello or request line in use.
pub const MAX_LEN: usize = 32 << 10;
const TLS_HANDSHAKE: u8 = 22;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";

/// The protocol that a connection's first bytes show, with the server's name for TLS.
#[derive(Debug, PartialEq, Eq)]
pub enum SniffedProtocol {
    Tls(Option<HostName>),
    Http1,
    Http2,
    Other,
    /// It begins as TLS or HTTP, and a server might find a name in it that we cannot.
    Malformed,
}

/// `None` until there is enough to tell.
pub fn classify(bytes: &[u8]) -> Option<SniffedProtocol> {
    let protocol = match bytes {
        [] | [TLS_HANDSHAKE] => None,
        [TLS_HANDSHAKE, 3, ..] => client_hello(bytes),
        _ => request_line(bytes),
    };
    protocol.or((bytes.len() >= MAX_LEN).then_some(SniffedProtocol::Malformed))
}

fn client_hello(mut bytes: &[u8]) -> Option<SniffedProtocol> {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).ok().and_then(|_| acceptor.accept().ok()) {
            None => return Some(SniffedProtocol::Malformed),
            Some(None) => {}
            Some(Some(accepted)) => {
                let name = accepted.client_hello().server_name().map(str::parse).transpose();
                return Some(name.map_or(SniffedProtocol::Malformed, SniffedProtocol::Tls));
            }
        }
    }
    None
}

fn request_line(bytes: &[u8]) -> Option<SniffedProtocol> {
    // Servers skip empty lines before a request.
    let bytes = bytes.trim_ascii_start();
    let Some(end) = memchr::memchr(b'\n', bytes) else {
        let word = bytes.split(u8::is_ascii_whitespace).next().unwrap_or_default();
        let may_be_method = match str::from_utf8(word) {
            Ok(word) if word.len() == bytes.len() => Request::begins_known_method(word),
            Ok(word) => Request::is_known_method(word),
            Err(_) => false,
        };
        return (!may_be_method).then_some(SniffedProtocol::Other);
    };
    let line = bytes[..end].trim_ascii_end();
    let version = line.rsplit(u8::is_ascii_whitespace).next().unwrap_or_default();
    Some(if line == HTTP2_PREFACE {
        SniffedProtocol::Http2
    } else if version.to_ascii_uppercase().starts_with(b"HTTP/") {
        SniffedProtocol::Http1
    } else {
        SniffedProtocol::Other
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;
    use rustls::{ClientConfig, ClientConnection, RootCertStore};

    use super::*;

    fn hello(name: &'static str, record_len: Option<usize>) -> Vec<u8> {
        let builder =
            ClientConfig::builder_with_provider(crate::broker::firewall::crypto::provider());
        let builder = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(RootCertStore::empty());
        let mut config = builder.with_no_client_auth();
        config.max_fragment_size = record_len;
        let mut client = ClientConnection::new(Arc::new(config), name.try_into().unwrap()).unwrap();
        let mut bytes = Vec::new();
        while client.wants_write() {
            client.write_tls(&mut bytes).unwrap();
        }
        bytes
    }

    #[test]
    fn a_server_name_is_found_however_the_hello_is_cut() {
        for bytes in [hello("API.Example.com", None), hello("api.example.com", Some(40))] {
            assert!((0..bytes.len()).all(|len| classify(&bytes[..len]).is_none()));
            assert_eq!(
                classify(&bytes),
                Some(SniffedProtocol::Tls("api.example.com".parse().ok()))
            );
        }
        assert_eq!(classify(&hello("192.0.2.1", None)), Some(SniffedProtocol::Tls(None)));
    }

    #[test]
    fn an_odd_byte_in_a_server_name_is_not_read_past() {
        let mut bytes = hello("a.test.b.test", None);
        let at = memchr::memmem::find(&bytes, b".b.test").unwrap();
        bytes[at] = 0;
        assert_eq!(classify(&bytes), Some(SniffedProtocol::Malformed));
    }

    #[test]
    fn http_is_told_from_other_text() {
        for (bytes, expected) in [
            ("G", None),
            ("GET /a", None),
            ("PRI * HT", None),
            ("\r\nget / HTTP/1.1\r\n", Some(SniffedProtocol::Http1)),
            ("PRI * HTTP/2.0\r\n", Some(SniffedProtocol::Http2)),
            ("GET key\r\n", Some(SniffedProtocol::Other)),
            ("SSH-2.0-x\r\n", Some(SniffedProtocol::Other)),
            ("\0\0\0\x08", Some(SniffedProtocol::Other)),
        ] {
            assert_eq!(classify(bytes.as_bytes()), expected, "{bytes:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::broker::testing::quick_cases(256))]

        #[test]
        fn a_damaged_hello_never_passes_as_something_else(at in 2..200usize, byte: u8) {
            let mut bytes = hello("a.test", None);
            bytes[at] = byte;
            let protocol = classify(&bytes);
            prop_assert!(matches!(
                protocol,
                None | Some(SniffedProtocol::Tls(_) | SniffedProtocol::Malformed)
            ));
        }
    }
}
