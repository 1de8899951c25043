//! Reads a secret's value. No error quotes it.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use agentvm_sys::fd::poll_until;
use agentvm_sys::process::Child;
use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal};

use crate::jail::caller;

const MAX_LEN: usize = 16 << 10;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

pub fn read_file(path: &Path) -> Result<String> {
    let bytes = caller::read_trusted(path, MAX_LEN as u64)?;
    let bytes =
        bytes.with_context(|| format!("{} is missing; put the key in it", path.display()))?;
    let value = decode(&bytes).and_then(|text| {
        ensure!(!text.contains(['\r', '\n']), "the file has several lines; leave only the key");
        check(text)
    });
    value.with_context(|| path.display().to_string())
}

/// The key in a variable's value, or in what a user has typed.
pub fn parse(bytes: &[u8]) -> Result<String> {
    ensure!(bytes.len() <= MAX_LEN, "the secret is over {MAX_LEN} bytes; copy the key again");
    decode(bytes).and_then(check)
}

/// The first line that it prints, as `pass` has it. It is ended early if `owner` hangs up.
pub fn run_command(words: &[String], owner: BorrowedFd<'_>) -> Result<String> {
    let (program, arguments) = words.split_first().context("the command is empty")?;
    let mut command = Command::new(program);
    command.args(arguments).process_group(0).stdin(Stdio::null()).stderr(Stdio::null());
    // Docker gives a runtime no home, and password managers need one.
    if std::env::var_os("HOME").is_none()
        && let Ok(Some(user)) = nix::unistd::User::from_uid(caller::outer_uid().into())
    {
        command.env("HOME", user.dir);
    }
    let mut child =
        command.stdout(Stdio::piped()).spawn().with_context(|| format!("run {program}"))?;
    let output = collect(&mut child, owner);
    if output.is_err() {
        let _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
    }
    let status = child.wait()?;
    let value = output.and_then(|output| {
        ensure!(status.success(), "the process ended with {status}; run it by hand to see why");
        check(decode(&output)?.lines().next().unwrap_or_default().trim())
    });
    value.with_context(|| format!("the command {program}"))
}

/// Reads until the process ends, since an agent that it starts may keep the pipe.
fn collect(child: &mut std::process::Child, owner: BorrowedFd<'_>) -> Result<Vec<u8>> {
    let process = Child::open(Pid::from_child(child))?;
    let (mut pipe, mut output) = (child.stdout.take(), Vec::new());
    let deadline = Instant::now() + COMMAND_TIMEOUT;
    loop {
        let mut fds =
            vec![PollFd::new(&owner, PollFlags::RDHUP), PollFd::new(&process, PollFlags::IN)];
        fds.extend(pipe.iter().map(|pipe| PollFd::from_borrowed_fd(pipe.as_fd(), PollFlags::IN)));
        ensure!(poll_until(&mut fds, Some(deadline))?, "the process took over {COMMAND_TIMEOUT:?}");
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        match (&ready[..], &mut pipe) {
            ([true, ..], _) => bail!("the sandbox has ended"),
            ([_, _, true], Some(open)) => {
                let mut buffer = [0; 4096];
                let len = open.read(&mut buffer)?;
                output.extend(&buffer[..len]);
                ensure!(output.len() <= MAX_LEN, "the process printed over {MAX_LEN} bytes");
                pipe.take_if(|_| len == 0);
            }
            _ => return Ok(output),
        }
    }
}

fn decode(bytes: &[u8]) -> Result<&str> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    Ok(text
        .context("the secret is not UTF-8; save it as UTF-8")?
        .trim_start_matches('\u{feff}')
        .trim())
}

fn check(value: &str) -> Result<String> {
    ensure!(!value.is_empty(), "the secret is empty; put the key there");
    ensure!(
        value.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' '),
        "the secret has a character that a header cannot hold; copy the key again"
    );
    let is_quoted = value.len() > 1
        && ['"', '\''].iter().any(|&it| value.starts_with(it) && value.ends_with(it));
    let is_assignment =
        value.trim_start_matches("export ").split_once('=').is_some_and(|(name, rest)| {
            let is_variable = name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
            is_variable && name.contains('_') && !rest.trim_matches('=').is_empty()
        });
    ensure!(!is_quoted && !is_assignment, "leave only the key, without quotes or NAME=");
    Ok(value.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_read_as_editors_save_it_or_the_cause_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            read_file(file.path()).map_err(|error| format!("{error:#}"))
        };
        for bytes in ["k3y=", "k3y=\n", "\u{feff}k3y=\r\n\r\n", " k3y=\u{a0}\n"] {
            assert_eq!(read(bytes.as_bytes()).as_deref(), Ok("k3y="));
        }
        for (bytes, cause) in [
            (&b"\n"[..], "empty"),
            (b"k3y\nx", "several lines"),
            (b"\xff\xfek\0", "UTF-8"),
            (b"k3y\x1b", "cannot hold"),
            (b"\"k3y\"", "quotes"),
            (b"API_KEY=k3y", "NAME="),
        ] {
            let error = read(bytes).unwrap_err();
            assert!(error.contains(cause) && !error.contains("k3y"), "{error}");
        }
    }

    #[test]
    fn a_command_gives_its_first_line_or_its_status() {
        let (owner, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
        let run =
            |script: &str| run_command(&["sh", "-c", script].map(String::from), owner.as_fd());
        assert_eq!(run("echo key; echo user: me").unwrap(), "key");
        assert!(format!("{:#}", run("echo key; exit 3").unwrap_err()).contains("status: 3"));
        assert!(format!("{:#}", run("yes").unwrap_err()).contains("printed over"));
    }
}
