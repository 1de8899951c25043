//! Applies Landlock, as a second layer of confinement behind a jail's root and its seccomp list.
//!
//! A host that lacks Landlock, or some of it, enforces the rest of the jail alone.

use std::path::Path;

use anyhow::Result;
use landlock::{
    ABI, Access, AccessFs, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
};

/// Later versions also govern connections to Unix sockets by path, which the socket relay makes.
const VERSION: ABI = ABI::V6;

/// The files and signals that Landlock leaves to a jailed process.
///
/// Behind any of these, a process reaches no abstract Unix socket of another's, such as those that
/// share the network namespace under `--network=host`.
#[derive(Clone, Copy, Debug)]
pub enum LandlockPolicy<'a> {
    /// It opens no file, and signals no other process.
    Closed,
    /// It opens no file, but may end the processes that it supervises.
    Supervisor,
    /// It signals no other process. Landlock's rules for files are left off: they can refuse a
    /// rename or a link between folders, and a file that the host has moved while it was open.
    /// The OOM reporter has this too, since its root holds only what it must write.
    FileServer,
    /// It makes sockets and removes files below its root, opens none, and signals no other process.
    Sockets,
    /// It reads what is below its root, and signals no other process.
    ReadOnly,
    /// It reads what is below its root, writes only this file, and signals no other process.
    ReadOnlyBut(&'a Path),
}

impl LandlockPolicy<'_> {
    /// Binds this thread and all that it starts. Descriptors that are open keep their rights.
    pub(super) fn apply(self) -> Result<()> {
        let mut ruleset = Ruleset::default().scope(Scope::AbstractUnixSocket)?;
        if !matches!(self, Self::Supervisor) {
            ruleset = ruleset.scope(Scope::Signal)?;
        }
        if !matches!(self, Self::FileServer) {
            ruleset = ruleset.handle_access(AccessFs::from_all(VERSION))?;
        }
        let mut ruleset = ruleset.create()?;
        if matches!(self, Self::ReadOnly | Self::ReadOnlyBut(_)) {
            let reading = AccessFs::from_read(VERSION);
            ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new("/")?, reading))?;
        }
        if matches!(self, Self::Sockets) {
            let binding = AccessFs::MakeSock | AccessFs::RemoveFile;
            ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new("/")?, binding))?;
        }
        if let Self::ReadOnlyBut(file) = self {
            let writing = AccessFs::WriteFile | AccessFs::Truncate;
            ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(file)?, writing))?;
        }
        ruleset.restrict_self()?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
    use std::process::{Command, Stdio};

    use landlock::{CompatLevel, Compatible};
    use rustix::process::{Pid, test_kill_process};

    use super::*;

    #[test]
    fn each_policy_refuses_what_the_host_can_refuse_and_no_more() {
        let host = || Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let lacks_files = host().handle_access(AccessFs::ReadFile).is_err();
        let lacks_scopes = host().scope(Scope::Signal).is_err();

        let folder = tempfile::tempdir().unwrap();
        let [ram, other, moved] = ["ram", "other", "below/moved"].map(|it| folder.path().join(it));
        fs::create_dir(folder.path().join("below")).unwrap();
        let name = SocketAddr::from_abstract_name(ram.as_os_str().as_encoded_bytes()).unwrap();
        let _listener = UnixListener::bind_addr(&name).unwrap();
        let mut neighbour = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();

        for (policy, reads, writes_ram, changes_others, signals) in [
            (LandlockPolicy::Closed, false, false, false, false),
            (LandlockPolicy::Sockets, false, false, false, false),
            (LandlockPolicy::Supervisor, false, false, false, true),
            (LandlockPolicy::ReadOnly, true, false, false, false),
            (LandlockPolicy::ReadOnlyBut(&ram), true, true, false, false),
            (LandlockPolicy::FileServer, true, true, true, false),
        ] {
            [&ram, &other].into_iter().for_each(|file| fs::write(file, "").unwrap());
            let confined = || {
                policy.apply().unwrap();
                let files = [
                    fs::read(&other).is_ok(),
                    fs::write(&ram, "x").is_ok(),
                    fs::write(&other, "x").is_ok(),
                    fs::rename(&other, &moved).is_ok(),
                ];
                let is_signalled = test_kill_process(Pid::from_child(&neighbour)).is_ok();
                (files, [is_signalled, UnixStream::connect_addr(&name).is_ok()])
            };
            let seen = std::thread::scope(|scope| scope.spawn(confined).join().unwrap());
            let files = [reads, writes_ram, changes_others, changes_others];
            let expected =
                (files.map(|it| it || lacks_files), [signals || lacks_scopes, lacks_scopes]);
            assert_eq!(seen, expected, "{policy:?}");
        }
        assert!(neighbour.wait().unwrap().success());
    }
}
