//! Proves that an engine's containers and build steps get a VM, by running one of each.

use std::env;
use std::path::Path;

use agentvm_sys::errors::one_line;
use agentvm_sys::kernel_identity::KernelIdentity;
use anyhow::{Result, anyhow, bail, ensure};

use super::probe::{Client, Probe, check_is_guest};
use super::runtime_name::RUNTIME;
use super::{EngineConfig, EngineKind, buildkit, containerd, dockerd, podman_layers};
use crate::engine::docker::Daemon;

/// The first Docker whose BuildKit can be given another runtime.
const OLDEST_WITH_BUILDKIT: u32 = 25;
const RESTART_DOCKER: &str = "run `systemctl daemon-reload && systemctl restart docker`";

/// What came of trying one way to start a container, unless that is an error.
pub enum Proof {
    /// It ran on the guest's kernel, which has this release.
    InVm(String),
    /// The engine is out of reach or cannot do this, for this reason.
    NotTried(String),
}
use Proof::{InVm, NotTried};

/// Takes each result as it comes, with the way that was tried, such as `docker run`.
pub trait Record: FnMut(&str, Result<Proof>) -> Result<()> {}
impl<F: FnMut(&str, Result<Proof>) -> Result<()>> Record for F {}

/// `program` is the one that the engine has for us.
pub fn run(engine: &EngineConfig, program: &Path, mut record: impl Record) -> Result<()> {
    match engine.kind {
        EngineKind::Docker => docker(engine.wants_default(), record),
        EngineKind::Podman => podman(engine.wants_default(), record),
        EngineKind::Containerd => record("ctr run", ctr(program)),
        EngineKind::Crio => {
            record("cri-o", Ok(NotTried("only a kubelet can start its containers".into())))
        }
    }
}

fn judge(kernel: Result<KernelIdentity>, fix: &str) -> Result<Proof> {
    check_is_guest(kernel?, fix).map(InVm)
}

/// Builds use agentvm only where it is the default.
fn docker(is_default: bool, mut record: impl Record) -> Result<()> {
    const RUN: &str = "docker run";
    let Some((socket, daemon)) = dockerd::reach() else {
        return record(RUN, Ok(NotTried("the daemon does not answer".into())));
    };
    if let Err(error) = daemon.check_supported() {
        return record(RUN, Err(error));
    }
    let host = format!("--host=unix://{}", socket.display());
    let (client, probe) = (Client { program: "docker", arguments: vec![host] }, Probe::new()?);
    let image = match probe.import(&client) {
        Ok(image) => image,
        Err(error) => return record(RUN, Ok(NotTried(one_line(&error)))),
    };
    let runtime = format!("--runtime={RUNTIME}");
    let options = if is_default { &[][..] } else { &[&*runtime] };
    record(RUN, judge(probe.run(&client, options, &image), RESTART_DOCKER))?;
    if !is_default {
        return Ok(());
    }
    let classic = probe.build(&client, &[("DOCKER_BUILDKIT", "0")]);
    record("Docker's classic builder", judge(classic, RESTART_DOCKER))?;
    record("BuildKit", buildkit(&daemon, &client, &probe))
}

fn buildkit(daemon: &Daemon, client: &Client, probe: &Probe) -> Result<Proof> {
    if let Some(major) = daemon.major_version().filter(|&major| major < OLDEST_WITH_BUILDKIT) {
        if env::var_os("DOCKER_BUILDKIT").is_some_and(|value| value == "0") {
            return Ok(NotTried(format!("Docker {major}'s would use runc, but it is turned off")));
        }
        bail!(
            "Docker {major} runs each of its steps under runc; upgrade to Docker \
             {OLDEST_WITH_BUILDKIT}, or set DOCKER_BUILDKIT=0 wherever you build"
        );
    }
    let file = buildkit::file()?;
    ensure!(
        dockerd::has_variable(buildkit::VARIABLE) != Some(false),
        "the daemon lacks the variables in {}, so steps run under runc; {}",
        file.display(),
        if file.exists() { RESTART_DOCKER } else { "run `agentvm setup --default`" }
    );
    let fix =
        format!("this Docker ignores {}, so build with DOCKER_BUILDKIT=0", buildkit::VARIABLE);
    match probe.build(client, &[("DOCKER_BUILDKIT", "1")]) {
        Err(error) if error.to_string().contains("buildx component is missing") => {
            Ok(NotTried("the client has no Buildx".into()))
        }
        built => judge(built, &fix),
    }
}

fn podman(is_default: bool, mut record: impl Record) -> Result<()> {
    const RUN: &str = "podman run";
    let runtime = (!is_default).then(|| format!("--runtime={RUNTIME}"));
    let client = Client { program: "podman", arguments: Vec::from_iter(runtime) };
    let probe = Probe::new()?;
    let image = match probe.import(&client) {
        Ok(image) => image,
        Err(error) => return record(RUN, Ok(NotTried(one_line(&error)))),
    };
    let fix = "remove what sets `runtime` from Podman's other files";
    record(RUN, judge(probe.run(&client, &[], &image), fix))?;
    let built = match env::var("BUILDAH_ISOLATION").is_ok_and(|value| value == "chroot") {
        true => Err(anyhow!("with BUILDAH_ISOLATION=chroot its steps use no runtime; unset that")),
        false => judge(probe.build(&client, &[]), fix),
    };
    record("podman build", built)?;
    let Some(socket) = podman_layers::socket().filter(|_| is_default) else { return Ok(()) };
    // A service that is running has not read the files since it started.
    let arguments = vec![format!("--url=unix://{}", socket.display())];
    let served = probe.run(&Client { program: "podman", arguments }, &[], &image);
    record("Podman's socket", judge(served, "restart podman.service"))
}

/// A pod would need a kubelet, so this shows only that containerd's shim can run the program.
fn ctr(program: &Path) -> Result<Proof> {
    let socket = containerd::SOCKET;
    if std::os::unix::net::UnixStream::connect(socket).is_err() {
        return Ok(NotTried("the daemon does not answer".into()));
    }
    if crate::host::find_program("ctr").is_none() {
        return Ok(NotTried("ctr is not installed".into()));
    }
    let client = Client { program: "ctr", arguments: vec![format!("--address={socket}")] };
    judge(Probe::new()?.run_with_ctr(&client, program), "run `agentvm setup`")
}
