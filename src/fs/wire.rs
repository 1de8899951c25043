//! Defines FUSE's wire format, version 7.38, and the additions of our kernel patch.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR: u32 = 7;
pub const MINOR: u32 = 38;
pub const ROOT: u64 = 1;

/// The offset after a directory's last entry. The patched kernel does not ask what follows it.
pub const END_OF_DIRECTORY: u64 = i64::MAX.cast_unsigned();

/// What a request asks for.
pub mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const SETXATTR: u32 = 21;
    pub const GETXATTR: u32 = 22;
    pub const LISTXATTR: u32 = 23;
    pub const REMOVEXATTR: u32 = 24;
    pub const INIT: u32 = 26;
    pub const FSYNCDIR: u32 = 30;
    pub const GETLK: u32 = 31;
    pub const SETLK: u32 = 32;
    pub const CREATE: u32 = 35;
    pub const DESTROY: u32 = 38;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
    pub const LSEEK: u32 = 46;
    pub const COPY_FILE_RANGE: u32 = 47;
    pub const SYNCFS: u32 = 50;
    pub const TMPFILE: u32 = 51;
    /// Ours: fetches notices.
    pub const NOTICES: u32 = 4000;
}

/// What `INIT` agrees on.
pub mod feature {
    pub const POSIX_LOCKS: u64 = 1 << 1;
    pub const BIG_WRITES: u64 = 1 << 5;
    pub const DONT_MASK: u64 = 1 << 6;
    pub const FLOCK_LOCKS: u64 = 1 << 10;
    pub const AUTO_INVAL_DATA: u64 = 1 << 12;
    pub const DO_READDIRPLUS: u64 = 1 << 13;
    pub const ASYNC_DIO: u64 = 1 << 15;
    pub const PARALLEL_DIROPS: u64 = 1 << 18;
    pub const POSIX_ACL: u64 = 1 << 20;
    pub const MAX_PAGES: u64 = 1 << 22;
    pub const CACHE_SYMLINKS: u64 = 1 << 23;
    pub const SETXATTR_EXT: u64 = 1 << 29;
    pub const INIT_EXT: u64 = 1 << 30;
    /// Ours: replies carry [`news`](super::news), and requests say what the guest knows.
    pub const CURRENT: u64 = 1 << 61;
    /// Ours: an entry's `generation` is the file's time of birth in nanoseconds, or 0.
    pub const BIRTH: u64 = 1 << 62;
    /// Ours: the kernel has the patch.
    pub const PATCHED: u64 = 1 << 63;
}

/// Which of our additions a guest's kernel has agreed on. Each level includes those before it.
///
/// Snapshots store the index, and the first release stored `false` or `true` in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Additions {
    None,
    Patched,
    Birth,
    Current,
}

impl Additions {
    pub fn among(features: u64) -> Self {
        let has = |feature| features & feature != 0;
        match (has(feature::PATCHED), has(feature::BIRTH), has(feature::CURRENT)) {
            (false, ..) => Self::None,
            (true, false, _) => Self::Patched,
            (true, true, false) => Self::Birth,
            (true, true, true) => Self::Current,
        }
    }
}

/// How many low bits of a guest's inode number are the host's own.
pub const HOST_INODE_BITS: u32 = 44;

/// Which fields of a `SetattrIn` count.
pub mod set {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
}

/// Ours: what `Attr::flags` lets the patched kernel skip.
pub mod hint {
    /// From this bit on, 17 bits stand for the host's device. They are 0 in the root file system.
    pub const DEVICE_SHIFT: u32 = 8;
    /// The directory has just been made, and was empty when its watch began.
    pub const EMPTY: u32 = 1 << 28;
    /// The file has no extended attributes, so no ACL and no capabilities.
    pub const NO_XATTRS: u32 = 1 << 29;
    /// The file is the container's own: locks stay in the guest, and reading needs no `OPEN`.
    pub const PRIVATE: u32 = 1 << 30;
    /// Only the guest has changed the file, so its cached pages hold whatever the times say.
    pub const PAGES_VALID: u32 = 1 << 31;
}

/// Ours: flags in `OutHeader::len`. A reply with neither may have told of a change on the host.
pub mod news {
    /// The reply tells of nothing that the host has done.
    pub const NONE: u32 = 1 << 30;
    /// The guest has fetched the notices of all that the host has done.
    pub const CURRENT: u32 = 1 << 31;
}

/// Ours, in `SetattrIn::valid` and `CreateIn::open_flags`: the guest knows that the request's node
/// has no extended attributes, so the server need not look.
pub const KNOWS_NO_XATTRS: u32 = 1 << 31;

