//! Tests of where private folders go.

use agentvm_sys::errors::one_line;
use serde_json::json;

use super::*;
use crate::plan::tests::{bind, plan_with};

/// The host's regular files. Every mount's source is a folder.
struct Listed<'a>(&'a [&'a str]);

impl Files for Listed<'_> {
    fn inspect(&self, folder: &Path, path: &Path) -> Contents {
        let whole = folder.join(path.strip_prefix("/").unwrap_or(path));
        match self.0.iter().map(Path::new).find(|file| file.starts_with(&whole)) {
            Some(file) if file == whole => Contents::Other,
            Some(_) => Contents::Folder,
            None if whole == folder => Contents::EmptyFolder,
            None => Contents::Missing,
        }
    }

    fn home(&self) -> PathBuf {
        "/home/me".into()
    }
}

/// Each disk as `SOURCE: FOLDER...`, where a `+` marks a folder that starts as a copy. Each mount is
/// `SOURCE:DESTINATION`.
fn disks(entries: &[&str], cwd: &str, mounts: &[&str], files: &[&str]) -> Result<String, String> {
    let mounts: Vec<_> =
        mounts.iter().flat_map(|it| it.split_once(':')).map(|(a, b)| bind(a, b)).collect();
    let plan = plan_with(&[
        ("mounts", json!(mounts)),
        ("process.cwd", json!(cwd)),
        ("process.capabilities", json!({"bounding": ["CAP_SYS_ADMIN"]})),
    ]);
    let entries: Vec<_> = entries.iter().map(ToString::to_string).collect();
    let disks =
        plan.unwrap().private_disks(&entries, &Listed(files)).map_err(|it| one_line(&it))?;
    let describe = |disk: &Disk| {
        let folder = |it: &PrivateFolder| {
            format!(" {}{}", it.destination.display(), if it.copy_up { "+" } else { "" })
        };
        let folders: String = disk.folders.iter().map(folder).collect();
        format!("{}:{folders}", disk.source.as_deref().unwrap_or("own".as_ref()).display())
    };
    Ok(disks.iter().map(describe).collect::<Vec<_>>().join(", "))
}

#[test]
fn the_project_holds_the_working_directory_or_is_the_only_folder() {
    let target = |cwd, mounts: &[&str]| disks(&["target"], cwd, mounts, &[]);
    assert_eq!(target("/w/src", &["/p:/w", "/d:/data"]).unwrap(), "/p: /w/target");
    let beside = ["/p:/w", "/o:/w/out", "/e/volumes/v/_data:/data", "/h:/etc/hosts"];
    assert_eq!(target("/", &beside).unwrap(), "/p: /w/target");
    assert_eq!(target("/w", &[]).unwrap(), "");
    assert!(target("/", &["/p:/w", "/d:/data"]).unwrap_err().contains("several mounts"));
}

#[test]
fn a_folder_is_on_the_disk_of_its_mount_or_else_of_the_project() {
    let entries = ["~/.cache/pip", "/opt/cache", "a/b", "a/b/c", "absent/b"];
    assert_eq!(
        disks(&entries, "/w", &["/h:/home/me", "/p:/w"], &["/p/a/file"]).unwrap(),
        "/h: /home/me/.cache/pip, /p: /opt/cache+ /w/a/b"
    );
    assert_eq!(disks(&entries, "/", &[], &[]).unwrap(), "own: /home/me/.cache/pip+ /opt/cache+");
}

#[test]
fn a_mount_at_the_folder_wins_and_one_in_it_is_refused() {
    assert_eq!(disks(&["target"], "/w", &["/p:/w", "/t:/w/target"], &[]).unwrap(), "");
    let error = disks(&["target"], "/w", &["/p:/w", "/t:/w/target/out"], &[]).unwrap_err();
    assert!(error.contains("/w/target/out is mounted in it"), "{error}");
}

#[test]
fn an_engines_storage_in_a_mount_is_private_unless_it_has_files_of_its_own() {
    let (podman, containerd) =
        ("/bundle/rootfs/usr/bin/podman", "/bundle/rootfs/usr/local/bin/containerd");
    let home = |files: &[&str]| disks(&[], "/", &["/h:/home/dev"], files).unwrap();
    assert_eq!(home(&[podman]), "/h: /home/dev/.local/share/containers");
    assert_eq!(home(&[podman, "/h/.local/share/containers/storage/db"]), "");
    assert_eq!(home(&[]), "");

    let files = [
        containerd,
        "/bundle/rootfs/var/lib/containerd/db",
        "/volumes/v/_data/lib/containerd/db",
        "/var/lib/containerd/db",
    ];
    let var = |mount| disks(&[], "/", &[mount], &files).unwrap();
    assert_eq!(var("/volumes/v/_data:/var"), "/volumes/v/_data: /var/lib/containerd+");
    assert_eq!(var("/var:/var"), "");
    assert_eq!(var("/empty:/var/lib/containerd"), "");
}
