//! Device nodes. One in the guest leads to the guest's driver, never to the host's.

use std::path::Path;

use agentvm_protocol::spec::Device;
use anyhow::{Context, Result, bail};
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};

use super::{DeviceNumber, Host};

/// The character devices of every container.
const STANDARD: [(&str, u32, u32); 6] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
];
/// The guest's other character devices, which a privileged container gets without asking.
const OPTIONAL: [(&str, u32, u32); 5] = [
    ("/dev/kmsg", 1, 11),
    ("/dev/net/tun", 10, 200),
    ("/dev/fuse", 10, 229),
    ("/dev/autofs", 10, 235),
    ("/dev/loop-control", 10, 237),
];
const PTMX: (u32, u32) = (5, 2);
const LOOP_MAJOR: u32 = 7;
const LOOP_DEVICES: u32 = 8;

pub fn translate(
    listed: &[LinuxDevice],
    is_privileged: bool,
    host: &impl Host,
) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for device in listed {
        let path = device.path();
        let number = |value: i64| {
            u32::try_from(value).with_context(|| format!("the number of device {path:?}"))
        };
        let (major, minor) = (number(device.major())?, number(device.minor())?);
        let kind = match device.typ() {
            LinuxDeviceType::B => libc::S_IFBLK,
            LinuxDeviceType::C | LinuxDeviceType::U => libc::S_IFCHR,
            LinuxDeviceType::P => libc::S_IFIFO,
            LinuxDeviceType::A => bail!("device {path:?} has type a; use b, c, u or p"),
        };
        let number = DeviceNumber { is_block: kind == libc::S_IFBLK, major, minor };
        // /dev/ptmx is always a link into the container's own devpts.
        if path != Path::new("/dev/ptmx")
            && (kind == libc::S_IFIFO || admit(number, path, is_privileged, host)?)
        {
            let mode = kind | device.file_mode().unwrap_or(0o666) & 0o7777;
            let (uid, gid) = (device.uid().unwrap_or_default(), device.gid().unwrap_or_default());
            devices.push(Device { path: path.clone(), mode, major, minor, uid, gid });
        }
    }

    let mut implied = implied(is_privileged);
    implied.retain(|default| devices.iter().all(|listed| listed.path != default.path));
    Ok([devices, implied].concat())
}

/// The nodes that a container has without listing them.
fn implied(is_privileged: bool) -> Vec<Device> {
    let node = |mode, (path, major, minor): (&str, u32, u32)| Device {
        path: path.into(),
        mode,
        major,
        minor,
        uid: 0,
        gid: 0,
    };
    let mut nodes = STANDARD.map(|device| node(libc::S_IFCHR | 0o666, device)).to_vec();
    if is_privileged {
        let loop_device =
            |n| node(libc::S_IFBLK | 0o660, (&format!("/dev/loop{n}"), LOOP_MAJOR, n));
        nodes.extend(OPTIONAL.map(|device| node(libc::S_IFCHR | 0o660, device)));
        nodes.extend((0..LOOP_DEVICES).map(loop_device));
    }
    nodes
}

/// Whether to make the node. Engines list all the host's devices for `--privileged`, and those are
/// left out; one that was asked for by name is refused.
pub fn admit(
    device: DeviceNumber,
    path: &Path,
    is_privileged: bool,
    host: &impl Host,
) -> Result<bool> {
    let number = (device.major, device.minor);
    let mut of_guest =
        STANDARD.iter().chain(&OPTIONAL).map(|&(_, major, minor)| (major, minor)).chain([PTMX]);
    if (!device.is_block && of_guest.any(|known| known == number)) || !host.has_device(device) {
        Ok(true)
    } else if is_privileged {
        Ok(false)
    } else {
        bail!(
            "the host's device {path:?} is not supported in a VM; remove it, or run this \
             container with runc"
        )
    }
}
