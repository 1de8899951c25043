//! Learns which of a template's pages a start uses, by running a container in a clone of it.
//!
//! Under KVM, each page that a clone first touches costs an exit, and each that it then writes to
//! costs another. With the list, a machine maps those pages in bulk before the guest runs.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use agentvm_protocol::spec::{Container, Descriptor, RAM_MIB, Rlimit, SeccompFilter};
use agentvm_protocol::{Attach, GuestMessage, HostMessage, INIT};
use anyhow::Result;

use super::temporary_guest;
use crate::broker;
use crate::machine::{self, BootSource, Image, MachineClient};
use crate::plan::{self, DeviceNumber, HostSize, Settings, Shape, Source};

/// Notes the working set in `image`. The guest that is saved there stays as it was.
pub fn record_working_set(settings: &Settings, shape: Shape, image: &File) -> Result<()> {
    let boot_source = BootSource::Snapshot(Image::open(image.try_clone()?, shape)?);
    let container = Box::new(typical_container(settings, shape)?);
    let machine = machine::prepare(settings, shape, boot_source)?;
    temporary_guest::run(machine, Some((image, MachineClient::note_working_set)), |guest| {
        guest.send(&HostMessage::Attach(Attach::now(true)?))?;
        guest.send(&HostMessage::Create(container))?;
        let mut network = guest.open_network()?;
        network.write_all(&broker::sample_batch()?)?;
        guest.expect(&GuestMessage::Done { ticket: INIT })?;
        guest.discard_output()?;
        guest.send(&HostMessage::Start { ticket: INIT + 1 })?;
        guest.expect(&GuestMessage::Done { ticket: INIT + 1 })?;
        guest.expect(&GuestMessage::Exited { process: INIT, code: 0 })
    })
}

fn typical_container(settings: &Settings, shape: Shape) -> Result<Container> {
    /// One instruction: allow the call.
    const ALLOW_ALL: u64 = (libc::SECCOMP_RET_ALLOW as u64) << 32 | 6;
    let spec = serde_json::from_value(plan::sample(None))?;
    let mut container =
        plan::plan(&spec, Path::new("/"), settings, &EmptyHost(shape))?.guest.clone();
    // A guest that grew would use pages that the template does not have.
    container.limits.insert(RAM_MIB.into(), shape.memory_mib.to_string());
    container.seccomp = Some(SeccompFilter { program: vec![ALLOW_ALL], flags: 0 });
    container.process.args = vec![temporary_guest::PROGRAM.into()];
    container.process.descriptors = vec![Descriptor::Null, Descriptor::Output, Descriptor::Output];
    Ok(container)
}

/// A stand-in for the host that lets the sample container be planned without any of the host's
/// files.
struct EmptyHost(Shape);

impl plan::Host for EmptyHost {
    fn size(&self) -> HostSize {
        let cpus = self.0.vcpus.into();
        HostSize { memory_mib: self.0.memory_mib, swap_mib: 0, online_cpus: cpus, cpus }
    }

    fn rlimits(&self) -> Vec<Rlimit> {
        Vec::new()
    }

    fn inspect(&self, _: &Path) -> Source {
        Source::Other
    }

    fn has_device(&self, _: DeviceNumber) -> bool {
        false
    }
}
