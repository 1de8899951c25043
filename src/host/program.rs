//! Runs another program for its output, with a deadline, since an engine can hang.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use agentvm_sys::process::Child;
use anyhow::{Context, Result, bail};
use rustix::process::Pid;

const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// What a program that succeeded has written.
#[derive(Debug)]
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// The error is the program's own complaint. Its output goes to files, because a process that it
/// leaves behind would hold a pipe open.
pub fn run(command: &mut Command, limit: Duration) -> Result<Printed> {
    let name = Path::new(command.get_program()).file_name().unwrap_or_default();
    let name = name.to_string_lossy().into_owned();
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.spawn().with_context(|| format!("run {name}"))?;
    if !Child::open(Pid::from_child(&child))?.ends_within(limit)? {
        child.kill().and_then(|()| child.wait())?;
        bail!("{name} did not finish in {}", humantime::format_duration(limit));
    }
    let printed = Printed { stdout: read(stdout)?, stderr: read(stderr)? };
    if !child.wait()?.success() {
        bail!("{}", complaint(&printed.stderr).unwrap_or(&format!("{name} failed")));
    }
    Ok(printed)
}

fn read(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The first line that speaks of an error, or else the last.
fn complaint(stderr: &str) -> Option<&str> {
    let lines = || stderr.lines().filter(|it| !it.trim().is_empty() && !it.contains("level=warn"));
    lines().find(|line| line.to_lowercase().contains("error")).or_else(|| lines().next_back())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, limit: Duration) -> Result<Printed> {
        run(Command::new("sh").args(["-c", script]), limit)
    }

    #[test]
    fn a_program_gives_its_output_its_complaint_or_runs_out_of_time() {
        let long = Duration::from_secs(60);
        assert_eq!(shell("echo out; echo err >&2", long).unwrap().stdout, "out\n");
        let script = "printf 'level=warning error\\nError: no\\nSee --help\\n' >&2; exit 1";
        assert_eq!(shell(script, long).unwrap_err().to_string(), "Error: no");
        assert_eq!(shell("exit 1", long).unwrap_err().to_string(), "sh failed");
        let late = shell("exec sleep 60", Duration::from_millis(10)).unwrap_err();
        assert_eq!(late.to_string(), "sh did not finish in 10ms");
    }
}
