//! Runs an OCI hook. `startContainer` hooks run in the guest, and the rest on the host.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::fs::MemfdFlags;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use crate::process::Child;

/// How much of a failed hook's output is quoted.
const MAX_QUOTED: u64 = 2048;

/// An OCI hook: a program with its arguments, environment and time limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hook {
    pub path: PathBuf,
    pub args: Vec<String>,
    /// Without one, the hook inherits ours, as under runc.
    pub env: Option<Vec<String>>,
    pub timeout_seconds: Option<u64>,
}

/// Runs each hook in turn, with `state` on its standard input, until one fails.
pub fn run_all(stage: &str, hooks: &[Hook], state: &str) -> Result<()> {
    hooks.iter().enumerate().try_for_each(|(index, hook)| {
        hook.run(state).with_context(|| format!("error running {stage} hook #{index}"))
    })
}

impl Hook {
    fn run(&self, state: &str) -> Result<()> {
        // Files, not pipes: a hook need not read its input, nor its daemons close its output.
        let [mut input, stdout, stderr] = [scratch_file()?, scratch_file()?, scratch_file()?];
        input.write_all(state.as_bytes())?;
        input.rewind()?;

        let mut command = Command::new(&self.path);
        if let Some((name, rest)) = self.args.split_first() {
            command.arg0(name).args(rest);
        }
        if let Some(env) = &self.env {
            command.env_clear().envs(env.iter().filter_map(|pair| pair.split_once('=')));
        }
        command.stdin(input).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        // SAFETY: the closure makes only async-signal-safe calls.
        unsafe { command.pre_exec(crate::signal::restore_defaults) };
        let mut child =
            command.spawn().with_context(|| format!("fork/exec {}", self.path.display()))?;

        if let Some(seconds) = self.timeout_seconds
            && !Child::open(Pid::from_child(&child))?.ends_within(Duration::from_secs(seconds))?
        {
            child.kill()?;
            child.wait()?;
            bail!("hook ran past specified timeout of {seconds}.0s");
        }
        let status = child.wait()?;
        let outcome = match (status.code(), status.signal()) {
            (Some(0), _) => return Ok(()),
            (Some(code), _) => format!("exit status {code}"),
            (None, signal) => format!("signal: {}", describe_signal(signal.unwrap_or_default())),
        };
        bail!("{outcome}, stdout: {}, stderr: {}", quote(stdout)?, quote(stderr)?)
    }
}

/// In the words that Go, and so runc, has for the signals that commonly end a hook.
fn describe_signal(number: i32) -> String {
    match number {
        libc::SIGABRT => "aborted".into(),
        libc::SIGKILL => "killed".into(),
        libc::SIGSEGV => "segmentation fault".into(),
        libc::SIGSYS => "bad system call".into(),
        libc::SIGTERM => "terminated".into(),
        other => other.to_string(),
    }
}

fn scratch_file() -> Result<File> {
    Ok(rustix::fs::memfd_create("hook", MemfdFlags::CLOEXEC)?.into())
}

fn quote(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_QUOTED).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim_end().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::errors::one_line;

    fn shell(script: &str) -> Hook {
        let args = ["sh", "-c", script].map(String::from).to_vec();
        Hook { path: "/bin/sh".into(), args, ..Hook::default() }
    }

    #[test]
    fn a_failure_names_the_hook_and_quotes_its_output() {
        let failing =
            Hook { env: Some(vec!["A=b".into()]), ..shell("/bin/cat; echo $A >&2; exit 3") };
        let error = run_all("prestart", &[shell("true"), failing], "{}").unwrap_err();
        let expected = "error running prestart hook #1: exit status 3, stdout: {}, stderr: b";
        assert_eq!(one_line(&error), expected);
    }

    #[test]
    fn a_hook_is_ended_at_its_timeout() {
        let slow = Hook { timeout_seconds: Some(0), ..shell("exec sleep 600") };
        assert!(one_line(&run_all("poststop", &[slow], "").unwrap_err()).contains("timeout"));
    }
}
