//! Finds the QEMU program, checks its version, and builds its arguments.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::jail::{FIRMWARE, RAM};
use crate::arch::host::CounterMeter;
use crate::arch::layout::Slot;
use crate::arch::qemu::{self as machine, DEBIAN_PACKAGE};
use crate::machine::virtio::{Files, Net};
use crate::plan::Shape;

/// QEMU's major and minor version.
pub type Version = (u64, u64);

/// Older versions cannot migrate vhost-user-fs.
pub const FIRST_TO_SAVE: Version = (8, 2);

/// The most that translated code may take, in MiB. The host's cgroup pays for it.
const TRANSLATION_CACHE_MIB: u32 = 128;

/// QEMU's ends of its connections.
pub struct Sockets {
    pub control: UnixStream,
    pub network: UnixStream,
    pub files: UnixStream,
    pub monitor: UnixStream,
}

impl Sockets {
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 4] {
        [&self.control, &self.network, &self.files, &self.monitor].map(AsFd::as_fd)
    }
}

pub fn locate(program: &Path) -> Result<PathBuf> {
    program.canonicalize().with_context(|| {
        format!("the emulator backend needs {}; install {DEBIAN_PACKAGE}", program.display())
    })
}

pub fn can_save(program: &Path) -> Result<bool> {
    let output = Command::new(program).arg("--version").stdin(Stdio::null()).output();
    let version =
        output.ok().and_then(|output| parse_version(str::from_utf8(&output.stdout).ok()?));
    let version = version.with_context(|| {
        format!("{} does not work as QEMU; install {DEBIAN_PACKAGE}", program.display())
    })?;
    Ok(version >= FIRST_TO_SAVE)
}

fn parse_version(text: &str) -> Option<Version> {
    let mut numbers = text.strip_prefix("QEMU emulator version ")?.split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

pub fn kernel_parameters(meter: &CounterMeter) -> String {
    let rates = machine::kernel_parameters(meter);
    // QEMU drops translated code when the guest writes over it, but never sees the file server's
    // writes. Unless cleared first, a page that once held a program would go on running that one.
    let memory = "init_on_alloc=1";
    // A vCPU that spins takes QEMU's global lock on each turn, and so holds up the one it waits for.
    format!("{rates} {memory} mutex.spin=0 rwsem.spin=0")
}

pub fn arguments(
    shape: Shape,
    is_restoring: bool,
    sockets: &Sockets,
    console: BorrowedFd<'_>,
) -> Vec<String> {
    let [control, network, files, monitor] = sockets.descriptors().map(|fd| fd.as_raw_fd());
    let (console, memory_mib, vcpus) = (console.as_raw_fd(), shape.max_memory_mib(), shape.vcpus);
    let bus = |slot: Slot| format!("bus=virtio-mmio-bus.{}", slot as u8);
    let mac = Net::MAC.map(|byte| format!("{byte:02x}")).join(":");
    let (mtu, tag, queue_size) = (Net::MTU, agentvm_protocol::FS_TAG, Files::QUEUES[0]);

    let lines = [
        "-nodefaults -no-user-config -display none -no-reboot -S".into(),
        "-sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny".into(),
        machine::ARGUMENTS.join(" "),
        "-machine suppress-vmdesc=on,dump-guest-core=off".into(),
        format!("-accel tcg,thread=multi,tb-size={TRANSLATION_CACHE_MIB} -smp {vcpus}"),
        format!("-m {memory_mib}M -machine memory-backend=ram -bios /{FIRMWARE}"),
        format!("-object memory-backend-file,id=ram,mem-path=/{RAM},size={memory_mib}M,share=on"),
        "-global virtio-mmio.force-legacy=false -global migration.announce-rounds=0".into(),
        format!("-chardev socket,id=monitor,fd={monitor} -mon monitor,mode=control"),
        format!("-add-fd fd={console},set=1"),
        "-chardev file,id=console,path=/dev/fdset/1,append=on -serial chardev:console".into(),
        format!("-chardev socket,id=control,fd={control}"),
        format!("-device virtio-serial-device,max_ports=2,{}", bus(Slot::Console)),
        "-device virtserialport,nr=1,chardev=control".into(),
        format!("-chardev socket,id=files,fd={files} -device"),
        format!(
            "vhost-user-fs-device,chardev=files,tag={tag},queue-size={queue_size},{}",
            bus(Slot::Files)
        ),
        format!("-netdev stream,id=network,server=off,addr.type=fd,addr.str={network} -device"),
        format!(
            "virtio-net-device,netdev=network,mac={mac},host_mtu={mtu},status=off,ctrl_vq=off,\
             ctrl_rx=off,ctrl_vlan=off,ctrl_rx_extra=off,ctrl_mac_addr=off,\
             ctrl_guest_offloads=off,guest_announce=off,{}",
            bus(Slot::Network)
        ),
        format!("-device virtio-balloon-device,free-page-reporting=on,{}", bus(Slot::Balloon)),
        if is_restoring { "-incoming defer" } else { "" }.into(),
    ];
    lines.iter().flat_map(|line| line.split_whitespace()).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        let version = |text| parse_version(&format!("QEMU emulator version {text}\nCopyright"));
        assert!(version("10.0.2 (Debian 1:10.0.2+ds-2)").unwrap() >= FIRST_TO_SAVE);
        assert!(version("7.2.19").unwrap() < FIRST_TO_SAVE);
        assert_eq!(parse_version("true (GNU coreutils) 9.1"), None);
    }
}
