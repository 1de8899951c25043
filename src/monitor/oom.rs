//! Makes the guest's kill for lack of memory known to the engine.
//!
//! Engines report `OOMKilled` only when the host's kernel kills something in the container's
//! cgroup. So, with the container over, we fill the cgroup until the kernel kills the machine.

use super::Crew;

const STEP: usize = 4 << 20;

/// Takes at most `limit` bytes, which is the cgroup's limit. The guest has used most of that.
pub fn provoke(limit: u64, crew: &Crew) {
    let mut ballast = Vec::new();
    for _ in (0..limit).step_by(STEP).take_while(|_| crew.is_whole()) {
        ballast.push(std::hint::black_box(vec![1_u8; STEP]));
    }
}
