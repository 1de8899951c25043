//! Fields of the spec that the engines' parity cases do not reach.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Bundle, assert_has, succeed};

fn maps(host: u32) -> Value {
    json!([{"containerID": 0, "hostID": host, "size": 65536}])
}

#[test]
fn process_attributes_are_applied() {
    let mut bundle = Bundle::new(
        "ulimit -Sn; ulimit -Hn; cut -d' ' -f19,41 /proc/self/stat; ionice; uname -m; cat /proc/sys/kernel/domainname
         grep CapAmb /proc/self/status; grep -c 'boottime *86400' /proc/self/timens_offsets",
    );
    bundle
        .set("process.rlimits", json!([{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 2_000_000}]))
        .set("process.scheduler", json!({"policy": "SCHED_BATCH", "nice": 7}))
        .set("process.ioPriority", json!({"class": "IOPRIO_CLASS_BE", "priority": 6}))
        .set("linux.personality", json!({"domain": "LINUX32"}))
        .set("domainname", "example.test")
        .set("process.user.uid", 1000)
        .push("process.capabilities.inheritable", "CAP_KILL")
        .push("process.capabilities.ambient", "CAP_KILL")
        .push("linux.namespaces", json!({"type": "time"}))
        .set("linux.timeOffsets.boottime.secs", 86400);
    let expected = "100\n2000000\n7 3\nbest-effort: prio 6\ni686\nexample.test\nCapAmb:\t0000000000000020\n1\n";
    assert_eq!(bundle.run(), expected);
}

#[test]
fn device_rules_decide_which_nodes_open() {
    let mut bundle = Bundle::new(
        "for node in fuse net/tun; do true 2>&- </dev/$node; echo $node $?; done; stat -c '%u %a' /dev/fuse",
    );
    bundle
        .push("linux.devices", json!({"path": "/dev/fuse", "type": "c", "major": 10, "minor": 229, "uid": 5, "fileMode": 0o646}))
        .push("linux.devices", json!({"path": "/dev/net/tun", "type": "c", "major": 10, "minor": 200}))
        .push("linux.resources.devices", json!({"allow": true, "type": "c", "major": 10, "minor": 200, "access": "rw"}));
    assert_eq!(bundle.run(), "fuse 1\nnet/tun 0\n5 646\n");
}

#[test]
fn read_only_and_hidden_paths_hold_against_root_in_the_guest() {
    let mut bundle = Bundle::new(
        "exec 2>&-; for at in / /work/kept; do mount -o remount,bind,rw $at; touch $at/new; echo $?; done
         umount /work/kept /work/hidden; touch /work/kept/new; echo $?; ls /work/hidden; grep -c ' /work/' /proc/mounts; true",
    );
    fs::create_dir(bundle.work("kept")).unwrap();
    fs::create_dir(bundle.work("hidden")).unwrap();
    fs::write(bundle.work("hidden/secret"), "").unwrap();
    bundle.grant("CAP_SYS_ADMIN").set("root.readonly", true).bind(
        "work/kept",
        "/work/kept",
        &["ro"],
    );
    bundle.push("mounts", json!({"type": "tmpfs", "destination": "/work/hidden"}));
    assert_eq!(bundle.run(), "1\n1\n1\n0\n");
}

#[test]
fn a_link_in_the_image_cannot_steer_a_mount_to_the_host() {
    let mut bundle = Bundle::new("echo written >/link/point/file");
    fs::create_dir(bundle.path("outside")).unwrap();
    std::os::unix::fs::symlink(bundle.path("outside"), bundle.path("rootfs/link")).unwrap();
    bundle.bind("work", "/link/point", &[]).run();
    assert_eq!(fs::read_to_string(bundle.work("file")).unwrap(), "written\n");
    assert_eq!(fs::read_dir(bundle.path("outside")).unwrap().count(), 0);
}

#[test]
fn a_user_namespace_maps_owners_and_an_id_mapped_mount_maps_them_back() {
    let mut bundle = Bundle::new(
        "id -u; stat -c %u /work /mapped; touch /work/plain /mapped/made; chown 5:6 /work/plain",
    );
    fs::create_dir(bundle.path("mapped")).unwrap();
    fs::set_permissions(bundle.work(""), fs::Permissions::from_mode(0o777)).unwrap();
    succeed(Command::new("chown").args(["-hR", "100000:200000"]).arg(bundle.path("rootfs")));
    bundle.push("linux.namespaces", json!({"type": "user"})).grant("CAP_CHOWN");
    bundle.set("linux.uidMappings", maps(100_000)).set("linux.gidMappings", maps(200_000));
    assert_eq!(bundle.bind("mapped", "/mapped", &["idmap"]).run(), "0\n65534\n0\n");

    let owner =
        |name| fs::metadata(bundle.path(name)).map(|file| (file.uid(), file.gid())).unwrap();
    assert_eq!(owner("work/plain"), (100_005, 200_006));
    assert_eq!(owner("mapped/made"), (0, 0));
    assert_eq!(owner("rootfs/mapped"), (100_000, 200_000));
}