/// Ours: the kinds of `Notice`.
pub mod notice {
    /// A name in the directory `node` changed. `child` is the node that has it now, if any.
    pub const ENTRY: u32 = 1;
    /// The attributes or contents of `node` changed.
    pub const INODE: u32 = 2;
    /// Changes were missed, so nothing cached holds.
    pub const EXPIRE_ALL: u32 = 3;
    /// Whatever was cached for a short time only is to be asked for again.
    pub const EXPIRE_SHORT: u32 = 4;
    /// The guest is to forget the nodes that it does not use.
    pub const SHRINK: u32 = 5;
    /// Added to a kind: the guest made this change itself, so its watchers have heard of it.
    pub const QUIET: u32 = 1 << 31;
}

pub const OPEN_KEEP_CACHE: u32 = 1 << 1;
pub const OPEN_NO_FLUSH: u32 = 1 << 5;
pub const WRITE_FROM_CACHE: u32 = 1 << 0;
pub const FSYNC_DATA_ONLY: u32 = 1 << 0;
pub const LOCK_IS_FLOCK: u32 = 1 << 0;
pub const SETXATTR_CLEARS_SETGID: u32 = 1 << 0;

/// Declares structures that are their own bytes, with public fields.
macro_rules! records {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

records! {
    InHeader {
        len: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, pid: u32, padding: u32,
    }
    OutHeader { len: u32, error: i32, unique: u64 }

    InitIn { major: u32, minor: u32, max_readahead: u32, flags: u32, flags2: u32 }
    InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32, max_background: u16,
        congestion_threshold: u16, max_write: u32, time_granularity: u32, max_pages: u16,
        map_alignment: u16, flags2: u32, unused: [u32; 7],
    }

    Attr {
        ino: u64, size: u64, blocks: u64, atime: i64, mtime: i64, ctime: i64, atime_nsec: u32,
        mtime_nsec: u32, ctime_nsec: u32, mode: u32, nlink: u32, uid: u32, gid: u32, rdev: u32,
        block_size: u32, flags: u32,
    }
    AttrOut { valid: u64, valid_nsec: u32, padding: u32, attr: Attr }
    /// With `node` 0, says that the name does not exist.
    EntryOut {
        node: u64, generation: u64, entry_valid: u64, attr_valid: u64, entry_valid_nsec: u32,
        attr_valid_nsec: u32, attr: Attr,
    }
    SetattrIn {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64, atime: i64, mtime: i64,
        ctime: i64, atime_nsec: u32, mtime_nsec: u32, ctime_nsec: u32, mode: u32, unused: u32,
        uid: u32, gid: u32, unused2: u32,
    }
    StatfsOut {
        blocks: u64, free_blocks: u64, available_blocks: u64, files: u64, free_files: u64,
        block_size: u32, name_max: u32, fragment_size: u32, unused: [u32; 7],
    }

    BatchForgetIn { count: u32, padding: u32 }
    ForgetOne { node: u64, lookups: u64 }
    MknodIn { mode: u32, rdev: u32, umask: u32, padding: u32 }
    MkdirIn { mode: u32, umask: u32 }
    CreateIn { flags: u32, mode: u32, umask: u32, open_flags: u32 }
    RenameIn { new_parent: u64, flags: u32, padding: u32 }
    /// Followed by the name, padded to eight bytes.
    Dirent { ino: u64, next: u64, name_len: u32, kind: u32 }

    OpenIn { flags: u32, open_flags: u32 }
    OpenOut { handle: u64, open_flags: u32, padding: u32 }
    /// Heads a read, a write or a directory listing.
    TransferIn {
        handle: u64, offset: u64, size: u32, transfer_flags: u32, lock_owner: u64, flags: u32,
        padding: u32,
    }
    /// The length of a write or of an extended attribute.
    Size { size: u32, padding: u32 }
    FsyncIn { handle: u64, flags: u32, padding: u32 }
    FallocateIn { handle: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    LseekIn { handle: u64, offset: u64, whence: i32, padding: u32 }
    CopyIn {
        handle: u64, offset: u64, target: u64, target_handle: u64, target_offset: u64, length: u64,
        flags: u64,
    }
    SetxattrIn { size: u32, flags: u32, extra_flags: u32, padding: u32 }

    /// `end` is inclusive.
    Lock { start: u64, end: u64, kind: i32, pid: u32 }
    LockIn { handle: u64, owner: u64, lock: Lock, flags: u32, padding: u32 }
    /// Ours: if `notices` is not 0, the guest fetches them before it reads under the new lock.
    /// If `alone` is not 0, no one else uses the file, so the guest's mappings of it stay valid.
    LockOut { notices: u32, alone: u32 }

    /// Ours. `settle` is not 0 when the guest must catch up even with what no watch covers.
    NoticesIn { size: u32, settle: u32 }
    /// Ours. Followed by the name and a NUL, padded to eight bytes. `events` are inotify's.
    Notice { kind: u32, events: u32, node: u64, child: u64, cookie: u32, name_len: u32 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_in_a_snapshot_of_the_first_release_reads_as_its_additions() {
        let read = |flag: bool| postcard::from_bytes(&postcard::to_extend(&flag, vec![]).unwrap());
        assert_eq!([false, true].map(read), [Ok(Additions::None), Ok(Additions::Patched)]);
    }
}
