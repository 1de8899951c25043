//! The options of `podman create` for a container like another. No I/O.
//!
//! The committed image brings the command, the environment and the labels. The runtime compares
//! the result with the original, so a setting that is missed here is refused and not lost.

use std::fmt::Display;

use serde_json::Value;

use crate::engine::client::{items, source_of};
use crate::engine::{CopyRequest, Details};

/// Options whose value, or list of values, stands in `podman inspect`.
const FROM_DETAILS: [(&str, &str); 25] = [
    ("add-host", "/HostConfig/ExtraHosts"),
    ("cgroup-parent", "/HostConfig/CgroupParent"),
    ("cgroupns", "/HostConfig/CgroupMode"),
    ("dns", "/HostConfig/Dns"),
    ("dns-option", "/HostConfig/DnsOptions"),
    ("dns-search", "/HostConfig/DnsSearch"),
    ("init", "/HostConfig/Init"),
    ("interactive", "/Config/OpenStdin"),
    ("ipc", "/HostConfig/IpcMode"),
    ("log-driver", "/HostConfig/LogConfig/Type"),
    ("oom-kill-disable", "/HostConfig/OomKillDisable"),
    ("oom-score-adj", "/HostConfig/OomScoreAdj"),
    ("pid", "/HostConfig/PidMode"),
    ("privileged", "/HostConfig/Privileged"),
    ("read-only", "/HostConfig/ReadonlyRootfs"),
    ("rm", "/HostConfig/AutoRemove"),
    ("security-opt", "/HostConfig/SecurityOpt"),
    ("stop-signal", "/Config/StopSignal"),
    ("stop-timeout", "/Config/StopTimeout"),
    ("timeout", "/Config/Timeout"),
    ("tty", "/Config/Tty"),
    ("tz", "/Config/Timezone"),
    ("umask", "/Config/Umask"),
    ("uts", "/HostConfig/UTSMode"),
    ("workdir", "/Config/WorkingDir"),
];

/// Options whose value stands in the spec's `linux.resources`, which also shows `podman update`.
const FROM_RESOURCES: [(&str, &str); 10] = [
    ("blkio-weight", "/blockIO/weight"),
    ("cpu-period", "/cpu/period"),
    ("cpu-quota", "/cpu/quota"),
    ("cpu-shares", "/cpu/shares"),
    ("cpuset-cpus", "/cpu/cpus"),
    ("cpuset-mems", "/cpu/mems"),
    ("memory", "/memory/limit"),
    ("memory-reservation", "/memory/reservation"),
    ("memory-swap", "/memory/swap"),
    ("pids-limit", "/pids/limit"),
];

const THROTTLES: [(&str, &str); 4] = [
    ("device-read-bps", "BlkioDeviceReadBps"),
    ("device-read-iops", "BlkioDeviceReadIOps"),
    ("device-write-bps", "BlkioDeviceWriteBps"),
    ("device-write-iops", "BlkioDeviceWriteIOps"),
];

/// `networks` are the bridge networks that the original is on.
pub fn like(request: &CopyRequest<'_>, networks: &[String]) -> Vec<String> {
    let (details, spec) = (&request.original.0, request.spec);
    let mut options = Options(Vec::new());
    options.add("name", request.name);
    // The caller's proxy and the image's volumes are not the original's.
    options
        .0
        .extend(["--pull=never", "--http-proxy=false", "--image-volume=ignore"].map(Into::into));
    for (option, pointer) in FROM_DETAILS {
        options.add_unless_empty(option, details.pointer(pointer).unwrap_or(&Value::Null));
    }
    options.add_network(request.original, spec, networks);
    options.add_mounts(details, spec);
    options.add_user(details, &spec["process"]["user"]);
    options.add_rights(details, spec);
    if let Some(level) = request.level_option() {
        options.add("security-opt", level);
    }
    options.add_limits(details, spec);
    options.add_supervision(details);
    options.0
}

/// The options of `podman create`. Each is one `--name=value`, so that no value can be taken for an
/// option.
struct Options(Vec<String>);

impl Options {
    fn add(&mut self, option: &str, value: impl Display) {
        self.0.push(format!("--{option}={value}"));
    }

    fn add_unless_empty(&mut self, option: &str, value: &Value) {
        match value {
            Value::Array(all) => all.iter().for_each(|it| self.add_unless_empty(option, it)),
            _ if value.is_null() || *value == false || *value == 0 || *value == "" => {}
            _ => self.add(option, text(value)),
        }
    }

