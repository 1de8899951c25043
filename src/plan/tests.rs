//! Tests of making a plan from an OCI configuration.

use agentvm_protocol::spec::MountSource;
use agentvm_sys::errors::one_line;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

/// Has 16 GiB, 12 CPUs, a disk in `/media`, and an engine's shared memory.
struct Laptop;

const DISK: DeviceNumber = DeviceNumber { is_block: true, major: 8, minor: 0 };

impl Host for Laptop {
    fn size(&self) -> HostSize {
        HostSize { memory_mib: 16 << 10, swap_mib: 0, online_cpus: 12, cpus: 12 }
    }

    fn rlimits(&self) -> Vec<Rlimit> {
        [libc::RLIMIT_CORE, libc::RLIMIT_NOFILE]
            .map(|resource| Rlimit { resource, soft: 7, hard: 7 })
            .to_vec()
    }

    fn inspect(&self, source: &Path) -> Source {
        match source.to_str() {
            Some("/engine/shm" | "/dev/shm" | "/sys/fs/cgroup") => Source::Tmpfs { bytes: 4096 },
            Some("/dev/sda") => Source::Device(DISK),
            Some("/run/docker.sock" | "/tmp/agent.sock") => Source::Socket,
            _ => Source::Other,
        }
    }

    fn has_device(&self, device: DeviceNumber) -> bool {
        device == DISK
    }

    fn mounts_below(&self, folder: &Path) -> Vec<PathBuf> {
        if folder == Path::new("/media") { vec!["disk".into()] } else { Vec::new() }
    }
}

pub(super) fn settings() -> Settings {
    Settings {
        backend: BackendKind::Kvm,
        kernel: PathBuf::new(),
        qemu: PathBuf::new(),
        cache_dir: PathBuf::new(),
        data_dir: PathBuf::new(),
        snapshot_limit_mib: 0,
        templates: true,
        max_vcpus: 8,
        default_memory_mib: None,
        separate_network_stacks: false,
        sockets: Vec::new(),
        page_cache_timeout: std::time::Duration::ZERO,
        profile: None,
    }
}

/// Plans a minimal spec, with a value put at each dotted path.
pub(super) fn plan_with(changes: &[(&str, Value)]) -> Result<Plan> {
    plan_in("/bundle", changes)
}

fn plan_in(bundle: &str, changes: &[(&str, Value)]) -> Result<Plan> {
    let mut spec = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"args": ["true"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "linux": {"namespaces": [{"type": "pid"}, {"type": "network"}, {"type": "time"}]},
    });
    for (path, value) in changes {
        *path.split('.').fold(&mut spec, |parent, key| &mut parent[key]) = value.clone();
    }
    plan(&parse::json(spec.to_string().as_bytes())?, Path::new(bundle), &settings(), &Laptop)
        .map(|draft| draft.plan)
}

pub(super) fn bind(source: &str, destination: &str) -> Value {
    json!({"source": source, "destination": destination, "options": ["rbind", "rprivate"]})
}

#[test]
fn without_limits_a_vm_has_half_the_memory_and_the_capped_cpus() {
    let plan = plan_with(&[]).unwrap();
    assert_eq!((plan.shape.memory_mib, plan.shape.vcpus), (8192, 8));
    assert_eq!(plan.view.root, Path::new("/bundle/rootfs"));
    assert_eq!(plan.resources, LinuxResources::default());
}

#[test]
fn the_host_does_not_swap_a_container_that_forbids_it() {
    let plan = plan_with(&[("linux.resources.unified", json!({"memory.swap.max": "0"}))]).unwrap();
    assert_eq!(plan.resources.unified().as_ref().unwrap()["memory.swap.max"], "0");
}

