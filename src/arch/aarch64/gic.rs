//! Creates, saves and restores KVM's GICv3. It has no ITS, and so keeps nothing in the guest's RAM.

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    KVM_DEV_ARM_VGIC_CTRL_INIT, KVM_DEV_ARM_VGIC_GRP_ADDR as ADDRESSES,
    KVM_DEV_ARM_VGIC_GRP_CPU_SYSREGS as CPU_INTERFACE, KVM_DEV_ARM_VGIC_GRP_CTRL as CONTROL,
    KVM_DEV_ARM_VGIC_GRP_DIST_REGS as DISTRIBUTOR, KVM_DEV_ARM_VGIC_GRP_NR_IRQS as IRQ_COUNT,
    KVM_DEV_ARM_VGIC_GRP_REDIST_REGS as REDISTRIBUTOR, KVM_VGIC_V3_ADDR_TYPE_DIST,
    KVM_VGIC_V3_ADDR_TYPE_REDIST, kvm_create_device, kvm_device_attr,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3 as GIC_V3,
};
use kvm_ioctls::{DeviceFd, VmFd};

use super::map;
use super::state::system_register;
use crate::arch::layout::Slot;

/// The fewest that KVM allows: each CPU's own 32, and 32 for devices.
const IRQS: u64 = 64;

const CONTROL_REGISTER: u64 = 0;
/// The distributor's version, which decides how KVM takes the other registers.
const IDENTIFICATION: u64 = 8;
const ROUTES: u64 = 0x6000;
/// Where a redistributor keeps the registers of its CPU's own interrupts.
const PRIVATE_FRAME: u64 = 0x1_0000;
/// Each property of an interrupt, as the offset of its registers and its bits. They are the group,
/// the trigger, the priority, and whether it is enabled, pending and active.
const PROPERTIES: [(u64, u64); 6] =
    [(0x80, 1), (0xc00, 2), (0x400, 8), (0x100, 1), (0x200, 1), (0x300, 1)];

/// `CRn`, `CRm` and `op2` of a CPU's `ICC_` registers: SRE, CTLR, PMR, BPR0, BPR1, IGRPEN0 and IGRPEN1.
const INTERFACE: [[u64; 3]; 7] =
    [[12, 12, 5], [12, 12, 4], [4, 6, 0], [12, 8, 3], [12, 12, 3], [12, 12, 6], [12, 12, 7]];

/// An attribute of the device, as its group and its number.
type Register = (u32, u64);

/// The value of each of [`registers`], if this host's GIC has it.
pub type GicState = Vec<Option<u64>>;

/// The VM's interrupt controller.
pub struct Gic {
    device: DeviceFd,
    vcpus: u8,
}

impl Gic {
    /// Every vCPU must exist by now.
    pub fn create(vm: &VmFd, vcpus: u8) -> Result<Self> {
        let device = vm.create_device(&mut kvm_create_device { type_: GIC_V3, fd: 0, flags: 0 });
        let device = device.context(
            "the kvm backend needs a host with a GICv3; run `agentvm setup --backend emulator`",
        )?;
        let gic = Self { device, vcpus };
        gic.set((ADDRESSES, KVM_VGIC_V3_ADDR_TYPE_DIST.into()), map::GIC_DISTRIBUTOR.start)?;
        gic.set((ADDRESSES, KVM_VGIC_V3_ADDR_TYPE_REDIST.into()), map::GIC_REDISTRIBUTORS)?;
        gic.set((IRQ_COUNT, 0), IRQS)?;
        gic.set((CONTROL, KVM_DEV_ARM_VGIC_CTRL_INIT.into()), 0)?;
        Ok(gic)
    }

    pub fn save(&self) -> Result<GicState> {
        let get = |register| match self.get(register) {
            // How many registers of active priorities there are depends on the host.
            Err(error) if error.errno() == libc::EINVAL && register.0 == CPU_INTERFACE => Ok(None),
            value => value.map(Some).with_context(|| format!("read the GIC's {register:x?}")),
        };
        registers(self.vcpus).into_iter().map(get).collect()
    }

    /// A snapshot gives only the values, and KVM checks those as it would a guest's own.
    pub fn restore(&self, state: &GicState) -> Result<()> {
        let registers = registers(self.vcpus);
        ensure!(registers.len() == state.len(), "the snapshot has another interrupt controller");
        let mut saved = registers.into_iter().zip(state);
        saved.try_for_each(|(register, value)| value.map_or(Ok(()), |it| self.set(register, it)))
    }

    fn get(&self, (group, attr): Register) -> Result<u64, kvm_ioctls::Error> {
        let mut value = 0_u64;
        let mut request = kvm_device_attr { group, attr, addr: &raw mut value as u64, flags: 0 };
        // SAFETY: KVM writes at most eight bytes, to `value`.
        unsafe { self.device.get_device_attr(&mut request) }.map(|()| value)
    }

    /// A narrower register takes the low half.
    fn set(&self, (group, attr): Register, value: u64) -> Result<()> {
        let request = kvm_device_attr { group, attr, addr: &raw const value as u64, flags: 0 };
        let outcome = self.device.set_device_attr(&request);
        outcome.with_context(|| format!("KVM refuses {value:#x} for the GIC's {group}:{attr:#x}"))
    }
}

/// All that a guest's driver sets, in the order of restore. The timer's line is left out, since KVM
/// works it out from the timer.
fn registers(vcpus: u8) -> Vec<Register> {
    // The words for the 32 interrupts from `first` on.
    let properties = |first: u64| {
        let words = move |(at, bits)| (at + first * bits / 8..).step_by(4).zip(0..bits);
        PROPERTIES.into_iter().flat_map(words).map(|(offset, _)| offset)
    };
    let routes = Slot::ALL.map(|slot| ROUTES + 8 * u64::from(slot.irq()));
    let shared = [IDENTIFICATION, CONTROL_REGISTER].into_iter().chain(routes);
    let shared = shared.chain(properties(map::FIRST_SHARED_IRQ.into()));
    let mut all: Vec<_> = shared.map(|offset| (DISTRIBUTOR, offset)).collect();

    let active_priorities = (0..4).flat_map(|index| [[12, 8, 4 + index], [12, 9, index]]);
    for cpu in (0..vcpus).map(|vcpu| u64::from(map::affinity(vcpu)) << 32) {
        all.extend(properties(0).map(|offset| (REDISTRIBUTOR, cpu | (PRIVATE_FRAME + offset))));
        let interface = INTERFACE.into_iter().chain(active_priorities.clone());
        let encode = |[n, m, op2]: [u64; 3]| system_register([3, 0, n, m, op2]);
        all.extend(interface.map(|it| (CPU_INTERFACE, cpu | encode(it))));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_registers_are_where_the_specification_has_them() {
        let all = registers(17);
        let last_cpu = 0x100 << 32;
        // ISENABLER1, the last IPRIORITYR and ICFGR, the console's IROUTER, ISACTIVER0 and ICC_PMR_EL1.
        let shared = [0x104, 0x43c, 0xc0c, 0x6180].map(|offset| (DISTRIBUTOR, offset));
        let own = [(REDISTRIBUTOR, last_cpu | 0x1_0300), (CPU_INTERFACE, last_cpu | 0xc230)];
        assert!(shared.iter().chain(&own).all(|register| all.contains(register)));
        assert!(!all.contains(&(DISTRIBUTOR, 0x440)));
    }
}
