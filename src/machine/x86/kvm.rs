//! Sets up, saves and restores the vCPUs, interrupt controllers and clock under KVM.

use std::arch::x86_64::__cpuid;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER,
    KVM_IRQCHIP_PIC_SLAVE, KVM_MAX_CPUID_ENTRIES, KVM_PMU_CAP_DISABLE, KVMIO, Msrs, kvm_clock_data,
    kvm_cpuid_entry2, kvm_debugregs, kvm_enable_cap, kvm_irq_level, kvm_irqchip, kvm_lapic_state,
    kvm_mp_state, kvm_msr_entry, kvm_msrs, kvm_regs, kvm_sregs, kvm_userspace_memory_region,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use rustix::ioctl::opcode::{none, read, read_write, write};
use serde::{Deserialize, Serialize};

use super::{cpuid, layout};

#[expect(clippy::cast_possible_truncation, reason = "the constant is 0xae")]
const KVM: u8 = KVMIO as u8;

/// What a machine still asks of KVM once it runs: to run, interrupt, grow, pause and save.
pub const IOCTLS: &[u32] = &[
    none(KVM, 0x80),                                 // RUN
    write::<kvm_irq_level>(KVM, 0x61),               // IRQ_LINE
    write::<kvm_userspace_memory_region>(KVM, 0x46), // SET_USER_MEMORY_REGION
    none(KVM, 0xad),                                 // KVMCLOCK_CTRL
    none(KVM, 0xa3),                                 // GET_TSC_KHZ
    read::<kvm_clock_data>(KVM, 0x7c),               // GET_CLOCK
    read_write::<kvm_irqchip>(KVM, 0x62),            // GET_IRQCHIP
    read::<kvm_mp_state>(KVM, 0x98),                 // GET_MP_STATE
    read::<kvm_regs>(KVM, 0x81),                     // GET_REGS
    read::<kvm_sregs>(KVM, 0x83),                    // GET_SREGS
    read::<kvm_xsave>(KVM, 0xa4),                    // GET_XSAVE
    read::<kvm_xcrs>(KVM, 0xa6),                     // GET_XCRS
    read::<kvm_debugregs>(KVM, 0xa1),                // GET_DEBUGREGS
    read::<kvm_lapic_state>(KVM, 0x8e),              // GET_LAPIC
    read_write::<kvm_msrs>(KVM, 0x88),               // GET_MSRS
    read::<kvm_vcpu_events>(KVM, 0x9f),              // GET_VCPU_EVENTS
];

const IRQCHIPS: [u32; 3] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC];

const TSC: u32 = 0x10;
const MICROCODE_REVISION: u32 = 0x8b;
const TSC_DEADLINE: u32 = 0x6e0;
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;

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
    pub model: CpuModel,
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

pub fn host_model(kvm: &Kvm) -> Result<CpuModel> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("read KVM's CPUID")?;
    let mut model = supported.as_slice().to_vec();
    // Older kernels leave out the CPU's name.
    for leaf in model.iter_mut().filter(|leaf| matches!(leaf.function, 0x8000_0002..=0x8000_0004)) {
        let name = __cpuid(leaf.function);
        (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (name.eax, name.ebx, name.ecx, name.edx);
    }
    Ok(model)
}

/// Adds the interrupt controllers and the vCPUs. The deadline timer stands in for a PIT.
pub fn create_vcpus(vm: &VmFd, model: &CpuModel, count: u8) -> Result<Vec<VcpuFd>> {
    vm.set_tss_address(layout::KVM_TSS).context("place KVM's task state segment")?;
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
pub fn pass_on_microcode_revision(kvm: &Kvm, vcpus: &[VcpuFd]) -> Result<()> {
    let mut list = msr_list(&[(MICROCODE_REVISION, 0)])?;
    if kvm.get_msrs(&mut list) == Ok(1) && list.as_slice()[0].data != 0 {
        for vcpu in vcpus {
            vcpu.set_msrs(&list).context("set the microcode revision")?;
        }
    }
    Ok(())
}

/// Does what firmware would, and points the first vCPU at the trampoline. It wakes the others.
pub fn prepare_boot(vcpus: &[VcpuFd]) -> Result<()> {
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
    let registers = kvm_regs { rip: layout::TRAMPOLINE.into(), rflags: 2, ..kvm_regs::default() };
    Ok(vcpus[0].set_regs(&registers)?)
}

impl State {
    /// No vCPU may be running, and no device.
    pub fn save(vm: &VmFd, vcpus: &[VcpuFd], model: &CpuModel) -> Result<Self> {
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
    pub fn restore(&self, vm: &VmFd, vcpus: &[VcpuFd]) -> Result<()> {
        ensure!(self.vcpus.len() == vcpus.len(), "the snapshot has another number of vCPUs");
        ensure!(self.irqchips.iter().map(|chip| chip.chip_id).eq(IRQCHIPS), "a controller is lost");

        // Within its own tolerance of 250 ppm, KVM would not scale the TSC either. Where it cannot,
        // the rates differ by 0.2% at most, and guest-init corrects its clock for that.
        let must_scale = vcpus[0].get_tsc_khz()?.abs_diff(self.tsc_khz) > self.tsc_khz / 4000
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
        vcpu.set_xcrs(&self.xcrs)?;
        vcpu.set_debug_regs(&self.debug)?;
        vcpu.set_lapic(&self.lapic)?;
        set_msrs(vcpu, &self.msrs.iter().map(msr).collect::<Result<Vec<_>>>()?)?;
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }
}

fn msr_list(msrs: &[(u32, u64)]) -> Result<Msrs> {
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

fn set_msrs(vcpu: &VcpuFd, mut msrs: &[(u32, u64)]) -> Result<()> {
    // KVM stops at the first that it refuses. It reads some as zero that it cannot write.
    while let Some(&(index, value)) = {
        msrs = &msrs[vcpu.set_msrs(&msr_list(msrs)?)?..];
        msrs.split_off_first()
    } {
        ensure!(value == 0, "KVM refuses {value:#x} for MSR {index:#x}");
    }
    Ok(())
}