#[test]
fn limits_go_to_the_side_that_can_apply_them() {
    let resources = json!({
        "memory": {"limit": 128 << 20, "swap": 256 << 20},
        "pids": {"limit": 20},
        "cpu": {"quota": 50_000, "period": 100_000, "cpus": "0-1,5"},
    });
    let plan = plan_with(&[("linux.resources", resources)]).unwrap();
    let guest: Vec<_> =
        plan.guest.limits.iter().map(|(file, value)| format!("{file}={value}")).collect();
    assert_eq!(
        guest,
        [
            "cpu.max=50000 100000",
            "cpuset.cpus=0-2",
            "memory.max=134217728",
            "memory.swap.max=134217728",
            "pids.max=20",
            "ram-mib=228"
        ]
    );
    let memory = plan.resources.memory().unwrap();
    assert_eq!(memory.swap().unwrap() - memory.limit().unwrap(), 128 << 20);
    assert_eq!(plan.resources.cpu().as_ref().unwrap().quota(), Some(50_000));
    assert_eq!(plan.resources.pids().unwrap().limit(), 512);
}

#[test]
fn the_view_has_each_visible_bind_and_one_blank_for_nested_guest_mounts() {
    let mounts = json!([
        {
            "type": "tmpfs",
            "destination": "/dev",
            "options": ["nosuid", "mode=755", "context=\"a,b\""],
        },
        {"type": "devpts", "destination": "/dev/pts"},
        bind("/engine/shm", "/dev/shm"),
        bind("/hidden", "/work/sub"),
        bind("project", "work/../work"),
        {"type": "tmpfs", "destination": "/work/secrets"},
        bind("/sys", "/sys"),
    ]);
    let plan = plan_with(&[("mounts", mounts)]).unwrap();
    let view: Vec<_> =
        plan.view.mounts.iter().map(|mount| mount.destination.to_str().unwrap()).collect();
    assert_eq!(view, ["/dev", "/work", "/work/secrets", "/sys"]);
    assert!(matches!(
        &plan.view.mounts[1].source,
        ViewSource::Bind { path, .. } if path == Path::new("/bundle/project")
    ));

    let describe = |mount: &agentvm_protocol::spec::Mount| match &mount.source {
        MountSource::Host => "host".to_owned(),
        MountSource::HostSocket { .. } => "socket".to_owned(),
        MountSource::HostBelow | MountSource::Alias { .. } => "other".to_owned(),
        MountSource::Guest { options, .. } => options.join(","),
    };
    let guest: Vec<_> = plan.guest.mounts.iter().map(describe).collect();
    let expected = [
        "source=tmpfs,mode=755",
        "source=devpts",
        "source=shm,mode=1777,size=4096",
        "host",
        "source=tmpfs",
        "source=sysfs",
    ];
    assert_eq!(guest, expected);
}

#[test]
fn privilege_brings_no_device_of_the_host() {
    let plan = plan_with(&[
        ("process.capabilities.bounding", json!(["CAP_SYS_ADMIN", "CAP_FROM_THE_FUTURE"])),
        ("linux.devices", json!([{"path": "/dev/sda", "type": "b", "major": 8, "minor": 0}])),
        ("mounts", json!([bind("/dev/sda", "/dev/disk")])),
    ])
    .unwrap();
    let has = |path| plan.guest.devices.iter().any(|device| device.path == Path::new(path));
    assert!(has("/dev/fuse") && has("/dev/null") && !has("/dev/sda"));
    assert_eq!(plan.view.mounts, []);
    assert_eq!(plan.capabilities, CapabilitySet::SYS_ADMIN);
}

#[test]
fn only_an_engines_usual_masks_show_that_a_container_is_not_privileged() {
    let plan = |masked: &str| {
        plan_with(&[
            ("process.capabilities.bounding", json!(["CAP_SYS_ADMIN"])),
            ("linux.devices", json!([{"path": "/dev/sda", "type": "b", "major": 8, "minor": 0}])),
            ("linux.maskedPaths", json!([masked])),
        ])
    };
    let masks = ["/sys/fs/cgroup/systemd/release_agent", "/proc/kcore", "/sys/firmware"];
    assert_eq!(masks.map(|masked| plan(masked).is_ok()), [true, false, false]);
}

