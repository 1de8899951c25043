//! What the host's `/proc` says of a process.

use std::fmt::Display;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

/// The unit of CPU time, which is the same on every host that we run on.
const TICKS_PER_SECOND: f64 = 100.0;

/// Empty if the process has gone.
pub fn read(pid: i32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

/// A number that processes in the same namespace share. `process` is a pid or "self".
pub fn namespace(process: impl Display, kind: &str) -> io::Result<u64> {
    Ok(fs::metadata(format!("/proc/{process}/ns/{kind}"))?.ino())
}

/// The fields of a `stat` file after the process's name, which may hold anything.
pub fn stat_fields(stat: &str) -> impl Iterator<Item = &str> {
    stat.rsplit_once(')').map_or("", |(_, rest)| rest).split_whitespace()
}

/// Whether a `stat` file is that of one of the kernel's own threads.
pub fn is_kernel_thread(stat: &str) -> bool {
    const PF_KTHREAD: u32 = 0x0020_0000;
    let flags = stat_fields(stat).nth(6).and_then(|flags| flags.parse::<u32>().ok());
    flags.is_some_and(|flags| flags & PF_KTHREAD != 0)
}

/// A process and its descendants, counted as a cgroup would count them.
pub struct ProcessTree(Vec<i32>);

impl ProcessTree {
    pub fn of(pid: i32) -> Self {
        let mut members = vec![pid];
        for child in read(pid, &format!("task/{pid}/children")).split_whitespace() {
            members.extend(child.parse().into_iter().flat_map(|child| Self::of(child).0));
        }
        Self(members)
    }

    /// In user and kernel mode, with that of the children that they have waited for.
    pub fn cpu_seconds(&self) -> f64 {
        let ticks = |&pid: &i32| -> u64 {
            stat_fields(&read(pid, "stat")).skip(11).take(4).flat_map(str::parse::<u64>).sum()
        };
        self.0.iter().map(ticks).sum::<u64>() as f64 / TICKS_PER_SECOND
    }

    /// The sum of these lines of each one's `status` file.
    pub fn memory_bytes(&self, keys: &[&str]) -> u64 {
        let kib = |line: &str| {
            let (_, figure) = line.split_once(':').filter(|(key, _)| keys.contains(key))?;
            figure.trim_end_matches("kB").trim().parse::<u64>().ok()
        };
        let of = |&pid: &i32| read(pid, "status").lines().filter_map(kib).sum::<u64>();
        self.0.iter().map(of).sum::<u64>() << 10
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_shift_the_fields() {
        assert_eq!(stat_fields("7 (a) R 9 (b) S 1\n").collect::<Vec<_>>(), ["S", "1"]);
    }

    #[test]
    fn a_kernel_thread_is_known_by_its_flags() {
        assert!(is_kernel_thread("2 (kthreadd) S 0 0 0 0 -1 2129984 0 0 0 0\n"));
        assert!(!is_kernel_thread(&read(std::process::id().cast_signed(), "stat")));
        assert!(!is_kernel_thread(""));
    }

    #[test]
    fn only_the_named_figures_count() {
        let tree = ProcessTree::of(std::process::id().cast_signed());
        assert!(tree.memory_bytes(&["RssAnon"]) > 0);
        assert_eq!(tree.memory_bytes(&["Rss"]), 0);
    }
}
