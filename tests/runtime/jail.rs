//! The jail of each host process, seen from outside and held against an exact list.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::thread::CapabilitySet;

use crate::harness::{Bundle, eventually_is, succeed};

const NAMESPACES: [&str; 7] = ["cgroup", "ipc", "mnt", "net", "pid", "user", "uts"];
const SANDBOXS_NAMESPACES: &str = "ipc mnt net pid uts";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Monitor,
    Machine,
    Qemu,
    Broker,
    SocketRelay,
    ExecProxy,
}

#[derive(Debug, PartialEq)]
struct Jail {
    /// Those that it does not share with the test.
    namespaces: String,
    /// "the view", or the names in it.
    root: String,
    writable_mounts: String,
    /// Each thread's, without repeats.
    privileges: BTreeSet<String>,
    /// How many of each kind.
    descriptors: BTreeMap<String, usize>,
}

fn words<T: AsRef<str>>(all: impl IntoIterator<Item = T>) -> String {
    let sorted: BTreeSet<String> = all.into_iter().map(|it| it.as_ref().into()).collect();
    Vec::from_iter(sorted).join(" ")
}

fn names_in(folder: impl AsRef<Path>) -> impl Iterator<Item = String> {
    fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap())
}

/// A line of a file such as `status`, or nothing if the file has gone.
fn field(file: &str, name: &str) -> String {
    let text = fs::read_to_string(file).unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
    value.unwrap_or_default().to_owned()
}

/// Each mount's id, place and options.
fn mounts(pid: i32) -> Vec<[String; 3]> {
    let table = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap();
    let columns = |line: &str| [0, 4, 5].map(|at| line.split(' ').nth(at).unwrap().to_owned());
    table.lines().map(columns).collect()
}

fn namespace(pid: impl std::fmt::Display, kind: &str) -> u64 {
    fs::metadata(format!("/proc/{pid}/ns/{kind}")).unwrap().ino()
}

fn roles(bundle: &Bundle) -> Vec<(Role, i32)> {
    let pids = bundle.sandbox_pids();
    let role = |pid| match field(&format!("/proc/{pid}/status"), "Name").as_str() {
        _ if pid == pids[0] => Role::Monitor,
        "agentvm-broker" => Role::Broker,
        "agentvm-sockets" => Role::SocketRelay,
        name if name.starts_with("qemu") => Role::Qemu,
        _ => Role::Machine,
    };
    let sorted: BTreeSet<_> = pids.iter().map(|&pid| (role(pid), pid)).collect();
    sorted.into_iter().collect()
}

impl Jail {
    fn of(bundle: &Bundle, role: Role, pid: i32) -> Self {
        let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino())).unwrap();
        let root = format!("/proc/{pid}/root/");
        let is_view = identity(root.as_ref()) == identity(&bundle.path("rootfs"));
        let is_apart = |kind: &&str| namespace(pid, kind) != namespace("self", kind);
        let writable = mounts(pid).into_iter().filter(|[.., options]| options.starts_with("rw"));
        let privileges = |thread| {
            let names = ["CapInh", "CapAmb", "CapPrm", "CapEff", "CapBnd", "NoNewPrivs", "Seccomp"];
            names.map(|name| field(&format!("/proc/{pid}/task/{thread}/status"), name)).join(" ")
        };
        Self {
            namespaces: words(NAMESPACES.into_iter().filter(is_apart)),
            root: if is_view { "the view".into() } else { words(names_in(root)) },
            writable_mounts: words(writable.map(|[_, place, _]| place)),
            privileges: names_in(format!("/proc/{pid}/task")).map(privileges).collect(),
            descriptors: descriptors(role, pid),
        }
    }
}

fn descriptors(role: Role, pid: i32) -> BTreeMap<String, usize> {
    let own_mounts = mounts(pid);
    let mut counts = BTreeMap::new();
    for number in names_in(format!("/proc/{pid}/fd")) {
        let path = format!("/proc/{pid}/fd/{number}");
        let Ok(target) = fs::read_link(&path) else { continue };
        let mount = field(&format!("/proc/{pid}/fdinfo/{number}"), "mnt_id");
        let name = target.file_name().unwrap_or_default().to_str().unwrap();
        let kind = name.trim_start_matches("anon_inode:").trim_matches(['[', ']']);
        let kind = kind.split(':').next().unwrap();
        let is_proc = rustix::fs::statfs(&path).is_ok_and(|it| it.f_type == libc::PROC_SUPER_MAGIC);
        // The number of these depends on the guest's work, the host, or QEMU's version.
        let (kind, is_counted) = match (role, kind) {
            (Role::Machine, _) if own_mounts.iter().any(|it| it[0] == mount) => ("view", false),
            (Role::Machine, "fanotify" | "inotify") => ("watcher", false),
            (Role::Machine, "kvm-vcpu") => (kind, false),
            (Role::Qemu, "eventfd" | "eventpoll" | "signalfd") => ("wake-up", false),
            (_, "") if is_proc => ("own-descriptors", true),
            _ if kind.ends_with(".undo") => ("undo-log", true),
            _ if kind.ends_with(".jsonl") => ("audit-log", true),
            _ => (kind, true),
        };
        let count = counts.entry(kind.to_owned()).or_default();
        *count = if is_counted { *count + 1 } else { 1 };
    }
    counts
}

