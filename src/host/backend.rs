//! Finds out whether this host can use KVM, and chooses a backend.

use std::fs::File;
use std::io::ErrorKind;

use anyhow::{Result, bail};

use crate::arch::host;
use crate::plan::BackendKind;

/// What everyone who gets the emulator is told.
pub const EMULATOR_CAVEAT: &str = "programs compute about 20 times slower, and QEMU does not \
                                   treat its emulation as a security boundary";

/// Whether KVM can be used on this host, or why not.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum KvmStatus {
    Usable,
    /// `/dev/kvm` may still open, as under PVM, where it cannot run our kernel.
    NoHardware,
    NoDevice,
    NoAccess,
}

impl KvmStatus {
    pub fn probe() -> Self {
        if !host::has_virtualization() {
            return Self::NoHardware;
        }
        match File::options().read(true).write(true).open("/dev/kvm") {
            Ok(_) => Self::Usable,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Self::NoAccess,
            Err(_) => Self::NoDevice,
        }
    }

    pub fn explain(self) -> &'static str {
        match self {
            Self::Usable => "the CPU has hardware virtualization, and /dev/kvm opens",
            Self::NoHardware => host::NO_VIRTUALIZATION,
            Self::NoDevice => host::NO_DEVICE,
            Self::NoAccess => {
                "this user may not open /dev/kvm; for kvm, join the group kvm and log in again"
            }
        }
    }
}

/// The backend and the reason for it. One that was `asked` for or `recorded` is never replaced.
pub fn choose(
    asked: Option<BackendKind>,
    recorded: Option<BackendKind>,
    kvm: KvmStatus,
) -> Result<(BackendKind, &'static str)> {
    Ok(match (asked.or(recorded), kvm) {
        (None | Some(BackendKind::Kvm), KvmStatus::Usable) => (BackendKind::Kvm, kvm.explain()),
        (Some(BackendKind::Kvm), _) | (None, KvmStatus::NoAccess) => {
            bail!("{}; or settle for `agentvm setup --backend emulator`", kvm.explain())
        }
        (Some(BackendKind::Emulator), KvmStatus::Usable) => (
            BackendKind::Emulator,
            "the emulator was chosen, though `--backend kvm` should work here",
        ),
        _ => (BackendKind::Emulator, kvm.explain()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_emulator_is_never_a_silent_downgrade() {
        let (kvm, emulator) = (Some(BackendKind::Kvm), Some(BackendKind::Emulator));
        for (asked, recorded, host, expected) in [
            (None, None, KvmStatus::Usable, kvm),
            (None, None, KvmStatus::NoHardware, emulator),
            (None, None, KvmStatus::NoDevice, emulator),
            (None, None, KvmStatus::NoAccess, None),
            (None, kvm, KvmStatus::NoDevice, None),
            (None, emulator, KvmStatus::Usable, emulator),
            (kvm, emulator, KvmStatus::Usable, kvm),
            (kvm, None, KvmStatus::NoHardware, None),
            (emulator, kvm, KvmStatus::NoAccess, emulator),
        ] {
            let chosen = choose(asked, recorded, host).ok().map(|(backend, _)| backend);
            assert_eq!(chosen, expected, "{asked:?}, {recorded:?}, {host:?}");
        }
    }
}
