//! Sets up the vCPUs and interrupt controllers under KVM.

use std::arch::x86_64::__cpuid;

use anyhow::{Context, Result};
use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_MAX_CPUID_ENTRIES, KVM_PMU_CAP_DISABLE, kvm_clock_data,
    kvm_debugregs, kvm_enable_cap, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_msrs, kvm_regs,
    kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuExit, VcpuFd, VmFd};
use rustix::ioctl::opcode::{none, read, read_write};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;

use super::state::{CpuModel, MISC_ENABLE, MTRR_DEFAULT_TYPE, msr_list, set_msrs};
use super::{cpuid, map};
use crate::arch::KVM_IOCTL_GROUP as KVM;
use crate::arch::layout::Slot;
use crate::plan::Shape;

pub use super::state::State;

pub const CAPABILITIES: &[Cap] = &[Cap::Irqchip, Cap::TscDeadlineTimer];

/// What [`note_pause`] and [`Processors::save`] ask of KVM.
pub const IOCTLS: &[u32] = &[
    none(KVM, 0xad),                      // KVMCLOCK_CTRL
    none(KVM, 0xa3),                      // GET_TSC_KHZ
    read::<kvm_clock_data>(KVM, 0x7c),    // GET_CLOCK
    read_write::<kvm_irqchip>(KVM, 0x62), // GET_IRQCHIP
    read::<kvm_mp_state>(KVM, 0x98),      // GET_MP_STATE
    read::<kvm_regs>(KVM, 0x81),          // GET_REGS
    read::<kvm_sregs>(KVM, 0x83),         // GET_SREGS
    read::<kvm_xsave>(KVM, 0xa4),         // GET_XSAVE
    read::<kvm_xcrs>(KVM, 0xa6),          // GET_XCRS
    read::<kvm_debugregs>(KVM, 0xa1),     // GET_DEBUGREGS
    read::<kvm_lapic_state>(KVM, 0x8e),   // GET_LAPIC
    read_write::<kvm_msrs>(KVM, 0x88),    // GET_MSRS
    read::<kvm_vcpu_events>(KVM, 0x9f),   // GET_VCPU_EVENTS
];

const MICROCODE_REVISION: u32 = 0x8b;

/// What belongs to all of a VM's vCPUs.
pub struct Processors {
    model: CpuModel,
}

impl Processors {
    /// Adds the interrupt controllers and the vCPUs, which are ready to boot or as they were saved.
    pub fn create(
        kvm: &Kvm,
        vm: &VmFd,
        count: u8,
        saved: Option<&State>,
    ) -> Result<(Self, Vec<VcpuFd>)> {
        let model = saved.map_or_else(|| host_model(kvm), |state| Ok(state.model.clone()))?;
        let vcpus = create_vcpus(vm, &model, count)?;
        if let Some(state) = saved {
            state.restore(vm, &vcpus).context("restore the vCPUs")?;
        } else {
            pass_on_microcode_revision(kvm, &vcpus)?;
            prepare_boot(&vcpus)?;
        }
        Ok((Self { model }, vcpus))
    }

    /// No vCPU may be running, and no device.
    pub fn save(&self, vm: &VmFd, vcpus: &[VcpuFd]) -> Result<State> {
        State::save(vm, vcpus, &self.model)
    }
}

/// The argument of `KVM_CREATE_VM`.
pub fn vm_type(_: &Kvm, _: Shape) -> Result<u64> {
    Ok(0)
}

/// An exit for a port costs half as much as one for memory, for which KVM must decode the
/// instruction. Linux would count with the TSC wherever the CPU calls it invariant, but only
/// kvm-clock stays right if the host finds that it is not, which may happen at any time.
pub fn kernel_parameters() -> String {
    format!("virtio_mmio.fs_port={} clocksource=kvm-clock", map::FILES_PORT)
}

