//! Tests that new disks are valid, and that damaged ones can be repaired.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use tempfile::NamedTempFile;

use super::*;

/// Enough for the inode tables to span several groups.
const GROUPS: u32 = 24;

fn formatted() -> NamedTempFile {
    let disk = NamedTempFile::new().unwrap();
    format(disk.as_file(), GROUPS).unwrap();
    disk
}

fn condition(disk: &NamedTempFile) -> DiskState {
    examine(disk.as_file(), GROUPS).unwrap()
}

fn wipe(disk: &NamedTempFile, block: u32) {
    disk.as_file().write_all_at(&[0; BLOCK as usize], offset(block)).unwrap();
}

/// Runs one of e2fsprogs on the disk, and returns its status and its output.
fn run(program: &str, arguments: &[&str], disk: &NamedTempFile) -> (Option<i32>, String) {
    let mut command = Command::new(format!("/sbin/{program}"));
    let output = command.args(arguments).arg(disk.path()).output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stdout).into_owned())
}

fn assert_sound(disk: &NamedTempFile) {
    let (status, report) = run("e2fsck", &["-fn"], disk);
    assert!(status == Some(0) && !report.contains("? no"), "{report}");
}

fn assert_repaired(disk: &NamedTempFile, backup: u32) {
    let (status, report) = run("e2fsck", &["-y", "-B4096", &format!("-b{backup}")], disk);
    assert_eq!(status, Some(1), "{report}");
    assert_sound(disk);
    assert_eq!(condition(disk), DiskState::Formatted);
    let (_, text) = run("debugfs", &["-R", "cat precious"], disk);
    assert_eq!(text, std::fs::read_to_string("/etc/passwd").unwrap());
}

#[test]
fn e2fsck_finds_nothing_wrong_and_the_file_is_sparse() {
    let disk = formatted();
    assert_eq!(condition(&disk), DiskState::Formatted);
    assert!(disk.as_file().metadata().unwrap().blocks() * 512 < 1 << 20);
    assert_sound(&disk);
}

#[test]
fn e2fsck_recovers_the_files_from_either_backup() {
    for (lost, backup) in [(&[0, 1][..], PER_GROUP), (&[0, 1, PER_GROUP], (GROUPS - 1) * PER_GROUP)]
    {
        let disk = formatted();
        run("debugfs", &["-w", "-R", "write /etc/passwd precious"], &disk);
        lost.iter().for_each(|&block| wipe(&disk, block));
        assert_eq!(condition(&disk), DiskState::Damaged { backup: Some(backup) });
        assert_repaired(&disk, backup);
    }
}

#[test]
fn a_disk_with_no_backup_gets_one_past_its_end() {
    let disk = formatted();
    run("debugfs", &["-w", "-R", "write /etc/passwd precious"], &disk);
    [0, PER_GROUP, (GROUPS - 1) * PER_GROUP].into_iter().for_each(|block| wipe(&disk, block));
    for _ in 0..2 {
        assert_eq!(append_backup(disk.as_file(), GROUPS).unwrap(), Some(GROUPS * PER_GROUP));
    }
    assert_repaired(&disk, GROUPS * PER_GROUP);
    wipe(&disk, 1);
    assert_eq!(append_backup(disk.as_file(), GROUPS).unwrap(), None);
}

#[test]
fn only_an_empty_or_unfinished_disk_is_blank() {
    assert_eq!(condition(&NamedTempFile::new().unwrap()), DiskState::Blank);
    let disk = formatted();
    [0, PER_GROUP, (GROUPS - 1) * PER_GROUP].into_iter().for_each(|block| wipe(&disk, block));
    assert_eq!(condition(&disk), DiskState::Damaged { backup: None });
    disk.as_file().write_all_at(UNFINISHED, 0).unwrap();
    assert_eq!(condition(&disk), DiskState::Blank);
}
