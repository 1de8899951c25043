//! The jail of each host process, seen from outside.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use agentvm::fs::CAPABILITIES;

use crate::harness::{Bundle, eventually, succeed};

fn status_field(pid: i32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t")).unwrap().to_owned()
}

#[test]
fn every_host_process_is_jailed() {
    let bundle = Bundle::idle();
    let stray = fs::File::open(bundle.path("config.json")).unwrap();
    rustix::io::fcntl_setfd(&stray, rustix::io::FdFlags::empty()).unwrap();
    let mut exec = bundle.start().exec("--detach --pid-file pid", "exec sleep 86400");
    assert!(exec.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success());
    let stand_in = fs::read_to_string(bundle.path("pid")).unwrap().parse().unwrap();
    eventually("the stand-in is jailed", || status_field(stand_in, "Seccomp") == "2");

    let pids = [bundle.sandbox_pids(), vec![stand_in]].concat();
    let mut mount_namespaces = vec![fs::read_link("/proc/self/ns/mnt").unwrap()];
    for &pid in &pids {
        assert_eq!(
            (status_field(pid, "Seccomp"), status_field(pid, "NoNewPrivs")),
            ("2".into(), "1".into())
        );
        let allowed = if [pids[0], stand_in].contains(&pid) {
            0
        } else {
            CAPABILITIES.bits() | NET_BIND_SERVICE
        };
        for set in ["CapPrm", "CapBnd", "CapInh", "CapAmb"] {
            assert_eq!(
                u64::from_str_radix(&status_field(pid, set), 16).unwrap() & !allowed,
                0,
                "{set} of {pid}"
            );
        }
        let namespace = fs::read_link(format!("/proc/{pid}/ns/mnt")).unwrap();
        assert!(!mount_namespaces.contains(&namespace), "{pid} shares its mounts");
        mount_namespaces.push(namespace);
        assert!(!Path::new(&format!("/proc/{pid}/root{}", bundle.path("").display())).exists());
        for fd in fs::read_dir(format!("/proc/{pid}/fd")).unwrap() {
            let target = fs::read_link(fd.unwrap().path()).unwrap_or_default();
            assert!(
                !target.starts_with(bundle.path("")) || target == bundle.path("log"),
                "{pid} holds {target:?}"
            );
        }
    }
}

/// The sample spec grants it, so the broker may have it.
const NET_BIND_SERVICE: u64 = rustix::thread::CapabilitySet::NET_BIND_SERVICE.bits();

#[test]
fn the_monitors_root_is_the_containers_so_that_podman_cp_stays_inside() {
    let bundle = Bundle::idle();
    fs::write(format!("/proc/{}/root/work/copied", bundle.start().pid()), "from outside\n")
        .unwrap();
    assert_eq!(succeed(&mut bundle.exec("", "cat /work/copied")), "from outside\n");
}