#[test]
fn no_annotation_changes_the_plan() {
    let names = ["agentvm.profile", "agentvm.kernel", "agentvm.qemu", "run.oci.handler"];
    let annotations: serde_json::Map<_, _> =
        names.into_iter().map(|name| (name.into(), json!("/from/the/image"))).collect();
    let [plain, annotated] = [json!({}), annotations.into()]
        .map(|annotations| format!("{:?}", plan_with(&[("annotations", annotations)]).unwrap()));
    assert_eq!(annotated, plain);
}

#[test]
fn every_capability_of_the_spec_has_its_bit() {
    let names: Vec<_> =
        CapabilitySet::all().iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    let plan = plan_with(&[("process.capabilities.bounding", json!(names))]).unwrap();
    assert_eq!(plan.guest.process.capabilities.bounding, (1 << 41) - 1);
}

#[test]
fn limits_that_the_spec_leaves_out_are_the_runtimes() {
    let own = json!([{"type": "RLIMIT_NOFILE", "soft": 1, "hard": 2}]);
    let limits = plan_with(&[("process.rlimits", own)]).unwrap().guest.process.rlimits;
    let limits: Vec<_> = limits.iter().map(|limit| (limit.resource, limit.hard)).collect();
    assert_eq!(limits, [(libc::RLIMIT_NOFILE, 2), (libc::RLIMIT_CORE, 7)]);
}

#[test]
fn scheduler_flags_have_the_specs_names() {
    let flags = ["SCHED_FLAG_RESET_ON_FORK", "SCHED_FLAG_DL_OVERRUN"];
    let scheduler = json!({"policy": "SCHED_BATCH", "flags": flags});
    let scheduler =
        plan_with(&[("process.scheduler", scheduler)]).unwrap().guest.process.scheduler.unwrap();
    assert_eq!((scheduler.policy, scheduler.flags), (3, 5));
}

#[test]
fn a_pids_limit_of_zero_is_one_process_unless_the_engine_means_none() {
    let limit = |pids, manager| {
        let annotations = json!({resources::MANAGER: manager});
        let plan = plan_with(&[("linux.resources.pids", pids), ("annotations", annotations)]);
        plan.unwrap().guest.limits.remove("pids.max")
    };
    assert_eq!(limit(json!({"limit": 0}), "").unwrap(), "1");
    assert_eq!(limit(json!({"limit": 0}), "libpod").unwrap(), "max");
    assert_eq!(limit(json!({"limit": 0}), "cri-o").unwrap(), "max");
    assert_eq!(limit(json!({"limit": -1}), "").unwrap(), "max");
    assert_eq!(limit(json!({}), ""), None);
}

#[test]
fn a_bind_mount_has_its_sources_flags_unless_it_names_its_own() {
    use libc::{
        MOUNT_ATTR_NOATIME as NOATIME, MOUNT_ATTR_NODEV as NODEV, MOUNT_ATTR_NOEXEC as NOEXEC,
    };
    let settle = |options: &str, has_user_namespace| {
        let options: Vec<_> = options.split(',').map(String::from).collect();
        mount_options::Options::parse(&options).for_bind(NOEXEC | NOATIME, has_user_namespace).ok()
    };
    assert_eq!(settle("rbind,rprivate", false), Some(NOEXEC | NOATIME));
    assert_eq!(settle("nodev", false), Some(NODEV | NOATIME));
    assert_eq!(settle("relatime", false), Some(0));
    assert_eq!(settle("rnodev,ratime", false), Some(NOEXEC | NODEV));
    assert_eq!(settle("nodev", true), Some(NOEXEC | NODEV | NOATIME));
    assert_eq!([settle("exec", true), settle("relatime", true)], [None, None]);
}

