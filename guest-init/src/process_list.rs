//! Lists the container's processes for `agentvm top`, from the guest's `/proc`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use agentvm_protocol::processes::{MAX_COMMAND_LEN, MAX_PROCESSES, ProcessInfo, ProcessList};
use agentvm_sys::mount::Tree;

const MAX_PASSWD_LEN: usize = 1 << 20;
/// For `stat` and `status`.
const MAX_STATUS_LEN: usize = 16 << 10;

/// Processes come and go meanwhile, so one that cannot be read is left out.
pub fn read() -> ProcessList {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let mut found = pids.filter_map(|pid| Some((pid, describe(pid)?)));
    let mut listed: Vec<_> = found.by_ref().take(MAX_PROCESSES).collect();
    listed.sort_by_key(|(_, process)| process.pid);
    let passwd = listed.first().and_then(|&(init, _)| passwd_of(init)).unwrap_or_default();
    let names = user_names(&passwd);
    let named = listed.into_iter().map(|(_, process)| ProcessInfo {
        user: names.get(&process.uid).map(|&name| name.into()),
        ..process
    });
    ProcessList::new(named.collect(), found.count() as u64)
}

fn describe(pid: u32) -> Option<ProcessInfo> {
    let read = |name, limit| read_text(format!("/proc/{pid}/{name}"), limit);
    let (status, stat) = (read("status", MAX_STATUS_LEN)?, read("stat", MAX_STATUS_LEN)?);
    let mut process = parse(&status, &stat, rustix::param::clock_ticks_per_second())?;
    let arguments = read("cmdline", MAX_COMMAND_LEN).filter(|text| !text.is_empty());
    if let Some(arguments) = arguments {
        process.command = arguments.trim_end_matches('\0').replace('\0', " ");
    }
    Some(process)
}

/// `None` for the kernel's threads and our own processes, which have no PID in the container.
/// The command is the name in brackets, as `ps` shows a process that has no arguments.
fn parse(status: &str, stat: &str, ticks_per_second: u64) -> Option<ProcessInfo> {
    let word = |key: &str, index| {
        status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().nth(index)
    };
    // The name may hold spaces and parentheses.
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let ticks = fields.split_whitespace().skip(11).take(2).flat_map(str::parse::<u64>);
    let resident_kib = word("VmRSS:", 0).and_then(|kib| kib.parse::<u64>().ok());
    Some(ProcessInfo {
        pid: word("NSpid:", 1)?.parse().ok()?,
        uid: word("Uid:", 1)?.parse().ok()?,
        user: None,
        state: word("State:", 0)?.parse().ok()?,
        cpu_milliseconds: (ticks.sum::<u64>() * 1000).checked_div(ticks_per_second)?,
        memory_bytes: resident_kib.unwrap_or(0) << 10,
        command: format!("[{name}]"),
    })
}

/// The `/etc/passwd` that this process sees. A FIFO or a device in its place would hold us.
fn passwd_of(pid: u32) -> Option<String> {
    let root = File::open(format!("/proc/{pid}/root")).ok()?;
    let file = File::from(Tree::new(root.as_fd()).find(Path::new("/etc/passwd")).ok()?);
    file.metadata().ok().filter(fs::Metadata::is_file)?;
    read_text(format!("/proc/self/fd/{}", file.as_raw_fd()), MAX_PASSWD_LEN)
}

/// As in the C library, the first line for a uid counts.
fn user_names(passwd: &str) -> BTreeMap<u32, &str> {
    let users = passwd.lines().rev().filter_map(|line| {
        let mut fields = line.split(':');
        let (name, uid) = (fields.next()?, fields.nth(1)?);
        Some((uid.parse().ok()?, name))
    });
    users.collect()
}

fn read_text(path: String, limit: usize) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(limit as u64).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const STAT: &str = "40 (a) R (b) S 1 40 40 0 -1 4194560 90 0 0 0 150 25 7 7 20 0 1 0 300";

    #[test]
    fn a_process_is_described_as_its_container_sees_it() {
        let status = "State:\tS (sleeping)\nUid:\t5\t6\t6\t6\nNSpid:\t40\t7\t1\nVmRSS:\t  8 kB\n";
        let expected = ProcessInfo {
            pid: 7,
            uid: 6,
            user: None,
            state: 'S',
            cpu_milliseconds: 1750,
            memory_bytes: 8192,
            command: "[a) R (b]".into(),
        };
        assert_eq!(parse(status, STAT, 100), Some(expected));
        assert_eq!(parse(&status.replace("\t7\t1", ""), STAT, 100), None);
    }

    #[test]
    fn a_uid_has_the_name_on_its_first_line() {
        let names = user_names("root:x:0:0\n\nbroken\ntoor:x:0:0\nann:x:7:1");
        assert_eq!(names, [(0, "root"), (7, "ann")].into());
    }
}
