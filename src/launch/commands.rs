//! Works out the engine's arguments for a launch. It does no I/O.
//!
//! An engine fixes a container's command and terminal when it creates it. So the container only
//! waits, and each launch is an exec, which can have others.

use std::collections::BTreeMap;
use std::path::Path;

use super::engine::EngineName;
use super::handover;

/// As PID 1, a shell that waits also reaps the processes that an agent abandons.
const IDLE: &str = "trap exit TERM; while :; do sleep 2147483647 & wait $! || exit; done";
const SHELL: &str = r#"exec "$(command -v bash || echo sh)""#;
/// Many programs fail for a user with no name. The operands are the name, uid, gid and home.
const ADD_ACCOUNT: &str = r#"has() { grep -q "^[^:]*:[^:]*:$2:" "$1"; }
has /etc/group "$3" || echo "$1:x:$3:" >>/etc/group
has /etc/passwd "$2" || echo "$1:*:$2:$3::$4:$(command -v bash || echo /bin/sh)" >>/etc/passwd"#;

/// The user who runs `launch`, and so the agent, as the container knows them.
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

/// What the container of a sandbox is made of.
pub struct ContainerSpec<'a> {
    pub engine: EngineName,
    pub is_rootless: bool,
    pub name: &'a str,
    pub image: &'a str,
    pub account: &'a Account,
    pub project: &'a Path,
    /// The host's folders for the guest's home and for the handover.
    pub home: &'a Path,
    pub handover: &'a Path,
}

/// One run of an agent in that container.
pub struct ExecSpec<'a> {
    pub name: &'a str,
    pub has_terminal: bool,
    pub folder: &'a Path,
    pub variables: &'a BTreeMap<String, String>,
    /// With none, a shell is run.
    pub command: &'a [String],
}

fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(str::to_owned).to_vec()
}

/// Makes and starts the container.
pub fn run(spec: &ContainerSpec<'_>) -> Vec<String> {
    let Account { uid, gid, home, .. } = spec.account;
    let mut all = words(["run", "--detach", "--runtime=agentvm"]);
    all.extend([format!("--name={}", spec.name), format!("--user={uid}:{gid}")]);
    if spec.is_rootless && spec.engine == EngineName::Podman {
        all.push("--userns=keep-id".into());
    }
    if spec.engine == EngineName::Podman {
        // The broker uses the profile's proxy, and these variables may hold its password.
        all.push("--http-proxy=false".into());
    }
    all.extend([
        format!("--env=HOME={home}"),
        format!("--workdir={}", spec.project.display()),
        bind(spec.home, Path::new(home)),
        bind(spec.project, spec.project),
        bind(spec.handover, Path::new(handover::DESTINATION)) + ",readonly",
    ]);
    // Under SELinux the project would have to be relabelled, and it is not ours to change.
    all.push("--security-opt=label=disable".into());
    all.extend(words(["--no-healthcheck", "--entrypoint=/bin/sh", "--", spec.image, "-c", IDLE]));
    all
}

/// Unlike `--volume`, this never makes a missing source, and its paths may have colons.
fn bind(source: &Path, target: &Path) -> String {
    let field = |key: &str, path: &Path| {
        let field = format!("{key}={}", path.display());
        if field.contains([',', '"']) {
            format!("\"{}\"", field.replace('"', "\"\""))
        } else {
            field
        }
    };
    format!("--mount=type=bind,{},{}", field("source", source), field("target", target))
}

/// Adds the caller to the container's users, unless it has that uid.
pub fn add_account(name: &str, account: &Account) -> Vec<String> {
    let (uid, gid) = (account.uid.to_string(), account.gid.to_string());
    let mut all = words(["exec", "--user=0:0", name, "/bin/sh", "-c", ADD_ACCOUNT, "sh"]);
    all.extend(words([&account.name, &uid, &gid, &account.home]));
    all
}

/// Runs the agent.
pub fn exec(spec: &ExecSpec<'_>) -> Vec<String> {
    let mut all = words(["exec", "--interactive"]);
    all.extend(spec.has_terminal.then(|| "--tty".into()));
    all.push(format!("--workdir={}", spec.folder.display()));
    all.extend(spec.variables.iter().map(|(name, value)| format!("--env={name}={value}")));
    all.push(spec.name.into());
    all.extend(match spec.command {
        [] => words(["/bin/sh", "-c", SHELL]),
        command => command.to_vec(),
    });
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_add_a_field_to_its_mount() {
        assert_eq!(
            bind(Path::new("/a:b c"), Path::new(r#"/x,source=/,"y"#)),
            r#"--mount=type=bind,source=/a:b c,"target=/x,source=/,""y""#
        );
    }

    #[test]
    fn an_image_is_never_taken_for_a_flag() {
        let account = Account { name: "me".into(), uid: 7, gid: 8, home: "/home/me".into() };
        let all = run(&ContainerSpec {
            engine: EngineName::Podman,
            is_rootless: true,
            name: "box",
            image: "--privileged",
            account: &account,
            project: Path::new("/home/me/app"),
            home: Path::new("/state/home"),
            handover: Path::new("/state/handover"),
        });
        let (flags, operands) = all.split_at(all.iter().position(|it| it == "--").unwrap());
        assert_eq!(operands[1], "--privileged");
        for flag in ["--runtime=agentvm", "--user=7:8", "--userns=keep-id"] {
            assert!(flags.contains(&flag.into()), "{flag}");
        }
    }
}
