//! Resets the TCP connections that a restored guest had with the outside.
//!
//! The broker no longer knows them. It would answer a packet with a reset, but a process that only
//! waits to read sends none.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

const LISTENING: &str = "0A";
/// How `/proc/net/tcp6` begins an IPv4 address.
const IPV4_MAPPED: &str = "0000000000000000FFFF0000";

/// The workload is frozen. A process that cannot be examined keeps its connections.
pub fn reset() {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids: Vec<i32> = processes.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    let namespace = |pid| Some((fs::metadata(format!("/proc/{pid}/ns/net")).ok()?.ino(), pid));
    let one_of_each: HashMap<u64, i32> = pids.iter().copied().filter_map(namespace).collect();
    let tables = one_of_each.values().flat_map(|pid| {
        ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")))
    });
    let orphans = orphans(&tables.flatten().collect::<String>());
    if orphans.is_empty() {
        return;
    }
    for pid in pids {
        for entry in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            let target = fs::read_link(entry.path()).unwrap_or_default();
            if target.to_str().is_some_and(|target| orphans.contains(target))
                && let Some(socket) = copy_descriptor(pid, &entry)
            {
                disconnect(&socket);
            }
        }
    }
}

/// The sockets whose other end is not in the tables, as a descriptor's link names them.
fn orphans(tables: &str) -> HashSet<String> {
    let connections = tables.lines().filter_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [_, local, remote, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
        let [local, remote] = [local, remote].map(|it| it.strip_prefix(IPV4_MAPPED).unwrap_or(it));
        (state != LISTENING && local.contains(':')).then_some(((local, remote), inode))
    });
    let connections: HashMap<_, _> = connections.collect();
    let alone = connections.iter().filter(|((a, b), _)| !connections.contains_key(&(b, a)));
    alone.map(|(_, inode)| format!("socket:[{inode}]")).collect()
}

fn copy_descriptor(pid: i32, descriptor: &fs::DirEntry) -> Option<OwnedFd> {
    let process = rustix::process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    let number = descriptor.file_name().to_str()?.parse().ok()?;
    rustix::process::pidfd_getfd(process, number, PidfdGetfdFlags::empty()).ok()
}

/// Whoever uses the socket next gets `ECONNRESET`.
fn disconnect(socket: &OwnedFd) {
    let _ = rustix::net::connect_unspec(socket);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_connections_with_one_end_here_are_orphans() {
        let tables = "\
            sl local_address rem_address st tx_queue rx_queue tr tm->when retrnsmt uid timeout inode
            0: 00000000:0050 00000000:0000 0A 0:0 0:0 0 0 0 10
            1: 0100007F:A000 0100007F:0050 01 0:0 0:0 0 0 0 11
            2: 020011AC:A001 010200C0:01BB 01 0:0 0:0 0 0 0 12
            0: 0000000000000000FFFF00000100007F:0050 0000000000000000FFFF00000100007F:A000 01 0:0 0:0 0 0 0 13";
        assert_eq!(orphans(tables), ["socket:[12]".to_owned()].into());
    }
}