#[test]
fn a_later_mount_on_the_host_reaches_a_slave_mount_and_not_a_private_one() {
    let mut bundle = Bundle::idle();
    bundle.bind("work", "/slave", &["rslave"]).bind("work", "/private", &["rprivate"]);
    let (run, exec) =
        (bundle.command("run --detach"), bundle.exec("", "ls /slave/later /private/later"));
    let line = |command: &Command| {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        words.map(|word| format!("'{}' ", word.display())).collect::<String>()
    };
    let script = format!(
        "mount -t tmpfs --make-shared none work; mkdir work/later; {} >/dev/null 2>&1
         mount -t tmpfs none work/later; touch work/later/file; {}",
        line(&run),
        line(&exec)
    );
    let listing = succeed(
        Command::new("unshare")
            .args(["--mount", "sh", "-ec", &script])
            .current_dir(bundle.path("")),
    );
    assert_eq!(listing, "/private/later:\n\n/slave/later:\nfile\n");
}

#[test]
fn a_tmpfs_can_start_as_a_copy_and_an_overlay_is_mounted_by_the_host() {
    let mut bundle = Bundle::new(
        "echo extra >>/etc/group; head -1 /etc/group; stat -f -c %T /etc; cat /merged/low; touch /merged/up",
    );
    for folder in ["upper", "scratch"] {
        fs::create_dir(bundle.path(folder)).unwrap();
    }
    fs::write(bundle.work("low"), "from below\n").unwrap();
    let layers = [("lowerdir", "work"), ("upperdir", "upper"), ("workdir", "scratch")];
    let options = layers.map(|(key, folder)| format!("{key}={}", bundle.path(folder).display()));
    bundle.push("mounts", json!({"type": "overlay", "destination": "/merged", "options": options}));
    bundle
        .push("mounts", json!({"type": "tmpfs", "destination": "/etc", "options": ["tmpcopyup"]}));

    assert_eq!(bundle.run(), "root:x:0:\ntmpfs\nfrom below\n");
    assert!(!fs::read_to_string(bundle.path("rootfs/etc/group")).unwrap().contains("extra"));
    assert!(bundle.path("upper/up").exists());
}

/// Fills the rest of the limit with the page cache first, which the host cannot take back.
fn fill_nine_tenths(limit_mib: u64) {
    let size = limit_mib * 9 / 10;
    let mut bundle = Bundle::new(&format!(
        "dd if=/dev/zero of=/work/cached bs=1M count=100; cat /work/cached >/dev/null
         dd if=/dev/zero of=/dev/null bs={size}M count=1 2>&1"
    ));
    bundle
        .set("linux.resources.memory", json!({"limit": limit_mib << 20, "swap": limit_mib << 20}));
    assert_has(&bundle.run(), "1+0 records out");
}

#[test]
fn nine_tenths_of_a_small_memory_limit_can_be_used() {
    fill_nine_tenths(128);
}

#[test]
fn nine_tenths_of_a_large_memory_limit_can_be_used() {
    fill_nine_tenths(2048);
}

#[test]
fn the_guests_quota_follows_an_update_of_either_half() {
    let mut bundle = Bundle::idle();
    bundle.set("linux.resources.cpu", json!({"quota": 200_000, "period": 100_000})).start();
    for (flags, expected) in
        [("--cpu-period 50000", "200000 50000\n"), ("--cpu-quota -1", "max 50000\n")]
    {
        succeed(bundle.command("update").args(flags.split(' ')));
        assert_eq!(succeed(&mut bundle.exec("", "cat /sys/fs/cgroup/cpu.max")), expected);
    }
}

#[test]
fn a_pids_limit_of_zero_allows_only_the_first_process() {
    let mut bundle = Bundle::new("read limit </sys/fs/cgroup/pids.max; echo $limit");
    assert_eq!(bundle.set("linux.resources.pids.limit", 0).run(), "1\n");
}
