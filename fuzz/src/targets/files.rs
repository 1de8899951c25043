//! FUSE requests, with changes on the host and damaged restores between them.

use std::fs;

use agentvm::fs::wire::*;
use agentvm::fs::{HidePatterns, Journal, ReviewedMount, ShareOptions};
use zerocopy::IntoBytes;

use super::Body;
use crate::cell::Cell;
use crate::input::{Step, script, steps};
use crate::view::{Client, View, call};

// Any other first byte begins a request.
const RAW: u8 = 0xf0;
const RESTORE: u8 = 0xf1;
const HOST_CHANGE: u8 = 0xf2;

pub fn prepare(cell: Cell) -> Body {
    let view = View::new(cell);
    Box::new(move |input| view.with_tree(|| serve(&view, input)))
}

fn serve(view: &View, input: &[u8]) -> bool {
    let mut steps = steps(input);
    let [is_stock, hides, reviews] = steps.next().unwrap().take::<[u8; 3]>().map(|it| it % 2 == 1);
    let mut share_options = ShareOptions::default();
    if hides {
        share_options.hidden = HidePatterns::parse(&["h*", "x/y"]).unwrap();
    }
    if reviews {
        // The view's own root has the same names as the mount, and stands for the owner's folder.
        for path in ["/view/w/d", "/view/w/f"] {
            // Before Linux 6.6, a tmpfs cannot have the mark.
            let _ = agentvm::fs::copy::mark_placeholder(fs::File::open(path).unwrap());
        }
        let (source, journal) =
            (fs::File::open("/view").unwrap().into(), Journal(tempfile::tempfile().unwrap()));
        share_options.reviewed.push(ReviewedMount { destination: "/w".into(), source, journal });
    }
    let mut client =
        Client::mount(view, share_options, if is_stock { u32::MAX >> 1 } else { u32::MAX });
    steps.fold(true, |is_accepted, step| {
        is_accepted
            & match step.0 {
                [RAW, bytes @ ..] => client.send(bytes.to_vec(), 4096),
                [RESTORE, harm @ ..] => restore(&mut client, Step(harm)),
                [HOST_CHANGE, change @ ..] => {
                    let is_made = change_on_host(Step(change));
                    client.server.poll();
                    is_made
                }
                _ => client.ask(step),
            }
    })
}

fn restore(client: &mut Client, harm: Step<'_>) -> bool {
    let Ok(state) = client.server.save() else { return false };
    let mut bytes = postcard::to_extend(&state, Vec::new()).unwrap();
    harm.damage(&mut bytes);
    postcard::from_bytes(&bytes).is_ok_and(|state| client.server.restore(state).is_ok())
}

/// None of these follows a link that the guest has made.
fn change_on_host(mut step: Step<'_>) -> bool {
    let paths = ["/view/w/f", "/view/w/d", "/view/w/l", "/view/w/n", "/view/f", "/view/d"];
    let (path, other) = (step.choose(&paths), step.choose(&paths));
    match step.byte() % 5 {
        0 => fs::rename(path, other),
        1 => fs::remove_file(path),
        2 => fs::remove_dir_all(path),
        3 => fs::create_dir(path),
        _ => fs::File::create_new(path).map(drop),
    }
    .is_ok()
}

