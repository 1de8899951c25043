//! Plans where the guest shows the sandbox's CA to programs that read none of our variables: in the
//! system's bundles, in Chromium's policies, and in login shells. guest-init adds these files to
//! what the container reads, and the image does not change.

use std::path::Path;

use agentvm_protocol::spec::AddedFileKind::{Appended, Listed, Unlisted};
use agentvm_protocol::spec::{AddedFile, Addition};
use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sha1::{Digest, Sha1};

use super::trust::{Certificate, pem, write_public};

const ROOTS: &str = "appended.pem";
const POLICY: &str = "chromium.json";
const SCRIPT: &str = "profile.sh";

/// Directories with the system's roots. Each has bundles, and folders in which OpenSSL looks for a
/// root by the hash of its name. `/etc/ssl/certs` is last, as it may be a link into another.
const STORES: [(&str, &[&str], &[&str]); 5] = [
    // Red Hat
    (
        "/etc/pki/ca-trust/extracted",
        &["pem/tls-ca-bundle.pem", "openssl/ca-bundle.trust.crt"],
        &["pem/directory-hash"],
    ),
    // Amazon Linux, and images that hold only a bundle
    ("/etc/pki/tls/certs", &["ca-bundle.crt"], &[""]),
    // SUSE
    ("/var/lib/ca-certificates", &["ca-bundle.pem"], &["openssl", "pem"]),
    // Arch
    ("/etc/ca-certificates/extracted", &["tls-ca-bundle.pem"], &[]),
    // Debian and Alpine
    ("/etc/ssl/certs", &["ca-certificates.crt", "ca-bundle.crt"], &[""]),
];
/// Directories, and the folders below them from which Chromium and Chrome read their policies.
const BROWSERS: [(&str, &[&str]); 2] = [
    ("/etc/chromium", &["policies/managed"]),
    ("/etc/opt", &["chrome/policies/managed", "chrome_for_testing/policies/managed"]),
];

/// Writes the files into `folder`, which the guest has at `place`. `added` ends with the CA.
pub fn install(
    folder: &Path,
    place: &Path,
    added: &[Certificate],
    variables: &[(String, String)],
) -> Result<Vec<Addition>> {
    // A bundle may lack its last newline.
    write_public(&folder.join(ROOTS), &[b"\n", &pem(added)[..]].concat())?;
    write_public(&folder.join(POLICY), browser_policy(added).as_bytes())?;
    write_public(&folder.join(SCRIPT), login_script(variables).as_bytes())?;
    let hashed = hashed_name(added.last().context("there is no CA")?)?;
    Ok(additions(place, &hashed))
}

fn additions(place: &Path, hashed: &str) -> Vec<Addition> {
    let file = |folder: &str, name: &str, source, kind| AddedFile {
        path: Path::new(folder).join(name),
        source: place.join(source),
        kind,
    };
    let addition = |directory: &str, files| Addition {
        directory: directory.into(),
        files,
        is_for_nested: true,
    };
    let stores = STORES.map(|(directory, bundles, folders)| {
        let bundles = bundles.iter().map(|bundle| file("", bundle, ROOTS, Appended));
        // If it were listed, the tools that rebuild the store would copy it into the image.
        let by_hash = folders.iter().map(|folder| file(folder, hashed, ROOTS, Unlisted));
        addition(directory, bundles.chain(by_hash).collect())
    });
    let browsers = BROWSERS.map(|(directory, folders)| {
        let policies = folders.iter().map(|folder| file(folder, "agentvm.json", POLICY, Listed));
        addition(directory, policies.collect())
    });
    // A nested container lacks the files that the variables name.
    let script = vec![file("", "agentvm.sh", SCRIPT, Listed)];
    let login = Addition { is_for_nested: false, ..addition("/etc/profile.d", script) };
    stores.into_iter().chain(browsers).chain([login]).collect()
}

/// The name under which OpenSSL looks for the CA. It hashes a subject in lower case and in UTF-8,
/// as ours already is.
fn hashed_name(authority: &Certificate) -> Result<String> {
    let mut store = rustls::RootCertStore::empty();
    store.add(authority.clone())?;
    let digest = Sha1::digest(&store.roots[0].subject);
    Ok(format!("{:08x}.0", u32::from_le_bytes(digest[..4].try_into()?)))
}

fn browser_policy(roots: &[Certificate]) -> String {
    let roots: Vec<_> = roots.iter().map(|root| BASE64_STANDARD.encode(root)).collect();
    serde_json::json!({ "CACertificates": roots }).to_string()
}

/// Sets each variable that the login has lost, and leaves one that the user has set.
fn login_script(variables: &[(String, String)]) -> String {
    let is_for_shells = |name: &str| {
        !name.starts_with(|first: char| first.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let lines = variables.iter().filter(|(name, _)| is_for_shells(name)).map(|(name, value)| {
        let quoted = value.replace('\'', r"'\''");
        format!("[ -n \"${{{name}+set}}\" ] || export {name}='{quoted}'\n")
    });
    lines.collect()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_login_gets_the_variables_that_it_lacks_as_plain_text() {
        let variables = [("KEY", "it's $(odd)"), ("KEPT", "ours"), ("NOT-A-NAME", "x")];
        let script = login_script(&variables.map(|(name, value)| (name.into(), value.into())));
        let mut shell = Command::new("sh");
        shell.arg("-euc").arg(script + "printenv KEY KEPT").env_remove("KEY").env("KEPT", "own");
        assert_eq!(shell.output().unwrap().stdout, b"it's $(odd)\nown\n");
    }
}