/// Turns an access to an I/O port into one to its address on our bus.
pub fn decode(exit: VcpuExit<'_>) -> VcpuExit<'_> {
    let address = |port| match port {
        map::FILES_PORT => Slot::Files.address() + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY),
        _ => map::PORTS + u64::from(port),
    };
    match exit {
        VcpuExit::IoIn(port, data) => VcpuExit::MmioRead(address(port), data),
        VcpuExit::IoOut(port, data) => VcpuExit::MmioWrite(address(port), data),
        other => other,
    }
}

/// Sends an edge. An irqfd would reach the I/O APIC through a kernel thread, later and unordered.
pub fn interrupt(vm: &VmFd, slot: Slot) -> Result<(), kvm_ioctls::Error> {
    [true, false].into_iter().try_for_each(|level| vm.set_irq_line(slot.irq().into(), level))
}

/// Tells the guest's watchdogs that the gap is no stall. That fails before kvm-clock runs.
pub fn note_pause(vcpu: &VcpuFd) {
    let _ = vcpu.kvmclock_ctrl();
}

fn host_model(kvm: &Kvm) -> Result<CpuModel> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("read KVM's CPUID")?;
    let mut model = supported.as_slice().to_vec();
    // Older kernels leave out the CPU's name.
    for leaf in model.iter_mut().filter(|leaf| matches!(leaf.function, 0x8000_0002..=0x8000_0004)) {
        let name = __cpuid(leaf.function);
        (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (name.eax, name.ebx, name.ecx, name.edx);
    }
    Ok(model)
}

/// The deadline timer stands in for a PIT.
fn create_vcpus(vm: &VmFd, model: &CpuModel, count: u8) -> Result<Vec<VcpuFd>> {
    vm.set_tss_address(map::KVM_TSS).context("place KVM's task state segment")?;
    vm.create_irq_chip().context("create the interrupt controllers")?;
    disable_perf_counters(vm).context("turn off the performance counters")?;
    let create = |id: u8| -> Result<VcpuFd> {
        let vcpu = vm.create_vcpu(id.into())?;
        vcpu.set_cpuid2(&CpuId::from_entries(&cpuid::for_vcpu(model, id, count))?)?;
        Ok(vcpu)
    };
    (0..count).map(create).collect::<Result<_>>().context("create a vCPU")
}

/// On AMD, KVM gives a guest four performance counters whatever its CPUID says.
fn disable_perf_counters(vm: &VmFd) -> Result<()> {
    let choices = vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into());
    if u32::try_from(choices).is_ok_and(|choices| choices & KVM_PMU_CAP_DISABLE != 0) {
        let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
        vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() })?;
    }
    Ok(())
}

/// Gives a guest that is about to boot the host's microcode revision, where KVM knows it. Otherwise
/// Linux works around faults that the host has had fixed, as by turning PCID off on Alder Lake.
fn pass_on_microcode_revision(kvm: &Kvm, vcpus: &[VcpuFd]) -> Result<()> {
    let mut list = msr_list(&[(MICROCODE_REVISION, 0)])?;
    if kvm.get_msrs(&mut list) == Ok(1) && list.as_slice()[0].data != 0 {
        for vcpu in vcpus {
            vcpu.set_msrs(&list).context("set the microcode revision")?;
        }
    }
    Ok(())
}

/// Does what firmware would, and points the first vCPU at the trampoline. It wakes the others.
fn prepare_boot(vcpus: &[VcpuFd]) -> Result<()> {
    const FAST_STRINGS: u64 = 1;
    const ENABLED_AND_WRITE_BACK: u64 = 1 << 11 | 6;
    for vcpu in vcpus {
        set_msrs(
            vcpu,
            &[(MISC_ENABLE, FAST_STRINGS), (MTRR_DEFAULT_TYPE, ENABLED_AND_WRITE_BACK)],
        )?;
    }
    let mut special = vcpus[0].get_sregs()?;
    (special.cs.base, special.cs.selector) = (0, 0);
    vcpus[0].set_sregs(&special)?;
    let registers = kvm_regs { rip: map::TRAMPOLINE.into(), rflags: 2, ..kvm_regs::default() };
    Ok(vcpus[0].set_regs(&registers)?)
}