#[test]
fn the_host_lets_nothing_below_a_read_only_mount_be_written_unless_the_container_may() {
    let is_writable_below = |(bundle, version), source, option| {
        let mount = json!({"source": source, "destination": "/m", "options": ["rbind", option]});
        let plan =
            plan_in(bundle, &[("ociVersion", json!(version)), ("mounts", json!([mount]))]).unwrap();
        let in_guest =
            plan.guest.mounts.iter().any(|it| it.attributes & libc::MOUNT_ATTR_RDONLY == 0);
        let on_host = !matches!(
            plan.view.mounts[0].source,
            ViewSource::Bind { read_only: true, read_only_below: true, .. }
        );
        assert_eq!(in_guest, on_host);
        on_host
    };
    let new = ("/bundle", "1.2.0");
    assert!(is_writable_below(new, "/media", "ro"));
    assert!(!is_writable_below(new, "/media", "rro"));
    assert!(!is_writable_below(new, "/no-local-mounts", "ro"));
    for without_rro in [("/bundle", "1.0.2-dev"), ("/overlay-containers/1/userdata", "1.2.0")] {
        assert!(!is_writable_below(without_rro, "/media", "ro"));
        assert!(is_writable_below(without_rro, "/media", "rw"));
    }
}

#[test]
fn a_sysctl_may_name_an_interface_with_a_dot() {
    let plan =
        plan_with(&[("linux.sysctl", json!({"net.ipv4.conf.eth0/1.forwarding": "1"}))]).unwrap();
    assert!(plan.guest.sysctls.contains_key("net/ipv4/conf/eth0.1/forwarding"));
}

