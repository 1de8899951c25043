//! Has an engine run a container or a build step, and reads which kernel that ran on.
//!
//! The container's one file is guest-init, which is static, so no image has to be pulled.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use agentvm_sys::kernel_identity::{self, KernelIdentity};
use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::host::{find_program, program};
use crate::machine;

const TIMEOUT: Duration = Duration::from_secs(300);
const COMMAND: [&str; 2] = ["/probe", kernel_identity::FLAG];

/// An engine's client, with the arguments that choose its daemon and its runtime.
#[derive(Clone)]
pub struct Client {
    pub program: &'static str,
    pub arguments: Vec<String>,
}

impl Client {
    fn command(&self) -> Command {
        let mut command = Command::new(find_program(self.program).unwrap_or(self.program.into()));
        // These would choose another daemon or builder than the one that is being checked.
        for name in ["BUILDX_BUILDER", "CONTAINER_HOST", "DOCKER_CONTEXT", "DOCKER_TLS_VERIFY"] {
            command.env_remove(name);
        }
        command.args(&self.arguments);
        command
    }

    /// For cleaning up what may not be there.
    fn try_to(&self, arguments: &[&str]) {
        let _ = program::run(self.command().args(arguments), TIMEOUT);
    }
}

/// A temporary folder with the container's files, which is also a build's context.
pub struct Probe {
    folder: TempDir,
    /// Of its containers and images.
    name: String,
}

/// The probe's image in one engine, which is removed when this is dropped.
pub struct Image {
    client: Client,
    name: String,
}

impl Probe {
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("agentvm-doctor-").tempdir()?;
        let probe = Self { folder, name: format!("agentvm-doctor-{}", std::process::id()) };
        let program = probe.rootfs().join("probe");
        fs::create_dir(probe.rootfs())?;
        fs::write(&program, machine::GUEST_INIT)?;
        fs::set_permissions(&program, Permissions::from_mode(0o755))?;
        let steps = format!("FROM scratch\nCOPY rootfs/probe /\nRUN {COMMAND:?}\n");
        fs::write(probe.folder.path().join("Dockerfile"), steps)?;
        Ok(probe)
    }

    fn rootfs(&self) -> PathBuf {
        self.folder.path().join("rootfs")
    }

    pub fn import(&self, client: &Client) -> Result<Image> {
        let path = self.folder.path().join("image.tar");
        let mut archive = tar::Builder::new(File::create(&path)?);
        archive.mode(tar::HeaderMode::Deterministic);
        archive.append_path_with_name(self.rootfs().join("probe"), "probe")?;
        archive.finish()?;
        let name = format!("localhost/{}", self.name);
        program::run(client.command().arg("import").arg(path).arg(&name), TIMEOUT)?;
        Ok(Image { client: client.clone(), name })
    }

    pub fn run(&self, client: &Client, options: &[&str], image: &Image) -> Result<KernelIdentity> {
        let mut command = client.command();
        command.args(["run", "--rm", "--pull=never", "--network=none", "--name", &self.name]);
        kernel_of(command.args(options).arg(&image.name).args(COMMAND))
            .inspect_err(|_| client.try_to(&["rm", "--force", &self.name]))
    }

    pub fn build(&self, client: &Client, variables: &[(&str, &str)]) -> Result<KernelIdentity> {
        let image =
            Image { client: client.clone(), name: format!("localhost/{}-built", self.name) };
        let mut command = client.command();
        command.envs(variables.iter().copied()).env("BUILDKIT_PROGRESS", "plain");
        command.args(["build", "--no-cache", "--force-rm", "--network=none", "--tag", &image.name]);
        kernel_of(command.arg(self.folder.path()))
    }

    /// With containerd's own client, which needs no image.
    pub fn run_with_ctr(&self, client: &Client, runtime: &Path) -> Result<KernelIdentity> {
        let mut command = client.command();
        command.args(["run", "--rm", "--runc-binary"]).arg(runtime).arg("--rootfs");
        kernel_of(command.arg(self.rootfs()).arg(&self.name).args(COMMAND)).inspect_err(|_| {
            client.try_to(&["tasks", "delete", "--force", &self.name]);
            client.try_to(&["containers", "delete", &self.name]);
        })
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        self.client.try_to(&["rmi", &self.name]);
    }
}

/// BuildKit prints a step's output on stderr.
fn kernel_of(command: &mut Command) -> Result<KernelIdentity> {
    let program::Printed { stdout, stderr } = program::run(command, TIMEOUT)?;
    let found = stdout.lines().chain(stderr.lines()).find_map(KernelIdentity::find_in);
    found.context("it did not print its kernel")
}

/// Returns the guest's release. `fix` is what to do if it is the host's kernel.
pub fn check_is_guest(kernel: KernelIdentity, fix: &str) -> Result<String> {
    if kernel.boot_id == KernelIdentity::own()?.boot_id {
        bail!("it ran on the host's kernel; {fix}");
    }
    Ok(kernel.release)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probe_tells_when_it_runs_on_the_host() {
        let probe = Probe::new().unwrap();
        // A copy, since another test's child may still have the file open for writing.
        let copy = r#"cp "$0" "$0.copy" && exec "$0.copy" "$1""#;
        let mut command = Command::new("sh");
        command.args(["-c", copy]).arg(probe.rootfs().join("probe")).arg(COMMAND[1]);
        let error = check_is_guest(kernel_of(&mut command).unwrap(), "do this").unwrap_err();
        assert_eq!(error.to_string(), "it ran on the host's kernel; do this");

        let guest = KernelIdentity { release: "6.12".into(), boot_id: "other".into() };
        assert_eq!(check_is_guest(guest, "").unwrap(), "6.12");
    }
}
