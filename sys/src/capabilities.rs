//! Changes the bounding and ambient capability sets, which take one capability at a time.

use std::io;

use rustix::io::Errno;
use rustix::thread::CapabilitySet;

fn each(set: CapabilitySet) -> impl Iterator<Item = CapabilitySet> {
    (0..u64::BITS)
        .map(|bit| CapabilitySet::from_bits_retain(1 << bit))
        .filter(move |&one| set.contains(one))
}

/// Drops all others from the bounding set, those newer than this program included.
pub fn bound_to(keep: CapabilitySet) -> io::Result<()> {
    for capability in each(CapabilitySet::from_bits_retain(!keep.bits())) {
        match rustix::thread::remove_capability_from_bounding_set(capability) {
            // Past the kernel's last.
            Err(Errno::INVAL) => break,
            dropped => dropped?,
        }
    }
    Ok(())
}

pub fn raise_ambient(set: CapabilitySet) -> io::Result<()> {
    each(set)
        .try_for_each(|one| Ok(rustix::thread::configure_capability_in_ambient_set(one, true)?))
}
