//! Chooses the cryptography for all TLS that the firewall speaks.

use std::sync::Arc;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, as docs/policy.md says")]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
