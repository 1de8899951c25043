//! Reads the facts about the host's CPU that a running guest comes to depend on.

use std::fs;
use std::path::Path;

/// Why KVM cannot be used without [`has_virtualization`], and what to do.
pub const NO_VIRTUALIZATION: &str = "Linux did not start at EL2, or was built without KVM; for \
    kvm, use a bare-metal host, or turn on nested virtualization if this host is a VM";
/// What to do if the CPU has it, and there is no `/dev/kvm`.
pub const NO_DEVICE: &str =
    "there is no /dev/kvm; for kvm in a container, start it with `--device /dev/kvm`";

/// The model of the first core, and then the halves of `AT_HWCAP` and `AT_HWCAP2`, low ones first.
/// Those hold the features that all cores have.
pub fn cpu_features() -> Vec<u32> {
    let model = fs::read_to_string("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1");
    let model = model.ok().and_then(|it| u32::from_str_radix(it.trim().get(2..)?, 16).ok());
    let (first, second) = rustix::param::linux_hwcap();
    let halves: [u32; 4] = zerocopy::transmute!([first, second]);
    [&[model.unwrap_or(0)][..], &halves].concat()
}

/// For a bug report. `field` reads one of /proc/cpuinfo, which has no model's name here.
pub fn describe_cpu(field: impl Fn(&str) -> String) -> String {
    format!("arm64, part {} of implementer {}", field("CPU part"), field("CPU implementer"))
}

/// Whether the kernel found that it can run VMs. No register that we may read says so.
pub fn has_virtualization() -> bool {
    ["/dev/kvm", "/sys/class/misc/kvm"].iter().any(|path| Path::new(path).exists())
}

/// Gives the rate of the host's counter, which guests read, and which KVM cannot scale.
#[derive(Clone, Copy, Debug)]
pub struct CounterMeter {
    hz: u64,
}

impl CounterMeter {
    pub fn start() -> Self {
        let hz;
        // SAFETY: Linux lets every program read this register, and that touches no memory.
        unsafe { std::arch::asm!("mrs {}, cntfrq_el0", out(reg) hz, options(nomem, nostack)) };
        Self { hz }
    }

    /// The rate in kHz. The CPU states it, so it is always precise enough.
    pub fn khz(&self, _parts: u64) -> u32 {
        u32::try_from(self.hz / 1000).unwrap_or(u32::MAX)
    }
}
