//! Decides whether a guest that was saved on one CPU can go on on another.
//!
//! An update of the microcode or the kernel changes many CPUID bits that no program uses, such as
//! those for mitigations. Only an instruction that has gone could break the guest.

use anyhow::{Result, ensure};

/// The words of [`cpu_features`](super::host::cpu_features) that name the vendor come first, and
/// then the model's.
const MODEL: usize = 3;
const STEPPING: u32 = 0xf;

/// Each word that follows, with its bits for instructions and state that a guest can have.
const USED: [(&str, u32); 8] = [
    ("1.ecx", bits(&[0, 1, 9, 12, 13, 17, 19, 20, 22, 23, 25, 26, 28, 29, 30])),
    ("1.edx", bits(&[0, 4, 8, 15, 19, 23, 24, 25, 26])),
    // Not SGX, resource monitoring, tracing or mere hints.
    ("7.ebx", !bits(&[1, 2, 6, 9, 12, 13, 15, 25])),
    ("7.ecx", bits(&[1, 3, 6, 8, 9, 10, 11, 12, 14, 22, 25, 27, 28])),
    ("7.edx", bits(&[2, 3, 8, 14, 16, 23])),
    // Not AMX.
    ("0xd.eax", !bits(&[17, 18])),
    ("0x80000001.ecx", bits(&[0, 5, 6, 7, 8, 11, 16, 21])),
    ("0x80000001.edx", bits(&[11, 20, 22, 26, 27, 29])),
];

/// Both lists come from [`cpu_features`](super::host::cpu_features).
pub fn check_cpu(saved: &[u32], present: &[u32]) -> Result<()> {
    // Not every leaf is stored, so another model could lack an instruction unnoticed.
    let kind = |words: &[u32]| {
        let (&[a, b, c, model], features) = words.split_first_chunk()?;
        Some(([a, b, c], model & !STEPPING, features.len()))
    };
    let is_alike = kind(saved).is_some_and(|saved| Some(saved) == kind(present));
    ensure!(is_alike, "the guest was saved on another kind of CPU");
    for ((name, used), (saved, present)) in
        USED.iter().zip(saved.iter().zip(present).skip(MODEL + 1))
    {
        let lost = saved & !present & used;
        ensure!(
            lost == 0,
            "this CPU no longer has a feature that the saved guest may use: bit {} of CPUID {name}",
            lost.trailing_zeros()
        );
    }
    Ok(())
}

const fn bits(numbers: &[u32]) -> u32 {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A Skylake desktop with early microcode.
    const SKYLAKE: [u32; 12] = [
        0x756e_6547,
        0x4965_6e69,
        0x6c65_746e,
        0x0005_06e3,
        0x7ffa_fbff,
        0xbfeb_fbff,
        0x029c_6fbf,
        0,
        0,
        0x1f,
        0x121,
        0x2c10_0800,
    ];

    fn changed(word: usize, flipped: u32) -> [u32; 12] {
        let mut words = SKYLAKE;
        words[word] ^= flipped;
        words
    }

    #[test]
    fn mitigations_and_what_the_firmware_turns_off_do_not_matter() {
        let (mitigations, sgx, stepping) =
            (changed(8, 0xbc00_2e00), changed(6, 1 << 2), changed(3, 1));
        for other in [mitigations, sgx, stepping] {
            check_cpu(&SKYLAKE, &other).unwrap();
            check_cpu(&other, &SKYLAKE).unwrap();
        }
    }

    #[test]
    fn an_instruction_may_come_but_not_go() {
        let without_transactions = changed(6, 1 << 4 | 1 << 11);
        check_cpu(&without_transactions, &SKYLAKE).unwrap();
        let error = check_cpu(&SKYLAKE, &without_transactions).unwrap_err();
        assert!(error.to_string().ends_with("bit 4 of CPUID 7.ebx"), "{error}");
    }

    #[test]
    fn another_model_or_a_damaged_list_is_refused() {
        for other in [&changed(3, 0x10)[..], &changed(0, 1), &SKYLAKE[..11], &[]] {
            assert!(check_cpu(other, &SKYLAKE).unwrap_err().to_string().contains("kind of CPU"));
        }
    }
}
