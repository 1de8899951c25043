//! The hardware of a VM.

use serde::{Deserialize, Serialize};

/// The guest's kernel takes RAM in sections of this size, and boots in the first.
const SECTION_MIB: u32 = 128;
/// More than any host has, and little enough for every sum.
const LARGEST_MIB: u32 = 1 << 24;

/// A VM's RAM and vCPUs. Its container uses the part that its [`Allocation`](super::Allocation)
/// says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// The RAM that the guest can reach. It grows, and never shrinks.
    pub memory_mib: u32,
    pub vcpus: u8,
    /// How far it can grow. `None` for a guest that agentvm 0.1.0 booted, whose size is fixed.
    #[serde(default)]
    max_memory_mib: Option<u32>,
}

impl Shape {
    /// The RAM in which the kernel boots.
    pub const BOOT_MIB: u32 = SECTION_MIB;
    /// The guest's kernel counts its size in these.
    pub const BLOCK_MIB: u32 = 4;

    pub const fn fixed(memory_mib: u32, vcpus: u8) -> Self {
        Self { memory_mib, vcpus, max_memory_mib: None }
    }

    /// A VM that has only the RAM to boot in, and can grow to at least `max_memory_mib`.
    pub fn smallest(vcpus: u8, max_memory_mib: u32) -> Self {
        Self { memory_mib: Self::BOOT_MIB, vcpus, max_memory_mib: Some(round_up(max_memory_mib)) }
    }

    pub fn is_elastic(self) -> bool {
        self.max_memory_mib.is_some()
    }

    pub fn max_memory_mib(self) -> u32 {
        self.max_memory_mib.unwrap_or(self.memory_mib)
    }

    /// With at least `mib` of RAM, or as much as it can have.
    pub fn grown_to(self, mib: u32) -> Self {
        Self { memory_mib: round_up(mib).min(self.max_memory_mib()).max(self.memory_mib), ..self }
    }

    /// That of the template from which it has grown.
    pub fn template(self) -> Option<Self> {
        self.is_elastic().then_some(Self { memory_mib: Self::BOOT_MIB, ..self })
    }
}

/// To whole sections, in four steps to each doubling. A VM then grows only a few times, and a host
/// that loses some memory to its next kernel keeps its template's shape.
fn round_up(mib: u32) -> u32 {
    let mib = mib.clamp(SECTION_MIB, LARGEST_MIB);
    mib.next_multiple_of(SECTION_MIB.max(1 << (mib.ilog2() - 2)))
}
