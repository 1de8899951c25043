//! Parses and writes git's `packed-refs` file, which the guest may have written.

use std::collections::BTreeMap;

/// A larger file is rewound like any other.
pub const MAX_LEN: u64 = 64 << 20;

/// The contents of a `packed-refs` file: each ref's object id in hexadecimal, by the ref's full
/// name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PackedRefs(pub BTreeMap<Vec<u8>, Vec<u8>>);

impl PackedRefs {
    /// `None` if it is empty or malformed. What tags point to is left out, since git can look it up.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let lines = bytes.strip_suffix(b"\n")?.split(|&byte| byte == b'\n');
        let entry = |line: &[u8]| {
            let (id, name) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
            let is_id = matches!(id.len(), 40 | 64) && id.iter().all(u8::is_ascii_hexdigit);
            (is_id && name.starts_with(b" refs/")).then(|| (name[1..].to_vec(), id.to_vec()))
        };
        let entries = lines.filter(|line| !matches!(line.first(), Some(b'#' | b'^')));
        entries.map(entry).collect::<Option<_>>().map(Self)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let lines = self.0.iter().flat_map(|(name, id)| [id, &b" "[..], name, b"\n"]);
        std::iter::once(&b"# pack-refs with: sorted \n"[..])
            .chain(lines)
            .flatten()
            .copied()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_read_is_written_with_the_same_refs(
            text in "(([0-9a-f]{40} refs/[a-c/ ]{0,4}|[#^].{0,9})\n){0,6}(.{0,45}\n?)?",
        ) {
            if let Some(refs) = PackedRefs::parse(text.as_bytes()) {
                prop_assert!(refs.0.len() <= text.lines().count());
                prop_assert_eq!(PackedRefs::parse(&refs.to_bytes()), Some(refs));
            }
        }
    }
}
