//! Drives one OCI runtime for `doctor --bench`, by the command line that engines use.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use agentvm_sys::{errors, fd, process};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::process::Pid;

use super::{Task, bundle};

/// Long enough for a first start on the emulator, which builds a template.
const TIMEOUT: Duration = Duration::from_secs(120);
/// The two bundles, which also name their containers.
const SHELL: &str = "shell";
const START: &str = "start";

/// A runtime, with a container whose shell waits for commands. Dropping it removes its containers.
pub struct Runtime {
    name: &'static str,
    /// The program and its first arguments.
    words: Vec<OsString>,
    folder: PathBuf,
    shell: Option<Child>,
}

impl Runtime {
    pub fn start(name: &'static str, words: Vec<OsString>, scratch: &Path) -> Result<Self> {
        let folder = scratch.join(name);
        let work = folder.join("work");
        bundle::make_work_folder(&work)
            .and_then(|()| bundle::make(&folder.join(SHELL), "/bin/sh", &work))
            .and_then(|()| bundle::make(&folder.join(START), "/bin/true", &work))
            .with_context(|| format!("fill {}", folder.display()))?;
        let mut runtime = Self { name, words, folder, shell: None };
        let shell = runtime.run(SHELL)?.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        runtime.shell = Some(shell.with_context(|| format!("run {name}"))?);
        runtime.time(Task::Script(":"))?;
        Ok(runtime)
    }

    pub fn time(&mut self, task: Task) -> Result<Duration> {
        let began = Instant::now();
        let outcome = match task {
            Task::Start => finish(&mut self.run(START)?),
            Task::Exec => finish(self.command()?.args(["exec", &self.id(SHELL), "/bin/true"])),
            Task::Script(script) => self.ask_shell(script),
        };
        outcome.map(|()| began.elapsed()).map_err(|error| self.explain(&error))
    }

    /// A container's cgroup is named after it, whatever its state root is.
    fn id(&self, bundle: &str) -> String {
        format!("bench-{}-{bundle}-{}", self.name, std::process::id())
    }

    fn command(&self) -> Result<Command> {
        let log = File::options().create(true).append(true).open(self.folder.join("log"))?;
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).arg("--root").arg(self.folder.join("state"));
        // A runtime that finds it waits for the container to say that it is ready.
        command.env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        Ok(command)
    }

    fn run(&self, bundle: &str) -> Result<Command> {
        let mut command = self.command()?;
        command.args(["run", "--bundle"]).arg(self.folder.join(bundle)).arg(self.id(bundle));
        Ok(command)
    }

    /// Scripts print only zeros, so a line end marks their success. A failure ends the shell.
    fn ask_shell(&mut self, script: &str) -> Result<()> {
        let pipes = self.shell.as_mut().and_then(|it| it.stdin.as_mut().zip(it.stdout.as_mut()));
        let (input, output) = pipes.context("its container has ended")?;
        let line = format!("if {script}; then echo; else exit; fi\n");
        input.write_all(line.as_bytes()).ok().context("its container has ended")?;
        let (deadline, mut buffer) = (Instant::now() + TIMEOUT, vec![0; 64 << 10]);
        loop {
            let is_ready = Instant::now() < deadline
                && fd::poll_until(&mut [PollFd::new(output, PollFlags::IN)], Some(deadline))?;
            ensure!(is_ready, "it did not answer in {} s", TIMEOUT.as_secs());
            let len = output.read(&mut buffer)?;
            if *buffer[..len].last().context("its container has ended")? == b'\n' {
                return Ok(());
            }
        }
    }

    /// Prefers the last thing that the runtime or its container has said.
    fn explain(&self, error: &anyhow::Error) -> anyhow::Error {
        let log = fs::read(self.folder.join("log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let reason = log.lines().next_back().map_or_else(|| error.to_string(), errors::printable);
        anyhow!("{} failed: {reason}", self.name)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // The shell ends with its input.
        if let Some(mut shell) = self.shell.take() {
            drop((shell.stdin.take(), shell.stdout.take()));
            let _ = wait(shell, Duration::from_secs(10));
        }
        for bundle in [SHELL, START] {
            let delete = |mut it: Command| finish(it.args(["delete", "--force", &self.id(bundle)]));
            let _ = self.command().and_then(delete);
        }
    }
}

fn finish(command: &mut Command) -> Result<()> {
    wait(command.spawn()?, TIMEOUT)
}

/// Kills a child that takes longer than `limit`.
fn wait(mut child: Child, limit: Duration) -> Result<()> {
    let has_ended = process::Child::open(Pid::from_child(&child))?.ends_within(limit)?;
    if !has_ended {
        child.kill()?;
    }
    let status = child.wait()?;
    ensure!(has_ended, "it did not end in {} s", limit.as_secs());
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}
