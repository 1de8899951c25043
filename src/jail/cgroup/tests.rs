//! Tests of `Cgroup`. The privileged ones use the host's own cgroups, so they need root.

#[cfg(feature = "privileged-tests")]
use std::{
    os::unix::process::ExitStatusExt,
    process::{Child, Command},
};

#[cfg(feature = "privileged-tests")]
use rustix::process::Pid;
use serde_json::{Value, json};

use super::*;

fn resources(json: Value) -> LinuxResources {
    serde_json::from_value(json).unwrap()
}

#[cfg(feature = "privileged-tests")]
fn locate(test: &str, below: &str) -> Cgroup {
    let path = format!("/agentvm-test-{}-{test}/{below}", std::process::id());
    Cgroup::locate(Driver::Files, Some(Path::new(&path)), "id", None).unwrap()
}

#[cfg(feature = "privileged-tests")]
fn start_process_in(cgroup: &Cgroup) -> Child {
    let child = Command::new("sleep").arg("60").spawn().unwrap();
    cgroup.spawner().add_process(Pid::from_child(&child)).unwrap();
    child
}

#[test]
#[cfg(feature = "privileged-tests")]
fn limits_are_set_and_updated() {
    let cgroup = locate("limits", "a");
    let limits =
        json!({"cpu": {"quota": 20000, "period": 50000, "cpus": "0"}, "pids": {"limit": 9}});
    cgroup.create(&resources(limits)).unwrap();
    cgroup.apply(&resources(json!({"cpu": {"quota": 30000}}))).unwrap();
    let v1 = || Some(cgroup.read("cpu.cfs_quota_us")? + &cgroup.read("cpu.cfs_period_us")?);
    let bandwidth = cgroup.read("cpu.max").or_else(v1);
    let stats = cgroup.stats();
    let refusal = cgroup.apply(&resources(json!({"cpu": {"cpus": "7000"}})));
    cgroup.remove().unwrap();

    assert!(bandwidth.unwrap().split_whitespace().eq(["30000", "50000"]));
    assert_eq!((stats.pids.limit, stats.cpuset.cpus), (Some(9), vec![0]));
    assert!(refusal.unwrap_err().to_string().contains("cpuset.cpus"));
}

#[test]
#[cfg(feature = "privileged-tests")]
fn the_first_cgroups_of_a_parent_can_be_made_together() {
    let limits = resources(json!({"cpu": {"cpus": "0"}, "pids": {"limit": 9}}));
    for _ in 0..30 {
        let cgroups: Vec<_> = (0..4).map(|name| locate("together", &name.to_string())).collect();
        let made = std::thread::scope(|scope| {
            let limits = &limits;
            let make = |cgroup| scope.spawn(move || Cgroup::create(cgroup, limits).map(drop));
            let threads: Vec<_> = cgroups.iter().map(make).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
        });
        cgroups.iter().for_each(|cgroup| cgroup.remove().unwrap());
        made.into_iter().for_each(Result::unwrap);
    }
}

#[test]
#[cfg(feature = "privileged-tests")]
fn removal_undoes_exactly_what_was_made() {
    let outer = locate("removal", "");
    outer.create(&LinuxResources::default()).unwrap();
    let inner = locate("removal", "a/b");
    inner.create(&LinuxResources::default()).unwrap();
    let mut child = start_process_in(&inner);
    assert_eq!(inner.pids().unwrap(), [i32::try_from(child.id()).unwrap()]);

    let rival = locate("removal", "a/b");
    assert!(rival.create(&LinuxResources::default()).is_err());
    rival.remove().unwrap();
    assert_eq!(child.try_wait().unwrap(), None);

    inner.remove().unwrap();
    inner.remove().unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    assert!(outer.groups.iter().all(|group| group.path.exists() && !group.path.join("a").exists()));
    outer.remove().unwrap();
    assert!(outer.groups.iter().all(|group| !group.path.exists()));
}

#[test]
fn without_a_cgroup_only_the_guests_limits_can_be_had() {
    let cgroup = Cgroup::locate(Driver::Disabled, None, "id", None).unwrap();
    cgroup.create(&resources(json!({"memory": {"limit": 1000}, "pids": {"limit": 9}}))).unwrap();
    let error = cgroup.apply(&resources(json!({"cpu": {"shares": 2}}))).unwrap_err();
    assert!(error.to_string().starts_with("cannot set cpu."), "{error}");
    assert!(cgroup.pids().unwrap().is_empty());
}

#[test]
fn a_path_stays_in_its_hierarchy() {
    assert!(Cgroup::locate(Driver::Files, Some(Path::new("/a/..")), "id", None).is_err());
}
