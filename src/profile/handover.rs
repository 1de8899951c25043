//! What `agentvm launch` gives the runtime along with a profile.

use std::io::Write;
use std::os::unix::net::UnixStream;

use rustls::pki_types::CertificateDer;

use super::SecretReaderLink;

/// Stands in for the files and commands that a profile from `launch` names. They are its user's
/// to read and run, and not the runtime's.
pub struct Handover {
    /// The certificates of the profile's `ca_file`.
    pub roots: Vec<CertificateDer<'static>>,
    pub reader: Option<SecretReaderLink>,
    /// `None` if the container was started in another way, such as by `docker start`.
    pub launch: Option<UnixStream>,
}

impl Handover {
    /// Whether `launch` is waiting for this start.
    pub fn is_attended(&self) -> bool {
        self.launch.is_some()
    }

    /// Has `launch` print a line, since engines show a runtime's words only if it fails.
    pub fn tell(&self, line: &str) {
        if let Some(mut launch) = self.launch.as_ref() {
            let _ = writeln!(launch, "{line}");
        }
    }
}