/// What a process of the sample spec has, with `more` descriptors.
fn expected(role: Role, pid: i32, is_kvm: bool, more: &[(&str, usize)]) -> Jail {
    use CapabilitySet as Set;
    let for_files =
        Set::CHOWN | Set::DAC_OVERRIDE | Set::FOWNER | Set::FSETID | Set::SETGID | Set::SETUID;
    let (root, writable_mounts, capabilities) = match role {
        Role::Monitor => ("the view".into(), "/ /work", Set::empty()),
        Role::Machine => ("the view".into(), "/ /work", for_files),
        Role::Qemu => {
            let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap();
            let top = program.iter().nth(1).unwrap().to_str().unwrap();
            (words(["etc", "firmware", "lib", "lib64", "ram", "usr", top]), "/ram", Set::empty())
        }
        Role::Broker => (String::new(), "", Set::NET_BIND_SERVICE),
        Role::SocketRelay => (
            "the view".into(),
            "/ /work",
            Set::DAC_OVERRIDE | Set::FOWNER | Set::SETGID | Set::SETUID,
        ),
        Role::ExecProxy => (String::new(), "", Set::empty()),
    };
    let server = [("view", 1), ("own-descriptors", 1), ("watcher", 1), ("timerfd", 1), ("pipe", 3)];
    let kinds: &[&[(&str, usize)]] = match (role, is_kvm) {
        (Role::Monitor, _) => &[
            &[("null", 2), ("log", 1), ("pipe", 3), ("signalfd", 1), ("socket", 8), ("meminfo", 1)],
            &[("pidfd", if is_kvm { 3 } else { 4 }), ("timerfd", 1)],
        ],
        (Role::Machine, true) => &[
            &server,
            &[("kvm-vm", 1), ("kvm-vcpu", 1), ("pagemap", 1), ("clear_refs", 1)],
            // There, the interrupt controller is a device of its own.
            if std::env::consts::ARCH == "aarch64" { &[("kvm-arm-vgic-v3", 1)] } else { &[] },
            &[("eventfd", 5), ("eventpoll", 2), ("socket", 5)],
        ],
        (Role::Machine, false) => {
            &[&server, &[("ram", 2), ("eventfd", 5), ("eventpoll", 3), ("socket", 5)]]
        }
        (Role::Qemu, _) => &[&[("ram", 1), ("wake-up", 1), ("pipe", 5), ("socket", 4)]],
        (Role::Broker, _) => &[&[("null", 2), ("pipe", 1), ("eventpoll", 1), ("socket", 7)]],
        (Role::SocketRelay, _) => &[
            &[("null", 2), ("pipe", 2), ("own-descriptors", 1), ("agentvm-sockets.lock", 2)],
            &[("eventfd", 1), ("eventpoll", 2), ("socket", 3)],
        ],
        (Role::ExecProxy, _) => &[&[("null", 3), ("signalfd", 1), ("socket", 1)]],
    };
    let mut descriptors = BTreeMap::new();
    for (kind, count) in kinds.concat().iter().chain(more) {
        *descriptors.entry(kind.to_string()).or_default() += count;
    }
    let [none, kept] = [0, capabilities.bits()].map(|bits| format!("{bits:016x}"));
    Jail {
        namespaces: if role == Role::ExecProxy { "mnt" } else { SANDBOXS_NAMESPACES }.into(),
        root,
        writable_mounts: writable_mounts.into(),
        privileges: [format!("{none} {none} {kept} {kept} {kept} 1 2")].into(),
        descriptors,
    }
}

/// Each role in `more` has those descriptors besides a plain sandbox's.
#[track_caller]
fn assert_jailed(bundle: &Bundle, more: &[(Role, &[(&str, usize)])]) {
    let config: toml_edit::DocumentMut =
        fs::read_to_string(&bundle.config).unwrap().parse().unwrap();
    let is_kvm = config["backend"].as_str() == Some("kvm");
    let all = roles(bundle);
    let mut roles = vec![Role::Monitor, Role::Machine, Role::Qemu, Role::Broker, Role::SocketRelay];
    roles.retain(|&role| role != Role::Qemu || !is_kvm);
    assert_eq!(all.iter().map(|it| it.0).collect::<Vec<_>>(), roles);

    for kind in NAMESPACES {
        let distinct: BTreeSet<_> = all.iter().map(|it| namespace(it.1, kind)).collect();
        assert_eq!(distinct.len(), if kind == "mnt" { all.len() } else { 1 }, "{kind}");
    }
    let wanted = |&(role, pid): &_| {
        let more = more.iter().find(|it| it.0 == role).map_or(&[][..], |it| it.1);
        (role, expected(role, pid, is_kvm, more))
    };
    // A command's connection is closed a moment after the command has ended.
    eventually_is(&all.iter().map(wanted).collect::<Vec<_>>(), || {
        all.iter().map(|&(role, pid)| (role, Jail::of(bundle, role, pid))).collect()
    });
}

