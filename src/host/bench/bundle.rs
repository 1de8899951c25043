//! Makes the bundles for `doctor --bench`. They borrow the host's programs, and so need no image.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;
use rustix::process::{getegid, geteuid};
use serde_json::{Value, json};

use crate::jail::caller;
use crate::plan;

const SYSTEM_FOLDERS: [&str; 4] = ["/bin", "/lib", "/lib64", "/usr"];
const FILES: usize = 500;
const FILES_PER_FOLDER: usize = 25;

/// Makes the folder that the containers work in, with a tree of small files.
pub fn make_work_folder(work: &Path) -> Result<()> {
    for index in 0..FILES {
        let folder = work.join(format!("tree/{}", index / FILES_PER_FOLDER));
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(index.to_string()), [b'x'; 2048])?;
    }
    Ok(())
}

/// Makes a bundle that runs `program` in `work`, with no network.
pub fn make(bundle: &Path, program: &str, work: &Path) -> Result<()> {
    let rootfs = bundle.join("rootfs");
    fs::create_dir_all(&rootfs)?;
    let bind = |source: &str, destination: &str, access: &str| {
        let options = ["rbind", access];
        json!({"destination": destination, "type": "bind", "source": source, "options": options})
    };
    let mut mounts = vec![
        json!({"destination": "/proc", "type": "proc", "source": "proc"}),
        json!({"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]}),
        bind(&work.to_string_lossy(), "/work", "rw"),
    ];
    for folder in SYSTEM_FOLDERS.into_iter().filter(|it| Path::new(it).exists()) {
        match fs::read_link(folder) {
            Ok(target) => symlink(target, rootfs.join(&folder[1..]))?,
            Err(_) => mounts.push(bind(folder, folder, "ro")),
        }
    }
    Ok(fs::write(bundle.join("config.json"), spec(program, mounts).to_string())?)
}

fn spec(program: &str, mounts: Vec<Value>) -> Value {
    let ids = (!caller::is_real_root()).then(|| (geteuid().as_raw(), getegid().as_raw()));
    let mut spec = plan::sample(ids);
    // An old runc or crun refuses a version that it does not know.
    spec["ociVersion"] = json!("1.0.2");
    spec["process"]["terminal"] = json!(false);
    spec["process"]["args"] = json!([program]);
    spec["process"]["cwd"] = json!("/work");
    spec["mounts"] = mounts.into();
    let kinds = ["pid", "network", "ipc", "uts", "mount"].into_iter().chain(ids.map(|_| "user"));
    spec["linux"]["namespaces"] = kinds.map(|kind| json!({"type": kind})).collect();
    if ids.is_some() {
        // A user may have no cgroup.
        spec["linux"]["resources"] = json!({});
    }
    spec
}