    fn add_network(&mut self, original: &Details, spec: &Value, networks: &[String]) {
        let mode = original.network_mode();
        if mode == "bridge" {
            self.add("network", networks.first().map_or("bridge", String::as_str));
            networks.iter().skip(1).for_each(|network| self.add("network", network));
        } else {
            // Only the command line has the options of slirp4netns and of pasta.
            let words = items(&original.0["Config"]["CreateCommand"]).filter_map(Value::as_str);
            let words: Vec<_> = words.collect();
            let values = words.windows(2).filter_map(|pair| match pair[0].split_once('=') {
                Some(("--network" | "--net", value)) => Some(value),
                _ => matches!(pair[0], "--network" | "--net").then_some(pair[1]),
            });
            let mut values = values.filter(|value| value.split(':').next() == Some(mode));
            self.add("network", values.next().unwrap_or(mode));
        }
        let has_mount = |path| items(&spec["mounts"]).any(|mount| mount["destination"] == path);
        if !has_mount("/etc/hosts") {
            self.add("no-hosts", true);
        }
        if !has_mount("/etc/resolv.conf") && mode != "none" {
            self.add("dns", "none");
        }
    }

    fn add_mounts(&mut self, details: &Value, spec: &Value) {
        for mount in items(&details["Mounts"]) {
            let (source, target) =
                (source_of(mount).unwrap_or_default(), text(&mount["Destination"]));
            let access = if mount["RW"] == true { "rw" } else { "ro" };
            let mut flags = vec![access.to_owned(), text(&mount["Propagation"])];
            flags.extend(items(&mount["Options"]).map(text));
            flags.retain(|flag| !flag.is_empty());
            match mount["Type"].as_str() {
                Some("bind") if source.contains(':') || target.contains(':') => {
                    let fields = format!("type=bind,source={source},destination={target}");
                    flags.retain(|flag| ["ro", "nosuid", "nodev", "noexec"].contains(&&**flag));
                    self.add("mount", [vec![fields], flags].concat().join(","));
                }
                Some("bind" | "volume") => {
                    self.add("volume", format!("{source}:{target}:{}", flags.join(",")));
                }
                _ => {}
            }
        }
        self.add("read-only-tmpfs", has_writable_scratch(spec));
        for mount in items(&spec["mounts"]).filter(|mount| mount["type"] == "tmpfs") {
            let target = text(&mount["destination"]);
            if target != "/dev" && !target.starts_with("/sys/") {
                self.add("tmpfs", format!("{target}:{}", joined(&mount["options"], ",")));
            }
        }
        if details["HostConfig"]["IpcMode"]
            .as_str()
            .is_some_and(|it| ["shareable", "private"].contains(&it))
        {
            self.add_unless_empty("shm-size", &details["HostConfig"]["ShmSize"]);
        }
        for secret in items(&details["Config"]["Secrets"]) {
            let [name, uid, gid] = ["Name", "UID", "GID"].map(|key| text(&secret[key]));
            let mode = secret["Mode"].as_u64().unwrap_or_default();
            self.add("secret", format!("{name},uid={uid},gid={gid},mode={mode:o}"));
        }
    }

    /// For a bare number Podman has written a group into the rootfs, which the copy would join.
    fn add_user(&mut self, details: &Value, user: &Value) {
        let (named, added) = (&details["Config"]["User"], &details["HostConfig"]["GroupAdd"]);
        self.add_unless_empty("group-add", added);
        if !text(named).parse::<u32>().is_ok_and(|uid| uid != 0) {
            return self.add_unless_empty("user", named);
        }
        self.add("user", format!("{}:{}", user["uid"], user["gid"]));
        for group in items(&user["additionalGids"]).filter(|&group| *group != user["gid"]) {
            if items(added).all(|it| text(it) != text(group)) {
                self.add("group-add", group);
            }
        }
    }

