//! Runs a command again under sudo, when an ordinary user names a sandbox of root's engine.
//!
//! agentvm has no privilege of its own, so sudo's rules alone decide what the user may do. A
//! command takes part by naming its [`Subject`] in `Command::subject`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, iter};

use anyhow::{Result, bail};

use super::globals::Globals;
use super::output::remark;
use super::pager;
use crate::container::ContainerInfo;
use crate::host::paths;
use crate::host::root_sandboxes::{self, Traces, is_roots};
use crate::jail::caller;
use crate::sandboxes::{self, stopped};

/// sudo shows this only if it needs a password.
const PROMPT: &str = "agentvm needs sudo to reach root's sandboxes. Password for %p: ";

/// The sandboxes that a command is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject<'a> {
    Named(&'a str),
    /// All that exist now.
    All,
    /// Those that have yet to be created, too.
    Next,
}

impl<'a> Subject<'a> {
    pub fn named_or_all(name: Option<&'a str>) -> Self {
        name.map_or(Self::All, Self::Named)
    }
}

/// Returns only if the command is to go on in this process, or cannot go on at all.
pub fn run_as_root_if_needed(subject: Subject<'_>, globals: &Globals) -> Result<()> {
    run_as_root_with_argument(subject, None, globals)
}

/// Like [`run_as_root_if_needed`], for a command that has done a part of its work as the caller.
/// `argument` is added to its arguments, to say so.
pub fn run_as_root_with_argument(
    subject: Subject<'_>,
    argument: Option<&str>,
    globals: &Globals,
) -> Result<()> {
    let config = paths::chosen(globals.config.as_deref());
    // Engines pass these flags, and root must not write to a place that was meant for the user.
    let is_explicit = globals.root.is_some() || globals.log.is_some();
    let has_own_config = globals.config.as_deref().is_some_and(|file| !is_roots(file));
    if rustix::process::geteuid().is_root()
        || caller::in_user_namespace()
        || is_explicit
        || has_own_config
    {
        return Ok(());
    }
    let config = config.as_deref().filter(|file| is_roots(file));
    let Subject::Named(name) = subject else {
        return reach_all(subject, config, globals);
    };
    let own = own_claim(name, globals);
    if is_name_roots(own, || Traces::find(config), || root_sandboxes::docker_has(name)) {
        let obstacle = run_under_sudo(config, argument)?;
        bail!(
            "{name:?} is not one of your rootless sandboxes, and only root can reach root's; \
             {obstacle}"
        );
    }
    Ok(())
}

/// A user with a rootless engine means their own sandboxes: `prune --force` must not go on to
/// root's once theirs are gone.
fn reach_all(subject: Subject<'_>, config: Option<&Path>, globals: &Globals) -> Result<()> {
    if subject == Subject::All && !Traces::find(config).any() {
        return Ok(());
    }
    let is_rootless_user = paths::own_config().is_ok_and(|file| file.exists())
        || !own_running(globals).is_empty()
        || !own_data(globals).is_empty();
    let advice = match (root_sandboxes::can_use_docker(), is_rootless_user) {
        (true, false) => run_under_sudo(config, None)?,
        (false, true) => return Ok(()),
        _ => "run this with sudo to reach them",
    };
    remark(format_args!("agentvm: root's sandboxes are left out; {advice}"));
    Ok(())
}

/// What the caller's own sandboxes have by some name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OwnClaim {
    /// A container that runs, or could start again.
    Container,
    /// Only what a removed container has left, or an id that happens to begin so.
    Weak,
    Nothing,
}

fn own_claim(name: &str, globals: &Globals) -> OwnClaim {
    let running = own_running(globals).into_iter().map(|info| (info, true));
    let kept = own_data(globals).into_iter().map(|info| (info, false));
    let mut claim = OwnClaim::Nothing;
    for (info, is_running) in running.chain(kept) {
        let id = info.id.as_str();
        if sandboxes::surely_names(name, id, &info.name)
            && (is_running || !stopped::is_removed(&info))
        {
            return OwnClaim::Container;
        }
        if info.name == name || id.starts_with(name) {
            claim = OwnClaim::Weak;
        }
    }
    claim
}

/// A fault here is the command's to report, when it looks for itself.
fn own_running(globals: &Globals) -> Vec<ContainerInfo> {
    let all = globals.sandboxes().unwrap_or_default();
    all.iter().map(|it| stopped::describe(&it.container, &it.root)).collect()
}

