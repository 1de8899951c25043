//! Runs each vCPU on a thread, which is parked while the guest is paused. Given a new thread, KVM
//! would wait for a grace period, and would count the guest's steal time from zero again.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

use agentvm_sys::check;
use anyhow::{Context, Result, bail};
use kvm_bindings::kvm_pre_fault_memory;
use kvm_ioctls::{VcpuExit, VcpuFd};
use nix::sys::signal::{SigHandler, SigSet, Signal};

use super::bus::Bus;
use crate::arch;
use crate::machine::process;

/// Brings a thread out of the guest.
const KICK: Signal = Signal::SIGUSR1;
const STACK_SIZE: usize = 512 << 10;
pub const PRE_FAULT_MEMORY: u32 =
    rustix::ioctl::opcode::read_write::<kvm_pre_fault_memory>(arch::KVM_IOCTL_GROUP, 0xd5);

/// Starts and stops a guest's vCPUs.
pub struct Vcpus {
    threads: Vec<VcpuThread>,
    /// Either this is empty, or `running` is.
    stopped: Vec<VcpuFd>,
    running: Vec<StopFlag>,
}

/// A thread that runs the vCPU which it is sent, and sends it back when it has stopped.
struct VcpuThread {
    handle: JoinHandle<()>,
    to_run: SyncSender<VcpuFd>,
    stopped: Receiver<VcpuFd>,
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

impl VcpuThread {
    /// It maps the guest addresses in `prefault_ranges` before its first run.
    fn spawn(id: usize, bus: Arc<Bus>, mut prefault_ranges: Vec<Range<u64>>) -> Result<Self> {
        let ((to_run, arrivals), (returns, stopped)) =
            (mpsc::sync_channel(1), mpsc::sync_channel(1));
        let builder = std::thread::Builder::new().name(format!("vcpu{id}"));
        let handle = builder.stack_size(STACK_SIZE).spawn(move || {
            for mut vcpu in arrivals {
                // This only saves time, and takes Linux 6.11.
                let _ = prefault_ranges.drain(..).try_for_each(|range| pre_fault(&vcpu, range));
                // A guest that has lost a vCPU cannot go on.
                run(&mut vcpu, &bus).unwrap_or_else(|error| process::fail(&error));
                let _ = returns.send(vcpu);
            }
        });
        Ok(Self { handle: handle.context("start a vCPU's thread")?, to_run, stopped })
    }
}

impl Vcpus {
    /// They are stopped at first. Call this in the jail, which their threads inherit.
    pub fn new(vcpus: Vec<VcpuFd>, bus: &Arc<Bus>, prefault_ranges: &[Range<u64>]) -> Result<Self> {
        extern "C" fn interrupt_only(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        unsafe { nix::sys::signal::signal(KICK, SigHandler::Handler(interrupt_only)) }?;
        SigSet::from(KICK).thread_unblock()?;
        let spawn = |id| {
            let share = prefault_ranges.iter().skip(id).step_by(vcpus.len()).cloned().collect();
            VcpuThread::spawn(id, bus.clone(), share)
        };
        let threads = (0..vcpus.len()).map(spawn).collect::<Result<_>>()?;
        Ok(Self { threads, stopped: vcpus, running: Vec::new() })
    }

    pub fn start(&mut self) -> Result<()> {
        log::debug!(target: "devices", "kvm: starting {} vCPUs", self.stopped.len());
        for (thread, mut vcpu) in self.threads.iter().zip(self.stopped.drain(..)) {
            let flag = StopFlag::of(&mut vcpu);
            flag.get().store(0, Ordering::SeqCst);
            thread.to_run.send(vcpu).ok().context("a vCPU's thread has ended")?;
            self.running.push(flag);
        }
        Ok(())
    }

    pub fn stop(&mut self) -> Result<&[VcpuFd]> {
        log::debug!(target: "devices", "kvm: stopping {} vCPUs", self.running.len());
        for (thread, flag) in self.threads.iter().zip(&self.running) {
            flag.get().store(1, Ordering::SeqCst);
            // SAFETY: the thread has not been joined, so its handle is valid.
            unsafe { libc::pthread_kill(thread.handle.as_pthread_t(), KICK as libc::c_int) };
        }
        for (thread, _) in self.threads.iter().zip(self.running.drain(..)) {
            let vcpu = thread.stopped.recv().context("a vCPU's thread has ended")?;
            arch::kvm::note_pause(&vcpu);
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
        match vcpu.run().map(arch::kvm::decode) {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data)?,
            Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => {
                bail!("the guest's kernel has stopped")
            }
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