    fn add_rights(&mut self, details: &Value, spec: &Value) {
        let (host, linux) = (&details["HostConfig"], &spec["linux"]);
        if host["Privileged"] != true {
            self.add_unless_empty("cap-drop", &host["CapDrop"]);
            self.add_unless_empty("cap-add", &host["CapAdd"]);
            // A user other than root holds only those that were added by name.
            if spec["process"]["user"]["uid"] != 0 {
                self.add_unless_empty("cap-add", &spec["process"]["capabilities"]["effective"]);
            }
            for device in items(&host["Devices"]) {
                let [outside, inside] =
                    ["PathOnHost", "PathInContainer"].map(|it| text(&device[it]));
                self.add("device", format!("{outside}:{inside}"));
            }
            // Rootless Podman binds a device, and lists it nowhere else.
            for mount in items(&spec["mounts"]).filter(|it| it["type"] == "bind") {
                let (outside, inside) = (text(&mount["source"]), &mount["destination"]);
                let is_listed = items(&details["Mounts"]).any(|it| it["Destination"] == *inside);
                let is_shared = ["/dev/shm", "/dev/mqueue", "/dev/pts"].contains(&&*outside);
                if outside.starts_with("/dev/") && !is_listed && !is_shared {
                    self.add("device", format!("{outside}:{}", text(inside)));
                }
            }
        }
        if items(&linux["maskedPaths"]).next().is_some() {
            self.add("security-opt", format!("mask={}", joined(&linux["maskedPaths"], ":")));
        }
        for (option, key) in [("uidmap", "uidMappings"), ("gidmap", "gidMappings")] {
            for range in items(&linux[key]) {
                self.add(
                    option,
                    ["containerID", "hostID", "size"].map(|it| text(&range[it])).join(":"),
                );
            }
        }
        self.add_pairs("sysctl", &linux["sysctl"]);
    }

    fn add_limits(&mut self, details: &Value, spec: &Value) {
        let (host, resources) = (&details["HostConfig"], &spec["linux"]["resources"]);
        for (option, pointer) in FROM_RESOURCES {
            self.add_unless_empty(option, resources.pointer(pointer).unwrap_or(&Value::Null));
        }
        for (option, key) in THROTTLES {
            for device in items(&host[key]) {
                self.add(option, format!("{}:{}", text(&device["Path"]), device["Rate"]));
            }
        }
        self.add_pairs("cgroup-conf", &resources["unified"]);
        if host["Cgroups"] != "default" {
            self.add_unless_empty("cgroups", &host["Cgroups"]);
        }
        for limit in items(&spec["process"]["rlimits"]) {
            let name = text(&limit["type"]).trim_start_matches("RLIMIT_").to_lowercase();
            // What does not fit is no limit.
            let [soft, hard] = ["soft", "hard"].map(|key| limit[key].as_i64().unwrap_or(-1));
            self.add("ulimit", format!("{name}={soft}:{hard}"));
        }
    }

    fn add_supervision(&mut self, details: &Value) {
        let (config, restart) = (&details["Config"], &details["HostConfig"]["RestartPolicy"]);
        self.add("systemd", if config["SystemdMode"] == true { "always" } else { "false" });
        match restart["MaximumRetryCount"].as_u64() {
            Some(count @ 1..) => self.add("restart", format!("{}:{count}", text(&restart["Name"]))),
            _ => self.add_unless_empty("restart", &restart["Name"]),
        }
        let check = &config["Healthcheck"];
        if items(&check["Test"]).count() > 1 {
            self.add("health-cmd", &check["Test"]);
            self.add_unless_empty("health-retries", &check["Retries"]);
            for (option, key) in
                [("interval", "Interval"), ("timeout", "Timeout"), ("start-period", "StartPeriod")]
            {
                if let Some(nanoseconds) = check[key].as_u64() {
                    self.add(&format!("health-{option}"), format!("{nanoseconds}ns"));
                }
            }
        }
    }

    fn add_pairs(&mut self, option: &str, table: &Value) {
        for (key, value) in table.as_object().into_iter().flatten() {
            self.add(option, format!("{key}={}", text(value)));
        }
    }
}

/// A value as a command line has it.
fn text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

fn joined(list: &Value, separator: &str) -> String {
    items(list).map(text).collect::<Vec<_>>().join(separator)
}

/// Whether the container is as `--read-only-tmpfs` leaves it, which `inspect` does not say. Without
/// that option, a later Podman also makes `/dev/shm` read-only.
fn has_writable_scratch(spec: &Value) -> bool {
    let mount = |target| items(&spec["mounts"]).find(|mount| mount["destination"] == target);
    ["/run", "/tmp", "/var/tmp"].into_iter().all(|target| mount(target).is_some())
        && !mount("/dev/shm").is_some_and(|shm| items(&shm["options"]).any(|option| option == "ro"))
}
