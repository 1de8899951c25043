//! The `emulator` backend: QEMU under TCG, in a process and a jail of its own.
//!
//! QEMU runs the CPUs and three of the devices. The machine process fills the RAM that they share,
//! serves the files on one thread, and steers QEMU from the other.

mod jail;
mod qemu;
mod qmp;
mod vhost;

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use agentvm_sys::process::{Child, fork};
use anyhow::{Context, Result, ensure};
use rustix::event::epoll::EventFlags;
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::qmp::Qmp;
use self::vhost::FileDevice;
use super::Image;
use super::process::{self, Backend};
use super::ram::{Extent, Ram};
use super::setup::{MachineSetup, RamSource, load_kernel};
use super::virtio::{DeviceState, Events};
use crate::arch::host::CounterMeter;
use crate::arch::layout;
use crate::plan::Shape;

pub use qemu::{can_save, locate};

/// QEMU's devices take a small fraction of this.
const MAX_STREAM: u64 = 16 << 20;

/// The emulator's part of a snapshot: QEMU's devices and our file device.
#[derive(Serialize, Deserialize)]
struct State {
    /// QEMU's migration stream, without RAM.
    stream: Vec<u8>,
    files: DeviceState,
}

/// The [`Backend`] that controls a guest running in QEMU.
struct Emulator {
    qmp: Qmp,
    files: FileDevice,
    ram: Arc<Ram>,
    ram_file: File,
    /// What was last saved, until the guest runs again. QEMU gives it only once.
    stream: Option<Vec<u8>>,
}

pub fn spawn(
    program: &Path,
    shape: Shape,
    source: RamSource,
    setup: MachineSetup,
) -> Result<Vec<Child>> {
    let MachineSetup {
        control,
        network,
        log,
        commands,
        view,
        file_service,
        share_options,
        capabilities,
    } = setup;
    let (size, max_size) = (layout::ram_size(shape), layout::max_ram_size(shape));
    let (root, ram_file) = jail::make_root(max_size).context("make the emulator's memory")?;
    let (vhost, files) = UnixStream::pair()?;
    let (qmp, monitor) = UnixStream::pair()?;

    let sockets = qemu::Sockets { control, network, files, monitor };
    let is_restoring = matches!(source, RamSource::Image(_));
    let its_log = log.try_clone()?;
    let qemu = fork(move || run_qemu(program, shape, is_restoring, sockets, root, its_log))?;

    let machine = fork(move || {
        let own = [commands.as_fd(), file_service.as_fd(), vhost.as_fd(), qmp.as_fd()];
        let keep = own.map(|fd| fd.as_raw_fd());
        process::detach(
            log,
            &[
                &keep[..],
                &[ram_file.as_raw_fd()],
                &source.descriptors(),
                &share_options.descriptors(),
            ]
            .concat(),
        )?;

        // All this happens while QEMU is still starting.
        let ram = Arc::new(Ram::shared(ram_file.try_clone()?, size, max_size)?);
        ram.omit_from_core_dumps()?;
        let saved = fill_ram(&ram, &ram_file, shape, source)?;
        let server = process::enter_view(&view, file_service, share_options)?;
        let file_server = process::FileServerHandle::of(&server);
        let (events, file_events) = (Events::new()?, Events::new()?);
        let files = FileDevice::new(server, &ram, &file_events)?;
        let unix = libc::AF_UNIX.cast_unsigned();
        let syscalls = process::syscalls().allow_when(libc::SYS_socketpair, 0, &[unix]);
        crate::jail::restrict(capabilities, crate::jail::LandlockPolicy::FileServer, syscalls)?;

        files.serve(vhost, file_events)?;
        events.watcher(0).add(&qmp, EventFlags::IN)?;
        let mut emulator =
            Emulator { qmp: Qmp::handshake(qmp)?, files, ram, ram_file, stream: None };
        if let Some(state) = saved {
            emulator.restore(state).context("restore the guest")?;
        }
        emulator.resume()?;
        emulator.grow(shape)?;
        process::serve(&mut emulator, &file_server, &events, &commands)
    });
    match machine {
        Ok(machine) => Ok(vec![machine, qemu]),
        Err(error) => {
            qemu.kill();
            qemu.wait()?;
            Err(error).context("start the machine")
        }
    }
}

