//! Builds the guest's first file system: guest-init, in a cpio archive of the "newc" kind.

/// The guest's PID 1, which is a static program.
pub const GUEST_INIT: &[u8] = include_bytes!(env!("GUEST_INIT"));

/// The cpio archive that holds guest-init. It is kept in pieces, so that guest-init is copied only
/// once.
pub struct Initramfs {
    before: Vec<u8>,
    after: Vec<u8>,
}

impl Initramfs {
    pub fn new() -> Self {
        let before = [
            header("dev", libc::S_IFDIR | 0o755, 0, (0, 0)),
            // There is no console, and Rust's runtime opens this for each missing standard stream.
            header("dev/null", libc::S_IFCHR | 0o666, 0, (1, 3)),
            header("init", libc::S_IFREG | 0o755, GUEST_INIT.len(), (0, 0)),
        ];
        let padding = vec![0; GUEST_INIT.len().next_multiple_of(4) - GUEST_INIT.len()];
        let after = [padding, header("TRAILER!!!", 0, 0, (0, 0))];
        Self { before: before.concat(), after: after.concat() }
    }

    pub fn pieces(&self) -> [&[u8]; 3] {
        [&self.before, GUEST_INIT, &self.after]
    }
}

fn header(name: &str, mode: u32, size: usize, (major, minor): (usize, usize)) -> Vec<u8> {
    // Inode, mode, uid, gid, links, time, size, the archive's device, the node's, name, checksum.
    let fields = [0, mode as usize, 0, 0, 1, 0, size, 0, 0, major, minor, name.len() + 1, 0];
    let fields = fields.map(|field| format!("{field:08x}")).concat();
    let mut header = format!("070701{fields}{name}\0").into_bytes();
    header.resize(header.len().next_multiple_of(4), 0);
    header
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_archive_holds_init_and_a_null_device() {
        let archive = Initramfs::new().pieces().concat();
        let (mut rest, mut entries) = (&archive[..], Vec::new());
        while !rest.is_empty() {
            let field = |index: usize| {
                usize::from_str_radix(str::from_utf8(&rest[6 + 8 * index..][..8]).unwrap(), 16)
            };
            let (size, name_end) = (field(6).unwrap(), 110 + field(11).unwrap());
            let data = &rest[name_end.next_multiple_of(4)..];
            entries.push((str::from_utf8(&rest[110..name_end - 1]).unwrap(), &data[..size]));
            rest = &data[size.next_multiple_of(4)..];
        }
        let none = &[][..];
        let expected =
            [("dev", none), ("dev/null", none), ("init", GUEST_INIT), ("TRAILER!!!", none)];
        assert!(entries == expected);
    }
}
