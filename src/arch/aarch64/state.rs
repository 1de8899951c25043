//! Saves and restores one vCPU under KVM, with its timers.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    KVM_REG_ARM_COPROC_MASK, KVM_REG_ARM_CORE, KVM_REG_ARM_DEMUX, KVM_REG_ARM64,
    KVM_REG_ARM64_SYSREG, KVM_REG_SIZE_MASK, KVM_REG_SIZE_SHIFT, KVM_REG_SIZE_U64, RegList,
    kvm_mp_state,
};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};

/// The most that [`RegList`] takes. A vCPU without SVE has about 300.
const MAX_REGISTERS: usize = 500;

/// `MIDR_EL1`, `REVIDR_EL1`, `CLIDR_EL1` and `AIDR_EL1`, which differ between the cores of some hosts.
const CORE_IDENTITY: [[u64; 5]; 4] =
    [[3, 0, 0, 0, 0], [3, 0, 0, 0, 6], [3, 1, 0, 0, 1], [3, 1, 0, 0, 7]];
/// What the host does about Spectre, which can change at its next boot. The guest uses none of it.
const WORKAROUNDS: RangeInclusive<u64> = 0x6030_0000_0014_0001..=0x6030_0000_0014_0003;

/// One vCPU's registers, as a snapshot stores them.
#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    run_state: kvm_mp_state,
    /// Each by KVM's id for it.
    registers: Vec<(u64, u128)>,
}

impl VcpuState {
    pub fn save(vcpu: &VcpuFd) -> Result<Self> {
        let mut list = RegList::new(MAX_REGISTERS)?;
        vcpu.get_reg_list(&mut list).context("list a vCPU's registers")?;
        let get = |&id: &u64| {
            let mut value = [0; size_of::<u128>()];
            vcpu.get_one_reg(id, &mut value).with_context(|| format!("read register {id:#x}"))?;
            Ok((id, u128::from_le_bytes(value)))
        };
        let registers = list.as_slice().iter().filter(|&&id| is_saved(id)).map(get);
        Ok(Self { run_state: vcpu.get_mp_state()?, registers: registers.collect::<Result<_>>()? })
    }

    /// KVM knows only the registers of the features that this vCPU was given, and checks each value.
    /// The counter is one of them, so the guest's monotonic clock goes on from where it stopped.
    pub fn restore(&self, vcpu: &VcpuFd) -> Result<()> {
        ensure!(self.registers.len() <= MAX_REGISTERS, "the snapshot has too many registers");
        for &(id, value) in &self.registers {
            ensure!(size(id) <= size_of::<u128>(), "the snapshot has an unknown register");
            vcpu.set_one_reg(id, &value.to_le_bytes())
                .with_context(|| format!("KVM refuses {value:#x} for register {id:#x}"))?;
        }
        Ok(vcpu.set_mp_state(self.run_state)?)
    }
}

/// The id of the 64-bit register at this offset in `kvm_regs`.
pub const fn core_register(offset: usize) -> u64 {
    KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE as u64 | (offset / size_of::<u32>()) as u64
}

/// Packs `op0`, `op1`, `CRn`, `CRm` and `op2`.
pub fn system_register([op0, op1, n, m, op2]: [u64; 5]) -> u64 {
    op0 << 14 | op1 << 11 | n << 7 | m << 3 | op2
}

fn size(id: u64) -> usize {
    1 << ((id & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT)
}

/// All but those that only describe the host, such as its caches' sizes.
fn is_saved(id: u64) -> bool {
    let system = KVM_REG_ARM64 | KVM_REG_SIZE_U64 | u64::from(KVM_REG_ARM64_SYSREG);
    id & u64::from(KVM_REG_ARM_COPROC_MASK) != u64::from(KVM_REG_ARM_DEMUX)
        && !WORKAROUNDS.contains(&id)
        && !CORE_IDENTITY.iter().any(|&it| id == system | system_register(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_describes_the_host_is_not_saved() {
        // The program counter, the version of PSCI, and the virtual counter.
        assert!(
            [0x6030_0000_0010_0040, 0x6030_0000_0014_0000, 0x6030_0000_0013_df1a].map(is_saved)
                == [true; 3]
        );
        // A cache's size, CLIDR_EL1, and the third workaround.
        assert!(
            [0x6020_0000_0011_0000, 0x6030_0000_0013_c801, 0x6030_0000_0014_0003].map(is_saved)
                == [false; 3]
        );
    }
}
