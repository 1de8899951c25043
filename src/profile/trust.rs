//! Makes the guest's programs trust the sandbox's CA, by variables that name files of ours.
//! [`system_trust`](super::system_trust) is for the programs that read none.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use agentvm_sys::mount::{self, Tree};
use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustix::fs::FileType;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use sha1::{Digest, Sha1};

use crate::jail::caller;
use crate::plan::{Plan, View, ViewSource, egress};

pub type Certificate = CertificateDer<'static>;

const MAX_FILE_LEN: u64 = 4 << 20;
/// Debian and Alpine, Red Hat, SUSE, and LibreSSL.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// Each names all the roots that some programs trust.
const BUNDLE_VARIABLES: [&str; 9] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
const NODE_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";

pub fn host_roots() -> Vec<Certificate> {
    SYSTEM_BUNDLES.iter().find_map(|path| fs::read(path).ok()).map_or(Vec::new(), |it| parse(&it))
}

pub fn read_ca_file(path: &Path) -> Result<Vec<Certificate>> {
    let name = path.display();
    let bytes = caller::read_trusted(path, MAX_FILE_LEN)?;
    let roots = parse(&bytes.with_context(|| format!("the ca_file {name} is missing"))?);
    ensure!(!roots.is_empty(), "the ca_file {name} has no certificate; save it as PEM, in UTF-8");
    Ok(roots)
}

/// Only what is good as a root, since Java gives up on a store with one bad entry.
fn parse(pem: &[u8]) -> Vec<Certificate> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    let is_root = |it: &Certificate| rustls::RootCertStore::empty().add(it.clone()).is_ok();
    CertificateDer::pem_slice_iter(pem).flatten().filter(is_root).collect()
}

/// Fills `folder` with the roots that the guest had and those `added`.
/// Returns the variables to set.
pub fn install(
    plan: &Plan,
    folder: &Path,
    host_roots: &[Certificate],
    added: &[Certificate],
) -> Result<Vec<(String, String)>> {
    let in_guest = |path: &str| read_in_guest(&plan.view, path.as_ref()).map(|pem| parse(&pem));
    let named_by = |name: &&str| in_guest(egress::variable(&plan.guest.process.env, name)?);
    let system =
        SYSTEM_BUNDLES.into_iter().find_map(in_guest).unwrap_or_else(|| host_roots.to_vec());
    let chosen = BUNDLE_VARIABLES.iter().filter_map(named_by).flatten();
    let mut seen = HashSet::new();
    let all = added.iter().cloned().chain(system).chain(chosen);
    let all: Vec<_> = all.filter(|root| seen.insert(root.to_vec())).collect();
    let extra = [added, &named_by(&NODE_VARIABLE).unwrap_or_default()].concat();

    let files =
        [("roots.pem", pem(&all)), ("added.pem", pem(&extra)), ("roots.jks", java_store(&all)?)];
    for (name, contents) in files {
        write_public(&folder.join(name), &contents)?;
    }
    let place = plan.trust_folder().display().to_string();
    let others = [
        (NODE_VARIABLE, format!("{place}/added.pem")),
        ("JAVA_TOOL_OPTIONS", format!("-Djavax.net.ssl.trustStore={place}/roots.jks")),
    ];
    let bundles = BUNDLE_VARIABLES.map(|name| (name, format!("{place}/roots.pem")));
    Ok(bundles.into_iter().chain(others).map(|(name, value)| (name.to_owned(), value)).collect())
}

/// Writes a file that any user of the guest may read.
pub fn write_public(path: &Path, contents: &[u8]) -> Result<()> {
    let written = fs::write(path, contents)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o444)));
    written.with_context(|| format!("write {}", path.display()))
}

/// A regular file as the guest would see it. Links cannot lead out of the image or the mount.
fn read_in_guest(view: &View, path: &Path) -> Option<Vec<u8>> {
    let (root, rest) = match view.mounts.iter().rfind(|it| path.starts_with(&it.destination)) {
        None => (&view.root, path),
        Some(mount) => match &mount.source {
            ViewSource::Bind { path: source, .. } => {
                (source, path.strip_prefix(&mount.destination).ok()?)
            }
            _ => return None,
        },
    };
    let mut found = mount::locate(root).ok()?;
    if rest != Path::new("") {
        found = Tree::new(found.as_fd()).find(rest).ok()?;
    }
    FileType::from_raw_mode(rustix::fs::fstat(&found).ok()?.st_mode).is_file().then_some(())?;
    let (file, mut bytes) =
        (File::open(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()?, Vec::new());
    file.take(MAX_FILE_LEN).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

pub fn pem(roots: &[Certificate]) -> Vec<u8> {
    let mut text = String::new();
    for root in roots {
        text += "-----BEGIN CERTIFICATE-----\n";
        root.chunks(48).for_each(|line| text += &(BASE64_STANDARD.encode(line) + "\n"));
        text += "-----END CERTIFICATE-----\n";
    }
    text.into_bytes()
}

/// In the JKS format, which every Java reads without a password.
fn java_store(roots: &[Certificate]) -> Result<Vec<u8>> {
    const MAGIC: u32 = 0xfeed_feed;
    const FORMAT: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| {
        anyhow::Ok([&u16::try_from(text.len())?.to_be_bytes()[..], text.as_bytes()].concat())
    };
    let mut store = [MAGIC, FORMAT, roots.len().try_into()?].map(u32::to_be_bytes).concat();
    for (index, root) in roots.iter().enumerate() {
        let (alias, date) = (text(&format!("root{index}"))?, 0u64.to_be_bytes());
        let len = u32::try_from(root.len())?.to_be_bytes();
        let kind = TRUSTED_CERTIFICATE.to_be_bytes();
        store.extend([&kind[..], &alias[..], &date, &text("X.509")?, &len, root].concat());
    }
    // A program that gives the customary password checks this.
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let digest = Sha1::new().chain_update(password).chain_update("Mighty Aphrodite");
    store.extend(digest.chain_update(&store).finalize());
    Ok(store)
}
