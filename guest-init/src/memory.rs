//! Sets how much RAM and swap the guest has.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use agentvm_protocol::spec::{Limits, RAM_MIB, SWAP_MIB};
use anyhow::{Context, Result};

use crate::cgroup::WorkloadCgroup;
use crate::kernel;

/// From kernel patch 0015.
const SIZE: &str = "/sys/module/elastic/parameters/size";
const PAGE_SIZE: usize = 4096;

/// The guest's RAM and swap, which follow the container's limits.
pub struct Memory {
    size: File,
    ram_mib: u32,
    swap_mib: u32,
}

impl Memory {
    pub fn open() -> Result<Self> {
        let size = File::options().write(true).open(SIZE);
        let size =
            size.context("the guest kernel is of an earlier release; run `agentvm setup`")?;
        Ok(Self { size, ram_mib: 0, swap_mib: 0 })
    }

    /// Grows before the workload may use more, and shrinks only once it has had to use less.
    pub fn apply(&mut self, mut limits: Limits, workload: &WorkloadCgroup) -> Result<()> {
        let mut take = |name| limits.remove(name).map(|mib| mib.parse::<u32>()).transpose();
        let (ram_mib, swap_mib) = (take(RAM_MIB)?, take(SWAP_MIB)?);
        if let Some(mib) = ram_mib.filter(|&mib| mib > self.ram_mib) {
            self.resize(mib)?;
        }
        if let Some(mib) = swap_mib.filter(|&mib| mib > self.swap_mib) {
            add_swap(mib - self.swap_mib).context("add swap")?;
            self.swap_mib = mib;
        }
        workload.apply(&limits)?;
        ram_mib.filter(|&mib| mib < self.ram_mib).map_or(Ok(()), |mib| self.resize(mib))
    }

    fn resize(&mut self, mib: u32) -> Result<()> {
        let written = self.size.write_at(mib.to_string().as_bytes(), 0);
        written.with_context(|| format!("resize the VM to {mib} MiB; set a higher limit"))?;
        self.ram_mib = mib;
        Ok(())
    }
}

/// Swaps to one more zram device. Its pages are not the workload's, and are cold, so the host swaps
/// them out when the sandbox reaches its limit there.
fn add_swap(mib: u32) -> Result<()> {
    let name = format!("zram{}", fs::read_to_string("/sys/class/zram-control/hot_add")?.trim());
    let pages = mib.checked_mul(256).context("that is too much")?;
    let size = (u64::from(pages) + 1) * PAGE_SIZE as u64;
    fs::write(format!("/sys/block/{name}/disksize"), size.to_string())?;
    let path = format!("/dev/{name}");
    File::options().write(true).open(&path)?.write_all_at(&swap_header(pages), 0)?;
    Ok(kernel::swap_on(&path)?)
}

/// The page that `mkswap` writes before this many others.
fn swap_header(pages: u32) -> [u8; PAGE_SIZE] {
    const MAGIC: &[u8] = b"SWAPSPACE2";
    const VERSION: u32 = 1;
    let mut header = [0; PAGE_SIZE];
    header[1024..][..8].copy_from_slice([VERSION, pages].map(u32::to_ne_bytes).as_flattened());
    header[PAGE_SIZE - MAGIC.len()..].copy_from_slice(MAGIC);
    header
}
