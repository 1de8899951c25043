//! Sets up the vCPUs and the interrupt controller under KVM.
//!
//! A vCPU gets no optional feature. KVM then hides pointer authentication, SVE and the performance
//! counters from the guest, so a snapshot needs no key that its clones would share.

use std::mem::offset_of;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    KVM_ARM_IRQ_TYPE_SHIFT, KVM_ARM_IRQ_TYPE_SPI, KVM_ARM_VCPU_POWER_OFF, KVM_ARM_VCPU_PSCI_0_2,
    kvm_device_attr, kvm_mp_state, kvm_one_reg, kvm_reg_list, kvm_vcpu_init, user_pt_regs,
};
use kvm_ioctls::{Cap, Kvm, VcpuExit, VcpuFd, VmFd};
use rustix::ioctl::opcode::{read, read_write, write};
use serde::{Deserialize, Serialize};

use super::gic::{Gic, GicState};
use super::map;
use super::state::{VcpuState, core_register};
use crate::arch::KVM_IOCTL_GROUP as KVM;
use crate::arch::layout::{self, Slot};
use crate::plan::Shape;

pub const CAPABILITIES: &[Cap] = &[Cap::ArmPsci02, Cap::DeviceCtrl, Cap::ArmVmIPASize];

/// What [`Processors::save`] asks of KVM.
pub const IOCTLS: &[u32] = &[
    read::<kvm_mp_state>(KVM, 0x98),       // GET_MP_STATE
    write::<kvm_one_reg>(KVM, 0xab),       // GET_ONE_REG
    read_write::<kvm_reg_list>(KVM, 0xb0), // GET_REG_LIST
    write::<kvm_device_attr>(KVM, 0xe2),   // GET_DEVICE_ATTR
];

/// The vCPUs and the interrupt controller, as a snapshot stores them.
#[derive(Serialize, Deserialize)]
pub struct State {
    vcpus: Vec<VcpuState>,
    gic: GicState,
}

/// What belongs to all of a VM's vCPUs.
pub struct Processors {
    gic: Gic,
}

impl Processors {
    /// Adds the interrupt controller and the vCPUs, which are ready to boot or as they were saved.
    pub fn create(
        _: &Kvm,
        vm: &VmFd,
        count: u8,
        saved: Option<&State>,
    ) -> Result<(Self, Vec<VcpuFd>)> {
        let vcpus = (0..count).map(|id| create_vcpu(vm, id)).collect::<Result<Vec<_>>>();
        let vcpus = vcpus.context("create a vCPU")?;
        let gic = Gic::create(vm, count)?;
        if let Some(state) = saved {
            ensure!(state.vcpus.len() == vcpus.len(), "the snapshot has another number of vCPUs");
            let mut pairs = state.vcpus.iter().zip(&vcpus);
            pairs.try_for_each(|(state, vcpu)| state.restore(vcpu)).context("restore the vCPUs")?;
            gic.restore(&state.gic)?;
        } else {
            prepare_boot(&vcpus[0])?;
        }
        Ok((Self { gic }, vcpus))
    }

    /// No vCPU may be running, and no device.
    pub fn save(&self, _: &VmFd, vcpus: &[VcpuFd]) -> Result<State> {
        let vcpus = vcpus.iter().map(VcpuState::save).collect::<Result<_>>()?;
        Ok(State { vcpus, gic: self.gic.save()? })
    }
}

/// The argument of `KVM_CREATE_VM`, which is how many bits the guest's physical addresses have.
/// The default of 40 is too many for some hosts, and too few for some guests.
pub fn vm_type(kvm: &Kvm, shape: Shape) -> Result<u64> {
    let end = map::RAM + layout::max_ram_size(shape) as u64;
    let (bits, limit) = (end.next_power_of_two().ilog2().max(32), kvm.get_host_ipa_limit());
    ensure!(
        bits <= limit.cast_unsigned(),
        "a VM on this host can address {} GiB, which is too little for {} MiB; lower default_memory",
        1_u64 << (limit - 30),
        shape.max_memory_mib()
    );
    Ok(bits.into())
}

pub fn kernel_parameters() -> String {
    String::new()
}

/// Every access is to memory already.
pub fn decode(exit: VcpuExit<'_>) -> VcpuExit<'_> {
    exit
}

/// Sends an edge. KVM keeps no level for such an interrupt, so the line need not be lowered.
pub fn interrupt(vm: &VmFd, slot: Slot) -> Result<(), kvm_ioctls::Error> {
    vm.set_irq_line(KVM_ARM_IRQ_TYPE_SPI << KVM_ARM_IRQ_TYPE_SHIFT | u32::from(slot.irq()), true)
}

/// There is no way to tell the guest.
pub fn note_pause(_: &VcpuFd) {}

/// All but the first wait for the guest to start them.
fn create_vcpu(vm: &VmFd, id: u8) -> Result<VcpuFd> {
    let mut init = kvm_vcpu_init::default();
    vm.get_preferred_target(&mut init)?;
    init.features[0] = 1 << KVM_ARM_VCPU_PSCI_0_2 | u32::from(id > 0) << KVM_ARM_VCPU_POWER_OFF;
    let vcpu = vm.create_vcpu(id.into())?;
    vcpu.vcpu_init(&init)?;
    Ok(vcpu)
}

/// A new vCPU is at EL1, with its interrupts masked, as the kernel expects.
fn prepare_boot(vcpu: &VcpuFd) -> Result<()> {
    let (x0, pc) = (offset_of!(user_pt_regs, regs), offset_of!(user_pt_regs, pc));
    for (offset, value) in [(x0, map::DEVICE_TREE), (pc, map::KERNEL)] {
        vcpu.set_one_reg(core_register(offset), &value.to_le_bytes())?;
    }
    Ok(())
}
