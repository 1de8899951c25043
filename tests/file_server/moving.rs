//! Renaming a directory that is in the lower layer of an overlay.

use agentvm::fs::wire::{RenameIn, opcode};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::guest::{Guest, c};

/// An overlay at `over`, which has room for 1 MiB of changes. `script` fills its lower layer.
fn overlaid(script: &str) -> Guest {
    Guest::new(&format!(
        "mkdir ../lower ../rw over; (cd ../lower; mkdir -p old/deep; echo text >old/deep/file; {script})
        mount -t tmpfs -o size=1m rw ../rw; mkdir ../rw/upper ../rw/work
        mount -t overlay over -o lowerdir=../lower,upperdir=../rw/upper,workdir=../rw/work,redirect_dir=off over"
    ))
}

fn rename(guest: &mut Guest) -> Result<()> {
    let [over, _] = ["over", "over/old"].map(|path| guest.node(path));
    let to = RenameIn { new_parent: over, ..RenameIn::default() };
    guest.call(opcode::RENAME2, over, &[to.as_bytes(), &c("old"), &c("new")]).map(drop)
}

fn listing(guest: &Guest) -> String {
    guest.host("cd over; find . -mindepth 1 -printf '%P %m\\n' | sort")
}

#[test]
fn a_lower_directory_moves_with_its_nodes_and_modes() {
    let mut guest = overlaid("chmod 750 old/deep");
    let [directory, file] = ["over/old/deep", "over/old/deep/file"].map(|path| guest.node(path));
    let before = listing(&guest);
    assert_eq!(rename(&mut guest), Ok(()));
    assert_eq!(listing(&guest), before.replace("old", "new"));
    assert_eq!(guest.node("over/new/deep"), directory);
    assert_eq!(guest.read(file).unwrap(), b"text\n");
}

#[test]
fn a_directory_that_holds_a_mount_stays_whole() {
    let mut guest = overlaid("mkdir old/mounted");
    guest.host("mount --bind work over/old/mounted");
    let before = listing(&guest);
    assert_eq!(rename(&mut guest), Err(Errno::XDEV));
    assert_eq!(listing(&guest), before);
}

#[test]
fn a_move_that_runs_out_of_room_is_put_back() {
    let mut guest =
        overlaid("mkdir -m 711 new; touch old/first; head -c 2M /dev/urandom >old/deep/big");
    let before = listing(&guest);
    assert_eq!(rename(&mut guest), Err(Errno::NOSPC));
    assert_eq!(listing(&guest), before);
}