fn run_qemu(
    program: &Path,
    shape: Shape,
    is_restoring: bool,
    sockets: qemu::Sockets,
    root: OwnedFd,
    log: OwnedFd,
) -> Result<i32> {
    let console = log.try_clone()?;
    let inherited = [sockets.descriptors().as_slice(), &[console.as_fd()]].concat();
    let keep: Vec<_> = inherited.iter().chain([&root.as_fd()]).map(AsRawFd::as_raw_fd).collect();
    process::detach(log, &keep)?;
    for fd in inherited {
        rustix::io::fcntl_setfd(fd, rustix::io::FdFlags::empty())?;
    }
    let arguments = qemu::arguments(shape, is_restoring, &sockets, console.as_fd());
    Err(jail::execute(program, &arguments, root)).context("the emulator cannot start")
}

/// Returns the rest of a snapshot's state.
fn fill_ram(ram: &Ram, file: &File, shape: Shape, source: RamSource) -> Result<Option<State>> {
    match source {
        RamSource::Image(image) => image.copy_into(file).and_then(|()| image.state()).map(Some),
        RamSource::Kernel(kernel) => {
            let meter = CounterMeter::start();
            load_kernel(ram, &kernel, shape, || qemu::kernel_parameters(&meter)).map(|()| None)
        }
    }
}

impl Emulator {
    /// Starts a migration, whose stream goes through the socket returned and leaves RAM out.
    fn migrate(&mut self, command: &str) -> Result<UnixStream> {
        let capabilities =
            ["x-ignore-shared", "events"].map(|name| json!({ "capability": name, "state": true }));
        self.qmp.execute("migrate-set-capabilities", json!({ "capabilities": capabilities }))?;
        let (near, far) = UnixStream::pair()?;
        self.qmp.pass_descriptor("stream", far.as_fd())?;
        self.qmp.execute(command, json!({ "uri": "fd:stream" }))?;
        Ok(near)
    }

    fn restore(&mut self, state: State) -> Result<()> {
        self.files.restore(state.files)?;
        self.migrate("migrate-incoming")?.write_all(&state.stream)?;
        self.qmp.await_migration()
    }

    fn save_devices(&mut self) -> Result<Vec<u8>> {
        let mut stream = Vec::new();
        self.migrate("migrate")?.take(MAX_STREAM).read_to_end(&mut stream)?;
        self.qmp.await_migration().map(|()| stream)
    }

    fn pages_in_use(&self) -> Result<Vec<Extent>> {
        let (mut extents, mut end) = (Vec::new(), 0);
        loop {
            let start = match rustix::fs::seek(&self.ram_file, SeekFrom::Data(end)) {
                Err(Errno::NXIO) => return Ok(extents),
                start => start?,
            };
            end = rustix::fs::seek(&self.ram_file, SeekFrom::Hole(start))?;
            // QEMU could have made the file longer.
            let size = self.ram.size();
            extents.push(size.min(start.try_into()?)..size.min(end.try_into()?));
        }
    }
}

impl Backend for Emulator {
    fn wake(&mut self, _token: u64) -> Result<()> {
        self.qmp.skip_events()
    }

    fn pause(&mut self) -> Result<()> {
        self.qmp.execute("stop", json!({}))
    }

    fn resume(&mut self) -> Result<()> {
        self.stream = None;
        self.qmp.execute("cont", json!({}))
    }

    /// QEMU has mapped all of it from the start, but cannot go past the end of the file.
    fn grow(&mut self, shape: Shape) -> Result<()> {
        let added = self.ram.grow(layout::ram_size(shape))?;
        self.ram_file.set_len(added.end as u64).context("resize the emulator's memory")
    }

    fn save(&mut self, file: &File) -> Result<()> {
        ensure!(self.qmp.version() >= qemu::FIRST_TO_SAVE, "snapshots need QEMU 8.2 or later");
        self.pause()?;
        let stream = self.stream.clone().map_or_else(|| self.save_devices(), Ok)?;
        self.stream = Some(stream.clone());
        let state = State { stream, files: self.files.save()? };
        Image::write(file, &self.ram, self.pages_in_use()?, &state)
    }
}
