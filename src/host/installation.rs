//! Finds what a package has installed beside this program, and checks that it may run here.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::jail::labels::apparmor;

/// Where the `.deb`, the `.rpm` and `make install` put our files.
const SYSTEM_FOLDER: &str = "/usr/lib/agentvm";

/// The installed guest kernel, which need not exist.
pub fn kernel() -> PathBuf {
    find("vmlinux", &std::env::current_exe().unwrap_or_default())
}

/// Whether this is where some copy of agentvm keeps its kernel.
pub fn is_packaged_kernel(path: &Path) -> bool {
    path.ends_with("lib/agentvm/vmlinux")
}

/// The archive's installer puts a file under the program's own prefix, which a user can write.
fn find(name: &str, program: &Path) -> PathBuf {
    let beside = program.ancestors().nth(2).map(|prefix| prefix.join("lib/agentvm").join(name));
    beside.filter(|path| path.exists()).unwrap_or_else(|| Path::new(SYSTEM_FOLDER).join(name))
}

/// Fails if AppArmor would keep this user from booting a guest.
pub fn check_apparmor() -> Result<()> {
    const CAUSE: &str = "AppArmor gives this user no user namespace, since agentvm has no profile";
    if !apparmor::forbids_user_namespace() {
        return Ok(());
    }
    let program = std::env::current_exe()?;
    let script = Some(find("apparmor", &program)).filter(|path| path.exists());
    let Some(script) = script else { bail!("{CAUSE}; install agentvm from one of its packages") };
    let [script, program] = [&script, &program].map(|path| path.to_string_lossy());
    bail!("{CAUSE}; run `{}`", shlex::try_join(["sudo", &script, "add", &program])?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_under_the_programs_prefix_comes_before_the_systems() {
        let prefix = tempfile::tempdir().unwrap();
        let program = prefix.path().join("bin/agentvm");
        assert_eq!(find("vmlinux", &program), Path::new("/usr/lib/agentvm/vmlinux"));
        let own = prefix.path().join("lib/agentvm/vmlinux");
        std::fs::create_dir_all(own.parent().unwrap()).unwrap();
        std::fs::write(&own, "").unwrap();
        assert_eq!(find("vmlinux", &program), own);
    }
}
