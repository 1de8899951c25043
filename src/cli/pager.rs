//! Output that may be long, which on a terminal goes through the user's pager.

use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};

use crate::jail::caller;

/// The variable that carries the user's `PATH` through sudo, which sets one of its own.
pub const USERS_PATH: &str = "AGENTVM_PAGER_PATH";

/// Output that fits into a pipe goes in one write, so that its fate does not depend on timing.
const PIPE_LEN: usize = 64 << 10;

/// Once its reader has had enough, the rest is dropped in silence.
pub struct Pager {
    out: BufWriter<Box<dyn Write>>,
    process: Option<Child>,
    has_reader_left: bool,
}

impl Pager {
    pub fn open(is_wanted: bool) -> Self {
        let mut process = (is_wanted && io::stdout().is_terminal()).then(spawn).flatten();
        let out: Box<dyn Write> = match process.as_mut().and_then(|it| it.stdin.take()) {
            Some(pipe) => Box::new(pipe),
            None => Box::new(io::stdout()),
        };
        Self { out: BufWriter::with_capacity(PIPE_LEN, out), process, has_reader_left: false }
    }

    pub fn has_reader_left(&self) -> bool {
        self.has_reader_left
    }

    /// Waits for the pager to end, and returns whether all of the output has reached the reader.
    pub fn finish(mut self) -> Result<bool> {
        self.flush()?;
        if let Some(status) = self.close()? {
            ensure!(
                status.success(),
                "the pager failed ({status}); check $PAGER, or add --no-pager"
            );
        }
        Ok(!self.has_reader_left)
    }

    fn close(&mut self) -> io::Result<Option<std::process::ExitStatus>> {
        self.out = BufWriter::new(Box::new(io::sink()));
        self.process.take().map(|mut it| it.wait()).transpose()
    }

    fn unless_unread<T>(&mut self, written: io::Result<T>, otherwise: T) -> io::Result<T> {
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                *self.out.get_mut() = Box::new(io::sink());
                self.has_reader_left = true;
                Ok(otherwise)
            }
            written => written,
        }
    }
}

fn spawn() -> Option<Child> {
    let mut command = match std::env::var_os("PAGER") {
        Some(pager) if pager.is_empty() => return None,
        Some(pager) => {
            let mut shell = Command::new("/bin/sh");
            shell.arg("-c").arg(pager);
            shell
        }
        None => Command::new("less"),
    };
    // As under git: colours pass, and what fits on one screen just stays there.
    command.env("LESS", std::env::var_os("LESS").unwrap_or("FRX".into()));
    // A pager can run programs, and shows text that a guest wrote.
    if let Some(user) = caller::sudo_user() {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw()).env("HOME", &user.dir);
        command.envs(["USER", "LOGNAME"].map(|name| (name, &user.name)));
        command.envs(std::env::var_os(USERS_PATH).map(|path| ("PATH", path)));
    }
    command.stdin(Stdio::piped()).spawn().ok()
}

impl Write for Pager {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes);
        self.unless_unread(written, bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let flushed = self.out.flush();
        self.unless_unread(flushed, ())
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
