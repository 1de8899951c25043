//! `setup`, `doctor` and `features` as an ordinary user meets them. A user namespace makes the test
//! such a user, whose files are all in a temporary home.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use agentvm::plan::Settings;
use tempfile::TempDir;

struct Home {
    folder: TempDir,
    /// What works on this host.
    known_good: Settings,
}

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Home {
    fn new() -> Self {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/test-config");
        let config = String::from_utf8(Command::new(script).output().unwrap().stdout).unwrap();
        let known_good = agentvm::host::config::load(Some(Path::new(config.trim()))).unwrap();
        let home = Self { folder: tempfile::tempdir().unwrap(), known_good };
        // In a user namespace of root's, the real clients would use the machine's own stores.
        for client in ["docker", "podman"] {
            home.install(client, "echo 'Error: this is a stand-in' >&2; exit 125");
        }
        home
    }

    fn install(&self, program: &str, script: &str) {
        let name = format!("bin/{program}");
        self.write(&format!("../{name}"), &format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(self.folder.path().join(name), PermissionsExt::from_mode(0o755))
            .unwrap();
    }

    /// Writes a configuration that works, with these lines after it.
    fn configure(&self, rest: &str) {
        let (backend, kernel) = (self.known_good.backend, &self.known_good.kernel);
        let settings =
            format!("backend = '{backend}'\nkernel = {kernel:?}\ndefault_memory = '256m'");
        self.write(CONFIG, &format!("{settings}\n{rest}\n"));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(".config").join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn agentvm(&self, arguments: &[&str]) -> Outcome {
        let binary = std::env::var("AGENTVM_TEST_BINARY");
        let output = Command::new("unshare")
            .args(["--map-root-user", binary.as_deref().unwrap_or(env!("CARGO_BIN_EXE_agentvm"))])
            .args(arguments)
            .env_clear()
            .env("HOME", self.folder.path())
            .env("PATH", format!("{}/bin:/usr/bin:/bin", self.folder.path().display()))
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let code = output.status.code().unwrap();
        Outcome { code, stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    fn setup(&self, kernel: &Path) -> Outcome {
        let backend = self.known_good.backend.to_string();
        self.agentvm(&["setup", "--backend", &backend, "--kernel", kernel.to_str().unwrap()])
    }
}

const CONFIG: &str = "agentvm/config.toml";
const DOCKER: &str = "docker/daemon.json";
const PODMAN: &str = "containers/containers.conf.d/zz-agentvm.user.conf";
const FORMER_PODMAN: &str = "containers/containers.conf";

#[test]
fn setup_registers_once_and_doctor_agrees() {
    let home = Home::new();
    home.write(CONFIG, "# Small, for speed.\ndefault_memory = \"256m\"\n");
    home.write(DOCKER, "\u{feff}{\r\n  \"debug\": true\r\n}\r\n");
    home.write(FORMER_PODMAN, "[engine.runtimes]\nagentvm-old = ['/old']\n");
    let before = home.agentvm(&["doctor"]);
    assert_eq!(before.code, 1);
    assert!(before.stdout.contains("names no backend; run `agentvm setup`"), "{}", before.stdout);

    let first = home.setup(&home.known_good.kernel);
    assert_eq!(first.code, 0, "{}", first.stderr);
    assert!(home.read(CONFIG).starts_with("# Small, for speed.\n"));
    assert!(home.read(DOCKER).starts_with("\u{feff}{\r\n  \"debug\": true,\r\n  \"runtimes\""));
    assert!(!home.read("docker/daemon.json.before-agentvm").contains("agentvm"));
    assert!(home.read(PODMAN).contains("agentvm-old = [\"/old\"]"));
    assert!(!home.path(FORMER_PODMAN).exists());

    let second = home.agentvm(&["setup"]);
    assert_eq!(second.stdout.matches("is up to date").count(), 3, "{}", second.stdout);
    let after = home.agentvm(&["doctor"]);
    assert_eq!(after.code, 0, "{}", after.stdout);
    for check in ["boot", "restore", "docker", "podman"] {
        assert!(after.stdout.contains(&format!("ok    {check} ")), "{}", after.stdout);
    }
    let untried = "note  isolation  podman run was not tried: Error: this is a stand-in";
    assert!(after.stdout.contains(untried), "{}", after.stdout);
}

#[test]
fn a_default_is_shown_made_and_taken_back_exactly() {
    const DROP_IN: &str = "systemd/user/docker.service.d/agentvm.conf";
    let home = Home::new();
    let secret = "file = '/absent'\nhosts = ['a.test']\nheader = 'x-key'";
    home.configure(&format!("[profiles.ci]\n[profiles.ci.secrets.KEY]\n{secret}"));
    home.install("nerdctl", "");
    let docker = "\u{feff}{\"default-runtime\": \"crun\",\r\n \"runtimes\": {\"crun\": {}}}";
    home.write(DOCKER, docker);
    let run = |arguments: &[&str]| {
        let Outcome { code, stdout, stderr } = home.agentvm(arguments);
        assert_eq!(code, 0, "{stderr}");
        stdout
    };

    let shown = run(&["--profile", "ci", "setup", "--default", "--dry-run"]);
    assert!(shown.contains("+ runtime = \"agentvm-ci\""), "{shown}");
    assert!(home.read(DOCKER) == docker && !home.path(PODMAN).exists());

    let made = run(&["--profile", "ci", "setup", "--default"]);
    assert!(made.contains("ci: no container will start: secret KEY"), "{made}");
    assert!(home.read(DOCKER).contains("\"default-runtime\": \"agentvm-ci\""));
    assert!(home.read(DROP_IN).contains("runtimes/agentvm-ci"));
    let for_nerdctl = home.folder.path().join(".local/bin/agentvm-ci");
    assert!(fs::read_to_string(&for_nerdctl).unwrap().contains("--profile=ci"));
    assert!(run(&["setup", "--undo", "--dry-run"]).contains("would remove"));
    assert!(home.path(PODMAN).exists());

    run(&["setup", "--undo"]);
    assert_eq!(home.read(DOCKER), docker);
    for gone in [PODMAN, DROP_IN, "docker/daemon.json.before-agentvm", "agentvm/runtimes"] {
        assert!(!home.path(gone).exists(), "{gone}");
    }
    assert!(!for_nerdctl.is_symlink());
}

#[test]
fn undoing_goes_on_past_a_broken_file() {
    let home = Home::new();
    assert_eq!(home.setup(&home.known_good.kernel).code, 0);
    home.write(DOCKER, "{,");
    let Outcome { code, stderr, .. } = home.agentvm(&["setup", "--undo"]);
    assert!(code == 1 && stderr.contains("daemon.json: the file is not JSON"), "{stderr}");
    assert!(!home.path(PODMAN).exists());
}

#[test]
fn a_failed_setup_says_why_in_one_line_and_changes_nothing() {
    let home = Home::new();
    let cut_off = home.folder.path().join("vmlinux");
    fs::write(&cut_off, &fs::read(&home.known_good.kernel).unwrap()[..4096]).unwrap();
    for (docker, kernel, reason) in [
        ("{", &*home.known_good.kernel, "daemon.json: the file is not JSON"),
        ("{}", Path::new("/absent"), "the kernel /absent is missing"),
        ("{}", &cut_off, "the guest did not start: cannot load the guest kernel"),
    ] {
        home.write(DOCKER, docker);
        let Outcome { code, stderr, .. } = home.setup(kernel);
        assert!(code == 1 && stderr.lines().count() == 1 && stderr.contains(reason), "{stderr}");
        assert_eq!(fs::read_dir(home.path("")).unwrap().count(), 1);
        assert_eq!(home.read(DOCKER), docker);
    }
}

#[test]
fn features_needs_no_configuration_and_lists_what_the_spec_knows() {
    let home = Home::new();
    home.write(CONFIG, "broken");
    let Outcome { code, stdout, stderr } = home.agentvm(&["features"]);
    assert_eq!((code, &*stderr), (0, ""));
    let features: oci_spec::runtime::Features = serde_json::from_str(&stdout).unwrap();
    assert!(features.mount_options().iter().flatten().any(|option| option == "rro"));
    let capabilities = features.linux().as_ref().unwrap().capabilities().as_ref().unwrap();
    let is_known = |name: &&String| {
        serde_json::from_value::<oci_spec::runtime::Capability>(name.as_str().into()).is_ok()
    };
    assert_eq!(capabilities.iter().filter(is_known).count(), 41);
}
