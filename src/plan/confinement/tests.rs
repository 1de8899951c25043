//! Tests of telling whether a copy is confined as strictly as its original.

use serde_json::json;

use super::*;

fn spec(id: &str) -> Value {
    json!({
        "root": {"path": format!("/layers/{id}"), "readonly": true},
        "process": {
            "user": {"uid": 5, "gid": 5, "additionalGids": [5]},
            "env": ["KEY=secret"],
            "noNewPrivileges": true,
            "selinuxLabel": format!("system_u:system_r:container_t:s0:c{}", id.len()),
            "capabilities": {"bounding": ["CAP_CHOWN"]},
            "rlimits": [{"type": "RLIMIT_CORE", "soft": 0, "hard": 0}],
        },
        "mounts": [
            {"destination": "/data", "type": "bind", "source": "/data", "options": ["ro", "rbind"]},
            {"destination": "/etc/hosts", "type": "bind", "source": format!("/own/{id}/hosts")},
        ],
        "linux": {
            "cgroupsPath": format!("/team/{id}"),
            "seccomp": {"defaultAction": "SCMP_ACT_ERRNO"},
            "maskedPaths": ["/proc/keys"],
            "namespaces": [{"type": "pid"}, {"type": "network", "path": format!("/ns/{}", id.len())}],
            "resources": {
                "devices": [{"allow": false, "access": "rwm"}],
                "memory": {"limit": 100},
                "pids": {"limit": 50},
                "cpu": {"quota": 50_000, "period": 100_000},
            },
        },
    })
}

/// What is found in a copy that has this value at this place.
fn found_with(pointer: &str, value: Value) -> Vec<String> {
    let mut copy = spec("c0ffee1");
    *copy.pointer_mut(pointer).unwrap() = value;
    let original = Confinement::new("f00d", &spec("f00d"), Value::Null, None);
    assert!(!serde_json::to_string(&original).unwrap().contains("secret"));
    Confinement::new("c0ffee1", &copy, Value::Null, None)
        .weaker_than(&original)
        .into_iter()
        .collect()
}

#[test]
fn each_setting_that_is_lost_or_widened_is_named() {
    for (pointer, value, name) in [
        ("/root/readonly", json!(false), "the read-only rootfs"),
        ("/process/noNewPrivileges", json!(null), "no-new-privileges"),
        ("/process/selinuxLabel", json!("system_u:system_r:spc_t:s0"), "the SELinux label"),
        ("/process/user/uid", json!(0), "the user"),
        ("/process/user/additionalGids", json!([5, 0]), "the groups"),
        ("/process/capabilities/bounding", json!(["CAP_KILL"]), "the capabilities"),
        ("/process/rlimits/0/hard", json!(1), "the ulimits"),
        ("/mounts/0/options", json!(["rbind"]), "the mount at /data"),
        ("/mounts/0/source", json!("/"), "the mount at /data"),
        ("/linux/cgroupsPath", json!("/c0ffee1"), "the parent cgroup"),
        ("/linux/seccomp", json!(null), "the seccomp filter"),
        ("/linux/maskedPaths", json!([]), "the masked paths"),
        ("/linux/namespaces/1", json!({"type": "ipc"}), "the namespaces"),
        ("/linux/resources/devices", json!([]), "the devices"),
        ("/linux/resources/memory/limit", json!(-1), "the memory limit"),
        ("/linux/resources/pids/limit", json!(0), "the limit on processes"),
        ("/linux/resources/cpu/period", json!(50_000), "the CPU limit"),
    ] {
        assert_eq!(found_with(pointer, value), [name], "{pointer}");
    }
    let moved = found_with("/mounts/0/destination", json!("/new"));
    assert_eq!(moved, ["the mount at /data", "the mount at /new"]);
}

#[test]
fn a_copy_may_be_tighter() {
    for (pointer, value) in [
        ("/process/capabilities/bounding", json!([])),
        ("/linux/resources/pids/limit", json!(49)),
        ("/linux/maskedPaths", json!(["/a", "/proc/keys"])),
        ("/mounts/0/options", json!(["noexec", "ro"])),
    ] {
        assert_eq!(found_with(pointer, value), [""; 0], "{pointer}");
    }
}

#[test]
fn a_profile_may_not_have_been_widened() {
    let under = |name: &str, allow: &[&str]| {
        let mut policy = Policy::default();
        policy.rules.allow = allow.iter().map(|it| it.to_string().try_into().unwrap()).collect();
        Confinement::new("f00d", &spec("f00d"), json!({"name": name}), Some(Reach::of(&policy)))
    };
    let is_weaker = |copy: Confinement| !copy.weaker_than(&under("a", &["a.test"])).is_empty();
    assert!(!is_weaker(under("a", &["a.test"])) && !is_weaker(under("a", &[])));
    assert!(is_weaker(under("a", &["*"])) && is_weaker(under("b", &["a.test"])));
}

#[test]
fn an_update_changes_only_the_limits_that_it_sets() {
    let mut limits = json!({"memory": {"limit": 100, "swap": 200}});
    merge_limits(
        &mut limits,
        &json!({"memory": {"limit": 0, "swap": -1}, "cpu": {"cpus": "", "quota": 5}}),
    );
    assert_eq!(limits, json!({"memory": {"limit": 100, "swap": -1}, "cpu": {"quota": 5}}));
}
