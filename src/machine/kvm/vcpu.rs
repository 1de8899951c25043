//! Runs each vCPU on a thread. A paused vCPU has none: pausing joins them, and resuming starts new
//! ones.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::thread::JoinHandle;

use agentvm_sys::check;
use anyhow::{Context, Result, bail};
use kvm_bindings::kvm_pre_fault_memory;
use kvm_ioctls::{VcpuExit, VcpuFd};
use nix::sys::signal::{SigHandler, SigSet, Signal};

use super::bus::Bus;
use crate::machine::process;

/// Brings a thread out of the guest.
const KICK: Signal = Signal::SIGUSR1;
const STACK_SIZE: usize = 512 << 10;
pub const PRE_FAULT_MEMORY: u32 =
    rustix::ioctl::opcode::read_write::<kvm_pre_fault_memory>(0xae, 0xd5);

/// Starts and stops the threads of a guest's vCPUs.
pub struct Vcpus {
    bus: Arc<Bus>,
    stopped: Vec<VcpuFd>,
    running: Vec<(JoinHandle<VcpuFd>, StopFlag)>,
    /// Guest addresses for the threads to map before they first run.
    prefault_ranges: Vec<Range<u64>>,
}

/// The `immediate_exit` byte that a vCPU shares with KVM. While it is set, KVM finishes the access
/// that the last exit began and returns, so a kick that comes between two runs is not lost.
struct StopFlag(NonNull<u8>);

impl StopFlag {
    fn of(vcpu: &mut VcpuFd) -> Self {
        Self(NonNull::from(&mut vcpu.get_kvm_run().immediate_exit))
    }

    fn get(&self) -> &AtomicU8 {
        // SAFETY: a flag is dropped before its vCPU, and all access to the byte is atomic.
        unsafe { AtomicU8::from_ptr(self.0.as_ptr()) }
    }
}

impl Vcpus {
    pub fn new(
        vcpus: Vec<VcpuFd>,
        bus: &Arc<Bus>,
        prefault_ranges: Vec<Range<u64>>,
    ) -> Result<Self> {
        extern "C" fn interrupt_only(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        unsafe { nix::sys::signal::signal(KICK, SigHandler::Handler(interrupt_only)) }?;
        SigSet::from(KICK).thread_unblock()?;
        Ok(Self { bus: bus.clone(), stopped: vcpus, running: Vec::new(), prefault_ranges })
    }

    pub fn start(&mut self) -> Result<()> {
        let (prefault_ranges, count) =
            (std::mem::take(&mut self.prefault_ranges), self.stopped.len());
        log::debug!(target: "devices", "kvm: starting {count} vCPUs");
        for (id, mut vcpu) in self.stopped.drain(..).enumerate() {
            let (flag, bus) = (StopFlag::of(&mut vcpu), self.bus.clone());
            flag.get().store(0, Ordering::SeqCst);
            let share: Vec<_> = prefault_ranges.iter().skip(id).step_by(count).cloned().collect();
            let builder = std::thread::Builder::new().name(format!("vcpu{id}"));
            let thread = builder.stack_size(STACK_SIZE).spawn(move || {
                // This only saves time, and takes Linux 6.11.
                let _ = share.into_iter().try_for_each(|addresses| pre_fault(&vcpu, addresses));
                run(&mut vcpu, &bus).map_or_else(|error| process::fail(&error), |()| vcpu)
            });
            // A guest that has lost a vCPU cannot go on.
            let thread = thread.context("start a vCPU's thread");
            self.running.push((thread.unwrap_or_else(|error| process::fail(&error)), flag));
        }
        Ok(())
    }

    pub fn stop(&mut self) -> Result<&[VcpuFd]> {
        log::debug!(target: "devices", "kvm: stopping {} vCPUs", self.running.len());
        for (thread, flag) in &self.running {
            flag.get().store(1, Ordering::SeqCst);
            // This fails only for a thread that has seen the flag already.
            // SAFETY: the thread has not been joined, so its handle is valid.
            unsafe { libc::pthread_kill(thread.as_pthread_t(), KICK as libc::c_int) };
        }
        for (thread, _) in self.running.drain(..) {
            let vcpu = thread.join().ok().context("a vCPU's thread panicked")?;
            // Tells the guest's watchdogs that the gap is no stall. It fails before kvm-clock runs.
            let _ = vcpu.kvmclock_ctrl();
            self.stopped.push(vcpu);
        }
        Ok(&self.stopped)
    }

    pub fn while_stopped(&mut self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let were_running = !self.running.is_empty();
        self.stop()?;
        let outcome = work();
        if were_running {
            self.start()?;
        }
        outcome
    }
}

/// Maps guest memory in bulk, where the guest would take an exit for each page.
fn pre_fault(vcpu: &VcpuFd, Range { start, end }: Range<u64>) -> io::Result<()> {
    let mut range = kvm_pre_fault_memory { gpa: start, size: end - start, ..Default::default() };
    // SAFETY: the request reads and updates one structure of this type.
    check(unsafe { libc::ioctl(vcpu.as_raw_fd(), PRE_FAULT_MEMORY.into(), &raw mut range) })
        .map(drop)
}

/// Runs the guest until it is asked to stop.
fn run(vcpu: &mut VcpuFd, bus: &Bus) -> Result<()> {
    let flag = StopFlag::of(vcpu);
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data)?,
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.write_port(port, data)?,
            Ok(VcpuExit::Shutdown) => bail!("the guest's kernel has stopped"),
            Ok(exit) => bail!("KVM cannot run the guest ({exit:x?}); run `agentvm doctor`"),
            Err(error) if error.errno() == libc::EINTR => {
                if flag.get().load(Ordering::SeqCst) != 0 {
                    return Ok(());
                }
            }
            // A vCPU that was waiting to be started has been woken.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) => return Err(io::Error::from(error)).context("run the guest"),
        }
    }
}
