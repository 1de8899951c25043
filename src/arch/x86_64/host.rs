//! Reads the facts about the host's CPU that a running guest comes to depend on.

use std::arch::x86_64::{__cpuid_count, _rdtsc};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Why KVM cannot be used without [`has_virtualization`], and what to do.
pub const NO_VIRTUALIZATION: &str = "the CPU has no vmx or svm flag; for kvm, turn on \
    virtualization in the firmware, or nested virtualization if this host is a VM";
/// What to do if the CPU has it, and there is no `/dev/kvm`.
pub const NO_DEVICE: &str =
    "there is no /dev/kvm; for kvm, run `modprobe kvm_intel` or `modprobe kvm_amd`";

/// The vendor, model and instruction sets, which are the same on each of the host's cores.
pub fn cpu_features() -> Vec<u32> {
    let leaves = [(0, 0), (1, 0), (7, 0), (0xd, 0), (0x8000_0001, 0)];
    let [vendor, basic, structured, xsave, extended] =
        leaves.map(|(leaf, subleaf)| __cpuid_count(leaf, subleaf));
    [
        [vendor.ebx, vendor.edx, vendor.ecx],
        [basic.eax, basic.ecx, basic.edx],
        [structured.ebx, structured.ecx, structured.edx],
        [xsave.eax, extended.ecx, extended.edx],
    ]
    .concat()
}

/// For a bug report. `field` reads one of /proc/cpuinfo.
pub fn describe_cpu(field: impl Fn(&str) -> String) -> String {
    let is_virtual = field("flags").split(' ').any(|flag| flag == "hypervisor");
    format!("{}, {}", field("model name"), if is_virtual { "in a VM" } else { "on hardware" })
}

/// Whether the CPU has VMX or SVM. Without, `/dev/kvm` may open and yet be unable to run Linux.
pub fn has_virtualization() -> bool {
    __cpuid_count(1, 0).ecx & 1 << 5 != 0 || __cpuid_count(0x8000_0001, 0).ecx & 1 << 2 != 0
}

/// Measures the rate of the host's time-stamp counter, which guests read, while other work goes on.
#[derive(Clone, Copy, Debug)]
pub struct CounterMeter(TscReading);

/// The time-stamp counter and the clock, read at the same moment.
#[derive(Clone, Copy, Debug)]
struct TscReading {
    time: Duration,
    ticks: u64,
    /// By how many ticks `ticks` may be off.
    error_margin: u64,
}

impl CounterMeter {
    pub fn start() -> Self {
        Self(TscReading::best())
    }

    /// The rate in kHz, to within one part in `parts`. Waits only if it is too soon to tell.
    pub fn khz(&self, parts: u64) -> u32 {
        loop {
            let now = TscReading::best();
            let ticks = now.ticks.abs_diff(self.0.ticks);
            let elapsed = (now.time - self.0.time).as_nanos().max(1);
            if ticks > (self.0.error_margin + now.error_margin).saturating_mul(parts) {
                return u32::try_from(u128::from(ticks) * 1_000_000 / elapsed).unwrap_or(u32::MAX);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

impl TscReading {
    /// We may be preempted during one reading, but hardly during each of several.
    fn best() -> Self {
        let readings = std::iter::repeat_with(Self::take).take(5);
        readings.min_by_key(|reading| reading.error_margin).expect("there are five")
    }

    fn take() -> Self {
        let (before, time, after) = (ticks(), clock_gettime(ClockId::MonotonicRaw), ticks());
        let time = time.try_into().unwrap_or_default();
        Self { time, ticks: before.midpoint(after), error_margin: after.abs_diff(before) / 2 }
    }
}

fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { _rdtsc() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_measurements_agree_as_closely_as_promised() {
        let [first, second] = [CounterMeter::start().khz(2000), CounterMeter::start().khz(2000)];
        assert!(first > 0 && first.abs_diff(second) <= first / 500, "{first} and {second}");
    }
}