/// Requests that change the tree, each series after the step `first`.
pub fn changes(first: &[u8]) -> Vec<Vec<u8>> {
    let create = CreateIn { flags: 2, mode: libc::S_IFREG | 0o644, ..CreateIn::default() };
    let write = TransferIn { handle: 2, offset: 4090, size: 9, ..TransferIn::default() };
    let valid = set::SIZE | set::MODE | set::UID | set::MTIME;
    let attributes = SetattrIn { valid, size: 7, mode: 0o4755, uid: 5, ..SetattrIn::default() };
    let punch = FallocateIn { handle: 2, offset: 1, length: 4500, mode: 3, padding: 0 };
    let copy = CopyIn { target: 8, target_handle: 2, length: 99, ..CopyIn::default() };
    let fifo = MknodIn { mode: libc::S_IFIFO | 0o600, ..MknodIn::default() };
    let exchange = RenameIn { new_parent: 2, flags: libc::RENAME_EXCHANGE, padding: 0 };
    let xattr = SetxattrIn { size: 1, ..SetxattrIn::default() };
    let [file, directory] = [4u64, 3].map(u64::to_le_bytes);
    vec![
        script(&[
            &[first],
            &[&call(opcode::CREATE, 2), create.as_bytes(), b"n\0"],
            &[&call(opcode::WRITE, 4), write.as_bytes(), b"new bytes"],
            // After the write, since a placeholder's bytes are on another file system (EXDEV).
            &[&call(opcode::COPY_FILE_RANGE, 4), copy.as_bytes()],
            &[&call(opcode::FALLOCATE, 4), punch.as_bytes()],
            &[&call(opcode::SETATTR, 4), attributes.as_bytes()],
            &[&call(opcode::UNLINK, 2), b"f\0"],
        ]),
        script(&[
            &[first],
            &[&call(opcode::MKDIR, 2), MkdirIn { mode: 0o755, umask: 0 }.as_bytes(), b"e\0"],
            &[&call(opcode::SYMLINK, 3), b"s\0../../../outside\0"],
            &[&call(opcode::MKNOD, 3), fifo.as_bytes(), b"p\0"],
            &[&call(opcode::LINK, 3), &file, b"k\0"],
            &[&call(opcode::RENAME, 2), &directory, b"f\0m\0"],
            &[&call(opcode::RENAME2, 2), exchange.as_bytes(), b"d\0l\0"],
            &[&call(opcode::RMDIR, 2), b"e\0"],
        ]),
        script(&[
            &[first],
            &[&call(opcode::SETXATTR, 5), xattr.as_bytes(), b"user.a\0v"],
            &[&call(opcode::GETXATTR, 5), Size { size: 9, padding: 0 }.as_bytes(), b"user.a\0"],
            &[&call(opcode::LISTXATTR, 5), Size { size: 99, padding: 0 }.as_bytes()],
            &[&call(opcode::REMOVEXATTR, 5), b"user.a\0"],
            &[&call(opcode::TMPFILE, 2), create.as_bytes()],
            &[&call(opcode::LINK, 2), &8u64.to_le_bytes(), b"t\0"],
        ]),
    ]
}

pub fn seeds() -> Vec<Vec<u8>> {
    let read = TransferIn { size: 4096, ..TransferIn::default() };
    let lock = Lock { start: 5, end: 9, kind: libc::F_WRLCK, pid: 0 };
    let lock = LockIn { handle: 2, owner: 1, lock, ..LockIn::default() };
    let seek = LseekIn { whence: libc::SEEK_HOLE, ..LseekIn::default() };
    let forget = BatchForgetIn { count: 1, padding: 0 };
    let others = [
        script(&[
            &[],
            &[&call(opcode::OPEN, 4), OpenIn { flags: 2, open_flags: 0 }.as_bytes()],
            &[&call(opcode::SETLK, 4), lock.as_bytes()],
            &[&[RESTORE]],
            &[&call(opcode::GETLK, 4), lock.as_bytes()],
            &[&call(opcode::READ, 4), read.as_bytes()],
            &[&call(opcode::LSEEK, 4), seek.as_bytes()],
            &[&call(opcode::FSYNC, 4), FsyncIn::default().as_bytes()],
            &[&call(opcode::RELEASE, 4)],
        ]),
        script(&[
            &[],
            &[&call(opcode::READDIRPLUS, 2), read.as_bytes()],
            &[&[HOST_CHANGE, 0, 3, 0]],
            &[&call(opcode::NOTICES, 1), NoticesIn { size: 4096, settle: 1 }.as_bytes()],
            &[&call(opcode::LOOKUP, 2), b"n\0"],
            &[&call(opcode::READLINK, 6)],
            &[&call(opcode::STATFS, 2)],
            &[&call(opcode::BATCH_FORGET, 1), forget.as_bytes(), [7u64, 1].as_bytes()],
            &[&[RAW], &crate::view::request(opcode::GETATTR, ROOT, 0, &[])],
        ]),
    ];
    [changes(&[]), changes(&[1, 1, 1]), others.into()].concat()
}
