//! Saves and restores the vCPUs, interrupt controllers and clock under KVM.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, Msrs, kvm_clock_data,
    kvm_cpuid_entry2, kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_msr_entry,
    kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

const IRQCHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
pub const MISC_ENABLE: u32 = 0x1a0;
pub const MTRR_DEFAULT_TYPE: u32 = 0x2ff;

/// Each MSR that a guest can change with the features that `cpuid` offers, in the order of restore.
/// EFER, the APIC's base and the FS and GS bases travel with the special registers.
const SAVED_MSRS: &[u32] = &[
    TSC,
    0x3b,  // TSC_ADJUST
    0x48,  // SPEC_CTRL
    0x122, // TSX_CTRL
    0x140, // MISC_FEATURES_ENABLES
    0x174, // SYSENTER_CS
    0x175, // SYSENTER_ESP
    0x176, // SYSENTER_EIP
    MISC_ENABLE,
    0x277, // PAT
    MTRR_DEFAULT_TYPE,
    0xda0,       // XSS
    0xc000_0081, // STAR
    0xc000_0082, // LSTAR
    0xc000_0083, // CSTAR
    0xc000_0084, // SYSCALL_MASK
    0xc000_0102, // KERNEL_GS_BASE
    0xc000_0103, // TSC_AUX
    0xc001_0015, // HWCR
    0xc001_011f, // VIRT_SPEC_CTRL
    0x4b56_4d01, // KVM_SYSTEM_TIME_NEW
    0x4b56_4d03, // KVM_STEAL_TIME
    0x4b56_4d04, // KVM_PV_EOI_EN
    // KVM reads this one against the TSC, and only if the local APIC is already in that mode.
    TSC_DEADLINE,
];

/// The CPUID leaves from which each vCPU's own are derived.
pub type CpuModel = Vec<kvm_cpuid_entry2>;

/// The vCPUs, interrupt controllers and clock, as a snapshot stores them.
#[derive(Serialize, Deserialize)]
pub struct State {
    pub(super) model: CpuModel,
    tsc_khz: u32,
    clock: u64,
    irqchips: Vec<kvm_irqchip>,
    vcpus: Vec<VcpuState>,
}

/// One vCPU's registers and pending events, as a snapshot stores them.
#[derive(Serialize, Deserialize)]
struct VcpuState {
    run_state: kvm_mp_state,
    registers: kvm_regs,
    special: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
}

impl State {
    pub(super) fn save(vm: &VmFd, vcpus: &[VcpuFd], model: &CpuModel) -> Result<Self> {
        let irqchip = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..kvm_irqchip::default() };
            vm.get_irqchip(&mut chip).map(|()| chip)
        };
        Ok(Self {
            model: model.clone(),
            tsc_khz: vcpus[0].get_tsc_khz()?,
            vcpus: vcpus.iter().map(VcpuState::save).collect::<Result<_>>()?,
            irqchips: IRQCHIPS.into_iter().map(irqchip).collect::<Result<_, _>>()?,
            clock: vm.get_clock()?.clock,
        })
    }

    /// KVM checks these values as it would a guest's own.
    pub(super) fn restore(&self, vm: &VmFd, vcpus: &[VcpuFd]) -> Result<()> {
        ensure!(self.vcpus.len() == vcpus.len(), "the snapshot has another number of vCPUs");
        ensure!(self.irqchips.iter().map(|chip| chip.chip_id).eq(IRQCHIPS), "a controller is lost");

        // Where KVM cannot scale, the rates differ by 0.2% at most, which the guest corrects for.
        let must_scale = is_another_rate(vcpus[0].get_tsc_khz()?, self.tsc_khz)
            && vm.check_extension(Cap::TscControl);
        let saved_tscs = self.vcpus.iter().flat_map(|vcpu| &vcpu.msrs).filter(|msr| msr.0 == TSC);
        let tsc = saved_tscs.map(|msr| msr.1).max().context("the snapshot has no TSC")?;
        // An older KVM would take a count under a second, such as a template's, for a request to
        // keep the zero that a new vCPU starts from. After a distant count, it takes ours as it is.
        set_msrs(&vcpus[0], &[(TSC, tsc.wrapping_add(1 << 48))])?;
        let began = Instant::now();
        for (vcpu, state) in vcpus.iter().zip(&self.vcpus) {
            if must_scale {
                vcpu.set_tsc_khz(self.tsc_khz).context("scale the TSC")?;
            }
            // KVM gives all vCPUs one offset if each write is within a second of the first's count.
            let elapsed = u64::try_from(began.elapsed().as_millis())? * u64::from(self.tsc_khz);
            state.restore(vcpu, tsc.wrapping_add(elapsed))?;
        }
        self.irqchips.iter().try_for_each(|chip| vm.set_irqchip(chip))?;
        // With no flags, the guest's monotonic clock goes on from where it stopped.
        Ok(vm.set_clock(&kvm_clock_data { clock: self.clock, ..kvm_clock_data::default() })?)
    }
}

