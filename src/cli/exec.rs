//! `exec`: runs another process in a container.

use std::path::{Component, PathBuf};

use agentvm_protocol::spec::Process;
use anyhow::{Context, Result, ensure};
use clap::Args;
use oci_spec::runtime as oci;

use super::Globals;
use super::create::IoFlags;
use crate::container;
use crate::plan::process;

/// The arguments of `agentvm exec`.
#[derive(Debug, Args)]
pub struct Exec {
    /// A file with the whole process as JSON, in place of the command and the flags below
    #[arg(short, long, value_name = "FILE")]
    process: Option<PathBuf>,
    #[command(flatten)]
    overrides: ProcessOverrides,
    /// Return once the process has started
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    io: IoFlags,
    /// A cgroup to run in, below the container's in the guest
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<String>,
    /// If the container is paused, wait for it and do not fail
    #[arg(long)]
    ignore_paused: bool,
    /// The container's name, then the command and its arguments
    #[arg(value_name = "ID", required = true, trailing_var_arg = true)]
    operands: Vec<String>,
}

/// How the exec differs from the container's first process.
#[derive(Debug, Default, Args)]
struct ProcessOverrides {
    /// Give it a terminal
    #[arg(short, long)]
    tty: bool,
    /// Its working directory
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Its user, and perhaps group
    #[arg(short, long, value_name = "UID[:GID]")]
    user: Option<String>,
    /// Add a group
    #[arg(short = 'g', long, value_name = "GID")]
    additional_gids: Vec<u32>,
    /// Add a capability
    #[arg(short, long, value_name = "NAME")]
    cap: Vec<String>,
    /// Set no-new-privileges, or with `=false` clear it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    no_new_privs: Option<bool>,
    /// Accepted; the VM replaces it
    #[arg(long, value_name = "PROFILE")]
    apparmor: Option<String>,
    /// Accepted; the VM replaces it
    #[arg(long, value_name = "LABEL")]
    process_label: Option<String>,
}

impl Exec {
    pub fn run(self, globals: &Globals) -> Result<i32> {
        let (id, command) = self.operands.split_first().context("name a container")?;
        let container = globals.store()?.open(&id.parse()?)?;
        let first = &container.record.process;
        let (mut process, terminal) = match &self.process {
            Some(path) => {
                let given: oci::Process =
                    container::read_json(path, "give a process of the runtime spec")?;
                (fill_in(&given, first)?, container::terminal(&given))
            }
            None => (
                self.overrides.apply(first.clone(), command)?,
                self.overrides.tty.then(oci::Box::default),
            ),
        };
        // The guest has one hierarchy, so a controller's name adds nothing.
        process.cgroup =
            self.cgroup.last().map(|group| group.rsplit(':').next().unwrap_or(group).into());
        let climbs = |path: &PathBuf| path.components().any(|it| it == Component::ParentDir);
        ensure!(
            !process.cgroup.iter().any(climbs),
            "bad sub cgroup path: --cgroup cannot have `..`"
        );
        let io = self.io.into_io(self.detach);
        let exec_proxy = container.exec(container::Exec {
            process,
            terminal,
            ignore_paused: self.ignore_paused,
            io,
        })?;
        if self.detach { Ok(0) } else { exec_proxy.wait() }
    }
}

/// What a process file leaves out comes from the container, as under runc.
fn fill_in(given: &oci::Process, first: &Process) -> Result<Process> {
    let mut process = process::translate(given)?;
    if given.capabilities().is_none() {
        process.capabilities = first.capabilities;
    }
    process::inherit_rlimits(&mut process, &first.rlimits);
    Ok(Process {
        no_new_privileges: process.no_new_privileges || first.no_new_privileges,
        umask: process.umask.or(first.umask),
        oom_score_adj: process.oom_score_adj.or(first.oom_score_adj),
        scheduler: process.scheduler.or(first.scheduler),
        io_priority: process.io_priority.or(first.io_priority),
        cpu_affinity: process.cpu_affinity.or_else(|| first.cpu_affinity.clone()),
        ..process
    })
}

impl ProcessOverrides {
    fn apply(&self, mut process: Process, command: &[String]) -> Result<Process> {
        process.args = command.strip_prefix(&["--".to_owned()]).unwrap_or(command).to_vec();
        ensure!(!process.args.is_empty(), "process args cannot be empty");
        if let Some(cwd) = &self.cwd {
            ensure!(cwd.is_absolute(), "Cwd must be an absolute path");
            process.cwd.clone_from(cwd);
        }
        self.env.iter().try_for_each(|pair| process::check_variable(pair))?;
        process.env.extend_from_slice(&self.env);
        if let Some(user) = &self.user {
            let id = |text: &str| {
                text.parse()
                    .ok()
                    .filter(|&id| id != u32::MAX)
                    .with_context(|| format!("--user takes UID[:GID] as numbers, not {user:?}"))
            };
            let (uid, gid) =
                user.split_once(':').map_or((user.as_str(), None), |(uid, gid)| (uid, Some(gid)));
            (process.uid, process.gid) = (id(uid)?, gid.map_or(Ok(process.gid), id)?);
        }
        process.groups.extend(&self.additional_gids);
        for name in &self.cap {
            let bit = process::capability(name)
                .with_context(|| format!("--cap takes a name such as CAP_KILL, not {name:?}"))?;
            let sets = &mut process.capabilities;
            for set in
                [&mut sets.bounding, &mut sets.effective, &mut sets.permitted, &mut sets.ambient]
            {
                *set |= bit;
            }
        }
        process.no_new_privileges = self.no_new_privs.unwrap_or(process.no_new_privileges);
        Ok(process)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first() -> Process {
        let capabilities =
            agentvm_protocol::spec::Capabilities { bounding: 1, ..Default::default() };
        Process {
            env: vec!["A=1".into()],
            gid: 5,
            capabilities,
            no_new_privileges: true,
            ..Process::default()
        }
    }

    #[test]
    fn flags_change_the_first_process() {
        let changes = ProcessOverrides {
            user: Some("7".into()),
            env: vec!["B=2,3".into()],
            cap: vec!["CAP_KILL".into()],
            ..ProcessOverrides::default()
        };
        let process = changes.apply(first(), &["id".into()]).unwrap();
        assert_eq!((process.uid, process.gid, process.capabilities.bounding), (7, 5, 0b10_0001));
        assert_eq!(process.env, ["A=1", "B=2,3"]);
    }

    #[test]
    fn a_process_file_cannot_shed_confinement_by_silence() {
        let given =
            serde_json::from_str(r#"{"args": ["id"], "cwd": "/", "user": {"uid": 0, "gid": 0}}"#)
                .unwrap();
        let process = fill_in(&given, &first()).unwrap();
        assert!(process.no_new_privileges);
        assert_eq!(process.capabilities, first().capabilities);
    }
}
