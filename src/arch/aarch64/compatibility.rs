//! Decides whether a guest that was saved on one CPU can go on on another.
//!
//! KVM has the last word, since it refuses to restore an ID register that claims too much. This
//! check gives the reason before a VM is made.

use anyhow::{Result, ensure};

/// The bits of `MIDR_EL1` that count the revisions of one model.
const REVISION: u32 = 0x00f0_000f;

/// Each word that follows the model, with the bits for what a guest never has or has for itself.
const IGNORED: [(&str, u64); 2] = [
    // The event stream, SVE and pointer authentication.
    ("AT_HWCAP", 1 << 2 | 1 << 22 | 3 << 30),
    // SVE, MTE and SME.
    ("AT_HWCAP2", 0x7e | 0x1e00 | 1 << 18 | 0x1ff << 22 | 1 << 33 | 0x7f << 36),
];

/// Both lists come from [`cpu_features`](super::host::cpu_features).
pub fn check_cpu(saved: &[u32], present: &[u32]) -> Result<()> {
    let kind = |words: &[u32]| Some((words.first()? & !REVISION, words.len()));
    let is_alike = kind(saved).is_some_and(|saved| Some(saved) == kind(present));
    ensure!(is_alike, "the guest was saved on another kind of CPU");
    let join = |&[low, high]: &[u32; 2]| u64::from(high) << 32 | u64::from(low);
    let [saved, present] = [saved, present].map(|words| words[1..].as_chunks().0.iter().map(join));
    for ((name, ignored), (saved, present)) in IGNORED.iter().zip(saved.zip(present)) {
        let lost = saved & !present & !ignored;
        ensure!(
            lost == 0,
            "this CPU no longer has a feature that the saved guest may use: bit {} of {name}",
            lost.trailing_zeros()
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A Neoverse V1, with SVE and pointer authentication.
    const V1: [u32; 5] = [0x411f_d401, 0xdfff_ffff, 0, 0x0001_f201, 0];

    fn changed(word: usize, flipped: u32) -> [u32; 5] {
        let mut words = V1;
        words[word] ^= flipped;
        words
    }

    #[test]
    fn a_revision_and_what_is_withheld_do_not_matter() {
        for other in [changed(0, 1), changed(1, 1 << 22 | 3 << 30), changed(3, 0x1200)] {
            check_cpu(&V1, &other).unwrap();
        }
    }

    #[test]
    fn an_instruction_may_come_but_not_go() {
        let without_atomics = changed(1, 1 << 8);
        check_cpu(&without_atomics, &V1).unwrap();
        let error = check_cpu(&V1, &without_atomics).unwrap_err();
        assert!(error.to_string().ends_with("bit 8 of AT_HWCAP"), "{error}");
    }

    #[test]
    fn another_model_or_a_damaged_list_is_refused() {
        for other in [&changed(0, 0x10)[..], &V1[..4], &[]] {
            assert!(check_cpu(other, &V1).unwrap_err().to_string().contains("kind of CPU"));
        }
    }
}
