//! Makes user namespaces, and writes their id maps.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use agentvm_sys::process::{self, CloneFlags};
use anyhow::{Context, Result, ensure};
use oci_spec::runtime::{LinuxIdMapping, LinuxIdMappingBuilder};
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::CapabilitySet;

use crate::plan::IdMaps;

/// False for an ordinary user, who must enter a user namespace before making any other.
pub fn can_make_namespaces() -> bool {
    rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// A new user namespace with no process in it.
pub fn make_namespace(maps: &IdMaps) -> Result<OwnedFd> {
    let (mut reader, writer) = io::pipe()?;
    let mut writer = Some(writer);
    let holder = process::fork_into(CloneFlags::CLONE_NEWUSER, None, || {
        writer.take();
        Ok(reader.read(&mut [0]).map(|_| 0)?)
    })
    .context("make a user namespace")?;
    let path = format!("/proc/{}/ns/user", holder.pid().as_raw_nonzero());
    let namespace = write_maps(holder.pid(), maps).and_then(|()| Ok(File::open(path)?.into()));
    drop(writer);
    holder.wait()?;
    namespace
}

/// The mappings of the user namespace at `path`, which only a process inside it can show.
pub fn read_maps(path: &Path) -> Result<IdMaps> {
    let namespace = File::open(path)?;
    let (ours, mut theirs) = UnixStream::pair()?;
    let mut ours = Some(ours);
    let holder = process::fork(|| {
        ours.take();
        let joined = nix::sched::setns(&namespace, CloneFlags::CLONE_NEWUSER);
        theirs.write_all(&joined.err().map_or(0, |errno| errno as i32).to_ne_bytes())?;
        Ok(theirs.read(&mut [0]).map(|_| 0)?)
    })?;
    drop(theirs);
    let read = |kind| -> Result<Vec<LinuxIdMapping>> {
        let text = fs::read_to_string(format!("/proc/{}/{kind}_map", holder.pid().as_raw_pid()))?;
        let numbers: Vec<u32> =
            text.split_whitespace().map(str::parse).collect::<Result<_, _>>()?;
        let range = |&[inside, outside, size]: &[u32; 3]| {
            Ok(LinuxIdMappingBuilder::default()
                .container_id(inside)
                .host_id(outside)
                .size(size)
                .build()?)
        };
        numbers.as_chunks().0.iter().map(range).collect()
    };
    let mut errno = [0; 4];
    let heard = ours.as_ref().map_or(Ok(()), |mut ours| ours.read_exact(&mut errno));
    let maps = match (heard, i32::from_ne_bytes(errno)) {
        (Ok(()), 0) => read("uid").and_then(|uids| Ok(IdMaps { uids, gids: read("gid")? })),
        (Ok(()), errno) => Err(io::Error::from_raw_os_error(errno).into()),
        (Err(error), _) => Err(error.into()),
    };
    drop(ours);
    holder.wait()?;
    maps
}

pub fn write_maps(pid: Pid, maps: &IdMaps) -> Result<()> {
    let pid = pid.as_raw_nonzero().to_string();
    for (kind, ranges) in [("uid", &maps.uids), ("gid", &maps.gids)] {
        let line = |range: &LinuxIdMapping| {
            format!("{} {} {}\n", range.container_id(), range.host_id(), range.size())
        };
        let text: String = ranges.iter().map(line).collect();
        let is_privileged = can_make_namespaces();
        // An ordinary user may map one id, and needs the setuid helpers for more.
        if is_privileged || matches!(ranges[..], [only] if only.size() == 1) {
            if !is_privileged && kind == "gid" {
                fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
            }
            fs::write(format!("/proc/{pid}/{kind}_map"), &text)
                .with_context(|| format!("write the {kind} mappings"))?;
        } else {
            let helper = format!("new{kind}map");
            let output = Command::new(&helper).arg(&pid).args(text.split_whitespace()).output();
            let output =
                output.with_context(|| format!("run {helper} (install the uidmap package)"))?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        }
    }
    Ok(())
}

/// Makes this process, which has one thread, the root of the user namespace that it is in.
pub fn become_root() -> io::Result<()> {
    match rustix::thread::set_thread_groups(&[]) {
        // A namespace that an ordinary user made keeps that user's groups.
        Ok(()) | Err(Errno::PERM) => {}
        Err(errno) => return Err(errno.into()),
    }
    rustix::thread::set_thread_gid(Gid::ROOT)?;
    Ok(rustix::thread::set_thread_uid(Uid::ROOT)?)
}