impl VcpuState {
    fn save(vcpu: &VcpuFd) -> Result<Self> {
        // Reading the run state takes in pending INITs, which changes the rest. Events come last,
        // since other reads may queue one.
        Ok(Self {
            run_state: vcpu.get_mp_state()?,
            registers: vcpu.get_regs()?,
            special: vcpu.get_sregs()?,
            xsave: vcpu.get_xsave()?,
            xcrs: vcpu.get_xcrs()?,
            debug: vcpu.get_debug_regs()?,
            lapic: vcpu.get_lapic()?,
            msrs: get_msrs(vcpu)?,
            events: vcpu.get_vcpu_events()?,
        })
    }

    fn restore(&self, vcpu: &VcpuFd, tsc: u64) -> Result<()> {
        let msr = |&(index, value): &(u32, u64)| match index {
            // A deadline that passed while we saved may have left no trace. One more tick is safe.
            TSC_DEADLINE if value == 0 => Ok((index, tsc)),
            TSC => Ok((index, tsc)),
            _ => SAVED_MSRS.contains(&index).then_some((index, value)).context("an unknown MSR"),
        };
        // The local APIC depends on the special registers, and the MSRs on it. Setting the
        // registers drops a pending exception, so events come last.
        vcpu.set_mp_state(self.run_state)?;
        vcpu.set_regs(&self.registers)?;
        vcpu.set_sregs(&self.special)?;
        // SAFETY: KVM reads past this structure only for a process that has asked for AMX.
        unsafe { vcpu.set_xsave(&self.xsave) }?;
        // Without XSAVE there are none, and KVM refuses even an empty list.
        if self.xcrs.nr_xcrs > 0 {
            vcpu.set_xcrs(&self.xcrs)?;
        }
        vcpu.set_debug_regs(&self.debug)?;
        vcpu.set_lapic(&self.lapic)?;
        set_msrs(vcpu, &self.msrs.iter().map(msr).collect::<Result<Vec<_>>>()?)?;
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }
}

/// Within its own tolerance of 250 ppm, KVM would not scale the TSC either.
fn is_another_rate(host_khz: u32, saved_khz: u32) -> bool {
    host_khz.abs_diff(saved_khz) > saved_khz / 4000
}

pub fn msr_list(msrs: &[(u32, u64)]) -> Result<Msrs> {
    let entry = |&(index, data)| kvm_msr_entry { index, data, reserved: 0 };
    Ok(Msrs::from_entries(&msrs.iter().map(entry).collect::<Vec<_>>())?)
}

/// Those of [`SAVED_MSRS`] that this CPU has.
fn get_msrs(vcpu: &VcpuFd) -> Result<Vec<(u32, u64)>> {
    let mut found = Vec::new();
    for &index in SAVED_MSRS {
        let mut list = msr_list(&[(index, 0)])?;
        if vcpu.get_msrs(&mut list)? == 1 {
            found.push((index, list.as_slice()[0].data));
        }
    }
    Ok(found)
}

pub fn set_msrs(vcpu: &VcpuFd, mut msrs: &[(u32, u64)]) -> Result<()> {
    // KVM stops at the first that it refuses. It reads some as zero that it cannot write.
    while let Some(&(index, value)) = {
        msrs = &msrs[vcpu.set_msrs(&msr_list(msrs)?)?..];
        msrs.split_off_first()
    } {
        ensure!(value == 0, "KVM refuses {value:#x} for MSR {index:#x}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rate_beyond_kvms_tolerance_is_scaled() {
        let off_by =
            |ppm: i32| is_another_rate(3_000_000_u32.strict_add_signed(3 * ppm), 3_000_000);
        assert_eq!([-1000, -200, 0, 250, 251].map(off_by), [true, false, false, false, true]);
    }
}
