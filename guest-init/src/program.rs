//! Finds the program and settles its environment, with the error phrases that engines look for.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;

use agentvm_protocol::spec::Process;
use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{Access, AtFlags, CWD};

const MAX_PASSWD_LEN: u64 = 16 << 20;

/// An executable that has been found, with the arguments and environment to execute it with.
pub struct Program {
    path: CString,
    args: Vec<CString>,
    env: Vec<CString>,
}

/// The process's variables, the last of each name winning, with `HOME` from the image if unset.
pub fn environment(process: &Process) -> Vec<String> {
    let mut env = deduplicate(&process.env);
    if value_of(&env, "HOME").is_none_or(str::is_empty) {
        // The image may have put a FIFO there.
        let passwd = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/etc/passwd");
        let home = passwd.ok().and_then(|file| home_of(process.uid, file));
        env.retain(|pair| pair != "HOME=");
        env.push(format!("HOME={}", home.as_deref().unwrap_or("/")));
    }
    env
}

impl Program {
    /// To be called with the process's final credentials and working directory.
    pub fn find(args: &[String], env: &[String]) -> Result<Self> {
        let name = args.first().context("args must not be empty")?;
        let path = search(name, value_of(env, "PATH").unwrap_or_default())
            .with_context(|| format!("exec: {name:?}"))?;
        let to_c = |texts: &[String]| {
            texts.iter().map(|text| CString::new(text.as_str())).collect::<Result<_, _>>()
        };
        Ok(Self { path: CString::new(path)?, args: to_c(args)?, env: to_c(env)? })
    }

    /// Returns only if it fails.
    pub fn execute(&self) -> anyhow::Error {
        let Err(errno) = nix::unistd::execve(&self.path, &self.args, &self.env);
        anyhow!(io::Error::from(errno)).context(format!("exec {}", self.path.to_string_lossy()))
    }
}

fn search(name: &str, search_path: &str) -> Result<String> {
    if name.contains('/') {
        return check_executable(name).map(|()| name.to_owned());
    }
    let directories = search_path.split(':').filter(|_| !search_path.is_empty());
    directories
        .map(|directory| format!("{}/{name}", if directory.is_empty() { "." } else { directory }))
        .find(|path| check_executable(path).is_ok())
        .context("executable file not found in $PATH")
}

fn check_executable(path: &str) -> Result<()> {
    if fs::metadata(path).with_context(|| format!("stat {path}"))?.is_dir() {
        bail!("is a directory: permission denied");
    }
    match rustix::fs::accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS) {
        // The container's seccomp filter may forbid the question. Then exec will answer it.
        Ok(()) | Err(rustix::io::Errno::NOSYS | rustix::io::Errno::PERM) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn value_of<'a>(env: &'a [String], name: &str) -> Option<&'a str> {
    env.iter().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}

fn deduplicate(env: &[String]) -> Vec<String> {
    let mut positions = std::collections::BTreeMap::new();
    let mut unique: Vec<String> = Vec::new();
    for pair in env {
        let position = *positions.entry(pair.split('=').next()).or_insert(unique.len());
        match unique.get_mut(position) {
            Some(earlier) => earlier.clone_from(pair),
            None => unique.push(pair.clone()),
        }
    }
    unique
}

/// Parsed here because a static glibc would load the image's NSS modules.
fn home_of(uid: u32, passwd: impl Read) -> Option<String> {
    let lines = BufReader::new(passwd.take(MAX_PASSWD_LEN)).split(b'\n').map_while(Result::ok);
    lines.into_iter().find_map(|line| {
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.trim().split(':');
        (fields.nth(2)?.parse() == Ok(uid)).then(|| fields.nth(2).unwrap_or_default().to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use agentvm_sys::errors::one_line;

    #[test]
    fn the_last_value_wins_in_the_first_ones_place() {
        assert_eq!(deduplicate(&["A=1", "B=2", "A=3=4"].map(String::from)), ["A=3=4", "B=2"]);
    }

    #[test]
    fn home_comes_from_the_first_line_with_the_uid() {
        let passwd =
            b"broken\n\xff:x:5:5::/five:/bin/sh\nroot:x:0:0::/root:\ntoor:x:0:0::/other:\n";
        assert_eq!(home_of(0, &passwd[..]).unwrap(), "/root");
        assert_eq!(home_of(5, &passwd[..]).unwrap(), "/five");
        assert_eq!(home_of(6, &passwd[..]), None);
    }

    #[test]
    fn failures_use_the_phrases_that_engines_know() {
        let failure = |name| one_line(&search(name, "/nowhere:/bin").unwrap_err());
        assert_eq!(search("sh", "/nowhere:/bin").unwrap(), "/bin/sh");
        assert_eq!(failure("no-such"), "executable file not found in $PATH");
        assert_eq!(failure("/no/such"), "stat /no/such: no such file or directory");
        assert_eq!(failure("/etc/passwd"), "permission denied");
    }
}