fn own_data(globals: &Globals) -> Vec<ContainerInfo> {
    let all = globals.data_dir().map(|it| stopped::all(&it)).unwrap_or_default();
    all.into_iter().map(|(_, info)| info).collect()
}

/// Docker is asked last, since a question can start a daemon that waits on its socket.
fn is_name_roots(
    own: OwnClaim,
    traces: impl FnOnce() -> Traces,
    docker_has: impl FnOnce() -> Option<bool>,
) -> bool {
    match own {
        OwnClaim::Container => false,
        OwnClaim::Weak => traces().any() && docker_has() == Some(true),
        OwnClaim::Nothing => {
            let traces = traces();
            traces.is_elsewhere || traces.is_in_docker && docker_has() != Some(false)
        }
    }
}

/// Becomes sudo, which keeps the working directory, the streams and the exit status. If that
/// cannot work, it returns why, and what to do.
fn run_under_sudo(config: Option<&Path>, argument: Option<&str>) -> Result<&'static str> {
    const NO_SUDO: &str = "sudo is not installed, so run this as root";
    let mut again: Vec<OsString> =
        iter::once(env::current_exe()?.into()).chain(env::args_os().skip(1)).collect();
    let end_of_flags = again.iter().position(|it| it == "--").unwrap_or(again.len());
    again.splice(end_of_flags..end_of_flags, argument.map(OsString::from));
    let mut sudo = Command::new("sudo");
    sudo.arg("--user=root");
    if File::open("/dev/tty").is_ok() {
        sudo.arg(format!("--prompt={PROMPT}"));
    } else {
        let mut check = Command::new("sudo");
        check.args(["--user=root", "--non-interactive", "--list", "--"]).args(&again);
        if check.stdin(Stdio::null()).output().is_ok_and(|it| !it.status.success()) {
            return Ok("sudo refuses, or needs a password and has no terminal to ask on");
        }
        sudo.arg("--non-interactive");
    }
    for (name, value) in variables_to_keep(config) {
        sudo.env(name, value).arg(format!("--preserve-env={name}"));
    }
    match sudo.arg("--").args(&again).exec() {
        error if error.kind() == ErrorKind::NotFound => Ok(NO_SUDO),
        error => bail!("run sudo: {error}"),
    }
}

/// sudo resets the environment, and its rules may refuse any exception, so we ask for few.
fn variables_to_keep(config: Option<&Path>) -> Vec<(&'static str, OsString)> {
    let mut names = Vec::new();
    names.extend(root_sandboxes::chosen_docker_socket().map(|_| "DOCKER_HOST"));
    names.extend(config.map(|_| "AGENTVM_CONFIG"));
    let is_terminal = io::stdout().is_terminal();
    if is_terminal {
        names.extend(["NO_COLOR", "PAGER", "LESS"]);
    }
    let mut kept: Vec<_> =
        names.into_iter().filter_map(|name| Some((name, env::var_os(name)?))).collect();
    if kept.iter().any(|&(name, _)| name == "PAGER") {
        kept.extend(env::var_os("PATH").map(|path| (pager::USERS_PATH, path)));
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONE: Traces = Traces { is_in_docker: false, is_elsewhere: false };
    const IN_DOCKER: Traces = Traces { is_in_docker: true, ..NONE };
    const ELSEWHERE: Traces = Traces { is_elsewhere: true, ..NONE };

    fn by_dockers_answer(own: OwnClaim, traces: Traces) -> [bool; 3] {
        [Some(true), Some(false), None].map(|answer| is_name_roots(own, || traces, || answer))
    }

    #[test]
    fn a_users_own_container_is_never_roots() {
        assert!(!is_name_roots(OwnClaim::Container, || unreachable!(), || unreachable!()));
    }

    #[test]
    fn what_a_removed_container_left_yields_only_to_a_container_in_docker() {
        assert_eq!(by_dockers_answer(OwnClaim::Weak, ELSEWHERE), [true, false, false]);
    }

    #[test]
    fn an_unknown_name_is_roots_unless_that_can_be_ruled_out() {
        assert!(!is_name_roots(OwnClaim::Nothing, || NONE, || unreachable!()));
        assert_eq!(by_dockers_answer(OwnClaim::Nothing, IN_DOCKER), [true, false, true]);
        assert_eq!(by_dockers_answer(OwnClaim::Nothing, ELSEWHERE), [true; 3]);
    }
}
