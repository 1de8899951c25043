//! The kernel's list of a process's mounts.

use std::path::PathBuf;

use agentvm_sys::mount::unescape;

/// A line of `mountinfo`.
#[derive(Debug, PartialEq)]
pub struct Entry {
    pub id: u64,
    /// The same for all mounts of one file system.
    pub device: Vec<u8>,
    /// The folder of that file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub is_writable: bool,
    pub is_id_mapped: bool,
}

pub fn parse(table: &[u8]) -> Vec<Entry> {
    table.split(|&byte| byte == b'\n').filter_map(entry).collect()
}

fn entry(line: &[u8]) -> Option<Entry> {
    let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
    let &[id, _, device, root, point, options, ..] = &fields[..] else { return None };
    let has = |wanted: &[u8]| options.split(|&byte| byte == b',').any(|option| option == wanted);
    Some(Entry {
        id: str::from_utf8(id).ok()?.parse().ok()?,
        device: device.to_vec(),
        root: unescape(root)?,
        point: unescape(point)?,
        is_writable: has(b"rw"),
        is_id_mapped: has(b"idmapped"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_path_comes_back_whatever_the_other_lines_hold(
            path in "/[a0é \t\n\\\\]{0,12}",
            noise in "[0-9 /\\\\]{0,30}",
        ) {
            let escape = |it: char| match it {
                ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", u32::from(it)),
                _ => it.to_string(),
            };
            let escaped: String = path.chars().map(escape).collect();
            let line = format!("7 1 8:1 {escaped} {escaped} ro,idmapped shared:2 - ext4 /dev/a rw");
            let expected = Entry {
                id: 7,
                device: b"8:1".into(),
                root: path.clone().into(),
                point: path.into(),
                is_writable: false,
                is_id_mapped: true,
            };
            prop_assert_eq!(parse(format!("{noise}\n{line}\n").as_bytes()).pop(), Some(expected));
        }
    }
}
