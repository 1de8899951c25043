//! Templates, and the clones that start from them.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tempfile::TempDir;
use toml_edit::{DocumentMut, Value};

use crate::harness::{Bundle, CONFIG, assert_has, fail, succeed, text};

/// A configuration with a cache of its own.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        fs::copy(&*CONFIG, host.path("config.toml")).unwrap();
        host.set("templates", true);
        host.set("cache_dir", host.path("cache").to_str().unwrap());
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn config(&self) -> DocumentMut {
        fs::read_to_string(self.path("config.toml")).unwrap().parse().unwrap()
    }

    fn set(&self, key: &str, value: impl Into<Value>) {
        let mut config = self.config();
        config[key] = toml_edit::value(value);
        fs::write(self.path("config.toml"), config.to_string()).unwrap();
    }

    fn bundle(&self, script: &str) -> Bundle {
        let mut bundle = Bundle::new(script);
        bundle.set("linux.resources.memory.limit", 64 << 20).config = self.path("config.toml");
        bundle
    }

    fn templates(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("cache/templates")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }
}

/// Returns what the container printed, and why it built a template if it did.
fn run(bundle: &Bundle) -> (String, Option<String>) {
    let output = bundle.command("--debug run").output().unwrap();
    let log = text(&output.stderr);
    assert!(output.status.success() && !log.contains("level=warning"), "{log}");
    let building = log.lines().find(|line| line.contains("building a template"));
    (text(&output.stdout), building.map(String::from))
}

fn edit(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

/// Changes the byte that follows `marker` in a snapshot's header.
fn change_header(path: &Path, marker: &str) {
    let mut header = [0; 4096];
    edit(path).read_exact_at(&mut header, 0).unwrap();
    let at = text(&header).find(marker).unwrap() + marker.len();
    edit(path).write_all_at(&[if header[at] == b'1' { b'2' } else { b'1' }], at as u64).unwrap();
}

fn flip_byte(path: &Path, at: u64) {
    let mut byte = [0];
    edit(path).read_exact_at(&mut byte, at).unwrap();
    edit(path).write_all_at(&[!byte[0]], at).unwrap();
}

fn size(path: &Path) -> u64 {
    fs::metadata(path).unwrap().len()
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

#[test]
fn twenty_first_starts_build_one_template_and_are_strangers() {
    const SCRIPT: &str = "od -An -N16 -tx8 /dev/urandom; cat /proc/sys/kernel/random/boot_id
        grep stack /proc/$$/maps";
    let host = Host::new();
    let bundles: Vec<_> = (0..20).map(|_| host.bundle(SCRIPT)).collect();
    let runs: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = bundles.iter().map(|bundle| scope.spawn(|| run(bundle))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });

    assert_eq!(runs.iter().filter(|(_, building)| building.is_some()).count(), 1);
    assert_eq!(host.templates().len(), 1);
    let lines: HashSet<_> = runs.iter().flat_map(|(output, _)| output.lines()).collect();
    assert_eq!(lines.len(), 3 * 20, "{runs:?}");
}

#[test]
fn one_template_serves_every_size() {
    let host = Host::new();
    assert!(run(&host.bundle("true")).1.is_some());
    for gib in [1_u64, 2] {
        let mut bundle =
            host.bundle("nproc; awk '/^MemTotal/ { print int($2 / 1048576) }' /proc/meminfo");
        bundle.set("linux.resources.memory.limit", gib << 30).set("linux.resources.cpu.cpus", "0");
        assert_eq!(run(&bundle), (format!("1\n{gib}\n"), None));
    }
    assert_eq!(host.templates().len(), 1);
}

#[test]
fn a_clone_has_the_right_time() {
    let host = Host::new();
    let bundle = host.bundle("date +%s");
    run(&bundle);
    let (before, told, after) = (now(), bundle.run().trim().parse().unwrap(), now());
    assert!((before..=after).contains(&told), "{told} is not from {before} to {after}");
}

#[test]
fn a_spoiled_or_foreign_template_is_rebuilt() {
    let host = Host::new();
    let bundle = host.bundle("echo ran");
    run(&bundle);
    assert_eq!(run(&bundle), ("ran\n".into(), None));

    let template = &host.templates()[0];
    type Spoil = fn(&Path);
    let spoilers: [(&str, Spoil); 6] = [
        ("cut off", |path| edit(path).set_len(size(path) - 4096).unwrap()),
        ("index is damaged", |path| flip_byte(path, size(path) - 100)),
        ("format is version", |path| change_header(path, "agentvm snapshot")),
        ("another version of agentvm", |path| change_header(path, "\"protocol\":")),
        ("not private", |path| fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap()),
        ("belongs to uid 1234", |path| std::os::unix::fs::chown(path, Some(1234), None).unwrap()),
    ];
    for (reason, spoil) in spoilers {
        spoil(template);
        let (output, building) = run(&bundle);
        assert_eq!(output, "ran\n");
        assert_has(&building.unwrap_or_default(), reason);
    }
    assert_eq!(host.templates().len(), 1);
}

#[test]
fn another_kernel_gets_another_template() {
    let host = Host::new();
    let kernel = host.path("vmlinux");
    fs::copy(host.config()["kernel"].as_str().unwrap(), &kernel).unwrap();
    host.set("kernel", kernel.to_str().unwrap());
    let bundle = host.bundle("uname -r");
    assert_has(&run(&bundle).0, "-agentvm");

    // The same file, of the same size, with another name for itself.
    let bytes = fs::read(&kernel).unwrap();
    for (at, _) in (0..).zip(bytes.windows(9)).filter(|(_, window)| window == b"-agentvm\0") {
        edit(&kernel).write_all_at(b"-changed", at).unwrap();
    }
    assert_has(&run(&bundle).0, "-changed");
}

#[test]
fn without_templates_a_guest_boots_and_nothing_is_kept() {
    let host = Host::new();
    host.set("templates", false);
    assert_eq!(run(&host.bundle("echo ran")), ("ran\n".into(), None));
    assert!(host.templates().is_empty());
}

#[test]
fn a_cache_that_others_can_enter_is_not_used() {
    let host = Host::new();
    fs::create_dir_all(host.path("cache/templates")).unwrap();
    fs::set_permissions(host.path("cache/templates"), Permissions::from_mode(0o777)).unwrap();
    let output = host.bundle("echo ran").command("run").output().unwrap();
    assert_eq!(text(&output.stdout), "ran\n");
    assert_has(&text(&output.stderr), "is not private");
    assert!(host.templates().is_empty());
}

#[test]
fn a_damaged_checkpoint_is_refused() {
    let mut bundle = Bundle::idle();
    bundle.set("linux.resources.memory.limit", 128 << 20).start();
    succeed(&mut bundle.command("checkpoint --image-path image"));
    let snapshot = bundle.path("image/agentvm.snapshot");
    let refusal = || fail(&mut bundle.command("restore --image-path image"));

    flip_byte(&snapshot, size(&snapshot) / 2);
    assert_has(&refusal(), "the file is damaged");
    edit(&snapshot).set_len(size(&snapshot) / 2).unwrap();
    assert_has(&refusal(), "the file is cut off");
    bundle.assert_gone();
}