#[test]
fn every_host_process_is_jailed() {
    let bundle = Bundle::idle();
    let stray = fs::File::open(bundle.path("config.json")).unwrap();
    rustix::io::fcntl_setfd(&stray, rustix::io::FdFlags::empty()).unwrap();
    assert_jailed(bundle.start(), &[]);

    let mut exec = bundle.exec("--detach --pid-file pid", "exec sleep 86400");
    assert!(exec.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success());
    let pid = fs::read_to_string(bundle.path("pid")).unwrap().parse().unwrap();
    eventually_is(&"2".into(), || field(&format!("/proc/{pid}/status"), "Seccomp"));
    assert_eq!(Jail::of(&bundle, Role::ExecProxy, pid), expected(Role::ExecProxy, pid, false, &[]));
}

#[test]
fn no_jailed_process_keeps_the_engines_variables() {
    let bundle = Bundle::idle();
    let mut run = bundle.command("run --detach");
    run.env("API_KEY", "the-owners-key").stdout(Stdio::null()).stderr(Stdio::null());
    assert!(run.status().unwrap().success());
    succeed(&mut bundle.exec("", "true"));
    let pids = bundle.sandbox_pids();
    assert!(pids.len() >= 3, "{pids:?}");
    for pid in pids {
        let variables = fs::read(format!("/proc/{pid}/environ")).unwrap();
        assert!(!String::from_utf8_lossy(&variables).contains("the-owners-key"), "{pid}");
    }
}

#[test]
fn a_rewind_brings_a_machine_in_the_same_jail() {
    let mut bundle = Bundle::idle();
    bundle.set("linux.resources.memory.limit", 128 << 20).configure("").start();
    succeed(&mut bundle.exec("", "touch /work/old"));
    succeed(&mut bundle.command("snapshot"));
    succeed(&mut bundle.exec("", "mkdir /work/new; mv /work/old /work/new"));
    succeed(&mut bundle.command("rewind"));
    assert_eq!(words(names_in(bundle.work(""))), "old");
    // With a memory limit, the monitor also has its line to the OOM reporter.
    assert_jailed(
        &bundle,
        &[(Role::Monitor, &[("socket", 1)]), (Role::Machine, &[("undo-log", 1)])],
    );
}

#[test]
fn a_profile_gives_the_broker_its_logs_and_no_more() {
    let mut bundle = Bundle::idle();
    fs::write(bundle.path("key"), "k3y").unwrap();
    fs::set_permissions(bundle.path("key"), fs::Permissions::from_mode(0o600)).unwrap();
    bundle.configure(
        r#"[profiles.keyed]
        allow = ["a.test"]
        secrets.KEY = { file = "key", hosts = ["a.test"], header = "authorization" }"#,
    );
    bundle.detach("--profile keyed run --detach");
    let more =
        [("audit-log", 4), ("traffic.1", 1), ("eventfd", 2), ("eventpoll", 2), ("socket", 3)];
    assert_jailed(&bundle, &[(Role::Broker, &more), (Role::SocketRelay, &[("socket", 1)])]);
}

#[test]
fn the_view_has_no_devices_and_nothing_from_beside_a_mounted_file() {
    let mut bundle = Bundle::idle();
    fs::create_dir(bundle.path("folder")).unwrap();
    for name in ["folder/shared", "folder/beside"] {
        fs::write(bundle.path(name), name).unwrap();
    }
    bundle.bind("folder/shared", "/single/shared", &["dev"]).start();
    assert_eq!(succeed(&mut bundle.exec("", "cat /single/*")), "folder/shared");

    let (_, machine) = roles(&bundle).into_iter().find(|it| it.0 == Role::Machine).unwrap();
    let root = format!("/proc/{machine}/root/");
    assert_eq!(succeed(Command::new("find").args([&root, "-name", "beside"])), "");
    let all = mounts(machine);
    assert_eq!(words(all.iter().map(|it| &it[1])), "/ /dev /proc /single/shared /sys /work");
    assert!(all.iter().all(|[.., options]| options.contains("nodev")), "{all:?}");
}

#[test]
fn a_guest_has_four_devices_and_no_disk() {
    let kinds = Bundle::new("cat /sys/bus/virtio/devices/*/device").run();
    // The network, the console, the balloon and the files.
    assert_eq!(words(kinds.lines()), "0x0001 0x0003 0x0005 0x001a");
}

#[test]
fn the_monitors_root_is_the_containers_so_that_podman_cp_stays_inside() {
    let bundle = Bundle::idle();
    fs::write(format!("/proc/{}/root/work/copied", bundle.start().pid()), "from outside\n")
        .unwrap();
    assert_eq!(succeed(&mut bundle.exec("", "cat /work/copied")), "from outside\n");
}
