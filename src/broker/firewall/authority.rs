//! Makes a sandbox's own CA, and the certificates for the hosts that are intercepted.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use agentvm_sys::lock;
use anyhow::Result;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use sha2::{Digest, Sha256};

use super::crypto;
use crate::policy::Host;

const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_HOSTS: usize = 256;

/// A sandbox's certificate authority (CA), which signs a certificate for each intercepted host.
pub struct Authority {
    key: KeyPair,
    hosts: Mutex<HashMap<Host, (SystemTime, Arc<ServerConfig>)>>,
}

impl Authority {
    /// In PKCS #8.
    pub fn new_key() -> Result<Vec<u8>> {
        Ok(KeyPair::generate()?.serialize_der())
    }

    pub fn from_key(key: &[u8]) -> Result<Self> {
        Ok(Self { key: key.try_into()?, hosts: Mutex::default() })
    }

    /// Those made from one key stand for each other, so a restored guest goes on trusting us.
    pub fn certificate(&self) -> Result<CertificateDer<'static>> {
        Ok(self.identity()?.self_signed(&self.key)?.into())
    }

    fn identity(&self) -> Result<CertificateParams> {
        let digest = format!("{:x}", Sha256::digest(self.key.der_bytes()));
        let mut params = valid_for(3650, &format!("agentvm sandbox {}", &digest[..12]))?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(params)
    }

    /// How to answer the guest as `host`.
    pub(super) fn impersonate(&self, host: &Host) -> Result<Arc<ServerConfig>> {
        let mut hosts = lock(&self.hosts);
        let is_fresh = |made: &SystemTime| made.elapsed().is_ok_and(|age| age < DAY);
        if let Some((_, config)) = hosts.get(host).filter(|(made, _)| is_fresh(made)) {
            return Ok(Arc::clone(config));
        }
        let mut params = valid_for(30, "agentvm")?;
        params.subject_alt_names = CertificateParams::new([host.to_string()])?.subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let leaf = params.signed_by(&key, &Issuer::new(self.identity()?, &self.key))?;

        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let builder = ServerConfig::builder_with_provider(crypto::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        let mut config = builder.with_single_cert(vec![leaf.into()], key.into())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        // From so near, a ticket arrives just as the first request leaves. Clients that read an
        // OpenSSL connection in one thread and write it in another then lose that request.
        config.send_tls13_tickets = 0;
        if hosts.len() >= MAX_HOSTS {
            hosts.clear();
        }
        let config = Arc::new(config);
        hosts.insert(host.clone(), (SystemTime::now(), Arc::clone(&config)));
        Ok(config)
    }
}

fn valid_for(days: u32, name: &str) -> Result<CertificateParams> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + SystemTime::UNIX_EPOCH.elapsed()?;
    let mut params = CertificateParams::default();
    (params.not_before, params.not_after) = (now - DAY, now + DAY * days);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore, ServerConnection};

    use super::*;

    fn deliver(from: &mut Connection, to: &mut Connection) {
        let mut records = Vec::new();
        while from.wants_write() {
            from.write_tls(&mut records).unwrap();
        }
        to.read_tls(&mut &records[..]).unwrap();
        to.process_new_packets().unwrap();
    }

    #[test]
    fn nothing_follows_the_handshake_unasked() {
        let authority = Authority::from_key(&Authority::new_key().unwrap()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(authority.certificate().unwrap()).unwrap();
        let builder = ClientConfig::builder_with_provider(crypto::provider());
        let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]).unwrap();
        let config = builder.with_root_certificates(roots).with_no_client_auth();
        let client = ClientConnection::new(config.into(), "a.test".try_into().unwrap());
        let (host, _) = Host::with_port("a.test").unwrap();
        let server = ServerConnection::new(authority.impersonate(&host).unwrap());
        let (mut client, mut server) = (client.unwrap().into(), server.unwrap().into());

        deliver(&mut client, &mut server);
        deliver(&mut server, &mut client);
        deliver(&mut client, &mut server);
        assert!(!server.is_handshaking());
        assert!(!server.wants_write());
    }
}