#[test]
fn what_cannot_be_applied_is_refused_by_name() {
    let cases = [
        ("linux.intelRdt", json!({}), "linux.intelRdt"),
        ("linux.netDevices", json!({"eth1": {}}), "linux.netDevices"),
        ("linux.namespaces", json!([]), "host's pid namespace"),
        ("linux.namespaces", json!([{"type": "pid", "path": "/proc/1/ns/pid"}]), "joining a pid"),
        ("linux.namespaces", json!([{"type": "pid"}, {"type": "user"}]), "maps no root"),
        (
            "linux.devices",
            json!([{"path": "/dev/sda", "type": "b", "major": 8, "minor": 0}]),
            "/dev/sda",
        ),
        ("linux.sysctl", json!({"user.max_user_namespaces": "0"}), "user.max_user_namespaces"),
        ("linux.sysctl", json!({"kernel.panic": "1"}), "kernel.panic"),
        ("linux.sysctl", json!({"net/../kernel/panic": "1"}), "kernel/panic"),
        ("linux.resources.memory.disableOOMKiller", json!(true), "disableOOMKiller"),
        ("linux.resources.cpu.cpus", json!("0-99999999999"), "invalid CPU list"),
        ("mounts", json!([bind("/dev/sda", "/disk")]), "/dev/sda"),
        ("mounts", json!([bind("/elsewhere", "/a/..")]), "cannot be /"),
        ("mounts", json!(vec![bind("/a", "/b"); 4097]), "over 4096 mounts"),
        ("process.args", json!([]), "args must not be empty"),
        ("process.cwd", json!("relative"), "absolute"),
        ("process.env", json!(["secret"]), "missing '='"),
    ];
    for (path, value, expected) in cases {
        let said = one_line(&plan_with(&[(path, value)]).unwrap_err());
        assert!(said.contains(expected), "{path}: {said}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_number_panics_the_plan(limit: i64, swap: i64, quota: i64) {
        let resources = json!({"memory": {"limit": limit, "swap": swap}, "cpu": {"quota": quota}});
        match plan_with(&[("linux.resources", resources)]) {
            Ok(plan) => prop_assert!(plan.shape.memory_mib <= 20 << 10),
            Err(_) => prop_assert!(0 < swap && swap < limit),
        }
    }

    #[test]
    fn the_last_of_ro_and_rw_wins(
        options in prop::collection::vec(prop::sample::select(mount_option_names()), 0..8)
    ) {
        let last = options.iter().rfind(|it| ["ro", "rw", "rro", "rrw"].contains(&it.as_str()));
        let parsed = mount_options::Options::parse(&options);
        let is_read_only = parsed.attributes & libc::MOUNT_ATTR_RDONLY != 0;
        prop_assert_eq!(is_read_only, last.is_some_and(|last| last.ends_with("ro")));
        prop_assert!(parsed.data.is_empty());
    }
}

#[test]
fn mounted_sockets_are_numbered_and_an_engines_is_flagged() {
    let network = |source| {
        let mounts = json!([bind("/data", "/data"), bind(source, "/socket")]);
        plan_with(&[("mounts", mounts)]).unwrap().network
    };
    assert_eq!(network("/tmp/agent.sock").unix_sockets, [(1, "/socket".into())]);
    assert!(!network("/tmp/agent.sock").has_engine_socket);
    assert!(network("/run/docker.sock").has_engine_socket);
}

#[test]
fn no_sysctl_is_set_in_another_processes_network_namespace() {
    let set_on_host = |path| {
        let namespaces = json!([{"type": "pid"}, {"type": "network", "path": path}]);
        let sysctls = json!({"net.ipv4.ping_group_range": "0 0", "net.ipv4.ip_forward": "1"});
        let plan = plan_with(&[("linux.namespaces", namespaces), ("linux.sysctl", sysctls)]);
        plan.unwrap().network.sysctls.into_keys().collect::<Vec<_>>()
    };
    assert_eq!(set_on_host("/run/netns/own"), ["net/ipv4/ping_group_range"]);
    assert!(set_on_host("/proc/42/ns/net").is_empty());
}

#[test]
fn systemds_own_hierarchy_becomes_the_guests_one() {
    let is_writable = |mounts: Value| {
        let plan = plan_with(&[("mounts", mounts)]).unwrap();
        let [mount] = &plan.guest.mounts[..] else { panic!("{:?}", plan.guest.mounts) };
        assert!(matches!(&mount.source, MountSource::Guest { kind, .. } if kind == "cgroup2"));
        assert_eq!(plan.view.mounts.len(), 1);
        mount.attributes & libc::MOUNT_ATTR_RDONLY == 0
    };
    let cgroups = json!({"type": "cgroup", "destination": "/sys/fs/cgroup", "options": ["ro"]});
    let in_place =
        |path, option| json!({"source": path, "destination": path, "options": ["rbind", option]});
    assert!(!is_writable(json!([cgroups])));
    assert!(is_writable(json!([cgroups, in_place("/sys/fs/cgroup/systemd", "rw")])));
    assert!(!is_writable(json!([cgroups, in_place("/sys/fs/cgroup/systemd", "ro")])));
    assert!(is_writable(json!([in_place("/sys/fs/cgroup", "ro")])));
    assert!(!is_writable(json!([in_place("/sys/fs/cgroup", "rro")])));
}

#[test]
fn a_fixed_interpreter_is_mounted_read_only_where_only_guest_init_sees_it() {
    let handler = |name: &str, flags| {
        let text = format!("enabled\ninterpreter /bin/{name}\nflags: {flags}\nextension .x\n");
        binfmt::parse(name.into(), &text).unwrap()
    };
    let interpreters = |mounts: Value| {
        let mut plan = plan_with(&[("mounts", mounts)]).unwrap();
        let in_guest = plan.guest.mounts.clone();
        plan.add_binfmt_handlers(vec![handler("qemu", "PF"), handler("java", "")]);
        assert_eq!(plan.guest.mounts, in_guest);
        for mount in &plan.view.mounts[in_guest.len()..] {
            assert_eq!(mount.destination, plan.guest.binfmt_handlers[0].interpreter);
            assert!(matches!(
                &mount.source,
                ViewSource::Bind { path, read_only: true, .. } if path == Path::new("/bin/qemu")
            ));
        }
        plan.guest.binfmt_handlers.into_iter().map(|it| it.interpreter).collect::<Vec<_>>()
    };
    let [dev, sys] =
        [("tmpfs", "/dev"), ("sysfs", "/sys")].map(|(a, b)| json!({"type": a, "destination": b}));
    assert_eq!(interpreters(json!([sys, dev])), ["/dev/.binfmt/qemu", "/bin/java"].map(Path::new));
    assert_eq!(
        interpreters(json!([sys, dev, bind("/dev", "/dev")])),
        ["/sys/.binfmt/qemu", "/bin/java"].map(Path::new)
    );
    assert_eq!(interpreters(json!([])), [Path::new("/bin/java")]);
}
