//! Files that are too large, or that another user could have written.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};

use crate::harness::{Bundle, assert_has, fail, succeed, text};

#[test]
fn each_file_of_settings_has_a_largest_size() {
    let mut bundle = Bundle::idle();
    bundle.configure(
        r#"[profiles.keyed]
        allow = ["a.test"]
        secrets.KEY = { file = "key", hosts = ["a.test"], header = "authorization" }"#,
    );
    bundle.detach("create");
    for (name, limit, words) in [
        ("process.json", 6 << 20, format!("exec --process process.json {}", bundle.id)),
        ("key", 16 << 10, "--profile keyed create other".into()),
        ("config.json", 6 << 20, "create other".into()),
        ("config.toml", 1 << 20, "create other".into()),
    ] {
        let file = File::create(bundle.path(name)).unwrap();
        file.set_permissions(Permissions::from_mode(0o600)).unwrap();
        file.set_len(1 << 40).unwrap();
        let complaint = fail(&mut bundle.agentvm(&words));
        assert_has(&complaint, &format!("{name} is larger than {limit} bytes; shorten it"));
    }
}

#[test]
fn state_and_settings_that_another_user_could_change_are_refused() {
    let mut bundle = Bundle::idle();
    bundle.configure("").detach("create");
    let state = bundle.path("state").join(&bundle.id);
    let show = format!("state {}", bundle.id);
    for (path, words) in [
        (state.join("agentvm.json"), show.as_str()),
        (state, &show),
        (bundle.config.clone(), "policy list"),
    ] {
        let private = fs::metadata(&path).unwrap().permissions();
        fs::set_permissions(&path, Permissions::from_mode(private.mode() | 0o002)).unwrap();
        let writable = bundle.agentvm(words).output().unwrap();
        fs::set_permissions(&path, private).unwrap();
        chown(&path, Some(12345), None).unwrap();
        let foreign = bundle.agentvm(words).output().unwrap();
        chown(&path, Some(0), None).unwrap();

        assert_has(&text(&writable.stderr), "chmod go-w");
        assert_has(&text(&foreign.stderr), "belongs to uid 12345");
        succeed(&mut bundle.agentvm(words));
    }
}

#[test]
fn a_cgroup_below_a_frozen_one_is_refused() {
    let mut bundle = Bundle::new("true");
    let (mount, file, state) = match fs::exists("/sys/fs/cgroup/freezer").unwrap() {
        true => ("/sys/fs/cgroup/freezer", "freezer.state", "FROZEN"),
        false => ("/sys/fs/cgroup", "cgroup.freeze", "1"),
    };
    let folder = format!("{mount}/{}", bundle.id);
    fs::create_dir(&folder).unwrap();
    fs::write(format!("{folder}/{file}"), state).unwrap();
    bundle.set("linux.cgroupsPath", format!("/{}/below", bundle.id));
    assert_has(&fail(&mut bundle.command("run")), "cgroup unexpectedly frozen");
    fs::remove_dir(folder).unwrap();
    bundle.assert_gone();
}

#[test]
fn a_container_in_another_state_root_leaves_its_namesakes_data_alone() {
    let mut first = Bundle::new("echo ready; exec sleep 86400");
    first.configure("[profiles.careful]\nreview = true").detach("--profile careful run --detach");
    first.await_log("ready");
    let mut second = Bundle::idle();
    (second.id, second.config) = (first.id.clone(), first.config.clone());
    for words in ["create", "--profile careful create"] {
        assert_has(&fail(&mut second.command(words)), "too; choose another id");
    }
    assert_eq!(succeed(&mut first.exec("", "echo edit >/work/new; cat /work/new")), "edit\n");
    assert_has(&succeed(&mut first.command("diff")), "+edit");
}

#[test]
fn the_source_of_a_secret_is_out_of_the_guests_reach() {
    let mut bundle = Bundle::new("true");
    let (script, link) = (bundle.work("get-key"), bundle.work("link"));
    fs::write(&script, "echo key").unwrap();
    fs::write(bundle.path("key"), "key").unwrap();
    std::os::unix::fs::symlink(bundle.path("key"), &link).unwrap();
    let (outer_link, relative) = (bundle.path("link"), script.strip_prefix("/").unwrap());
    std::os::unix::fs::symlink(&link, &outer_link).unwrap();
    for source in [
        format!("command = ['sh', {relative:?}]"),
        format!("command = ['make', '--file={}']", script.display()),
        format!("command = ['git', '-C', {:?}, 'key']", bundle.work("")),
        format!("file = {outer_link:?}"),
        format!("command = [{script:?}]"),
        format!("command = ['sh', {script:?}]"),
        format!("file = {link:?}"),
    ] {
        bundle.configure(&format!(
            "[profiles.keyed]\nallow = ['a.test']\n\
             secrets.KEY = {{ {source}, hosts = ['a.test'], header = 'authorization' }}"
        ));
        let complaint = fail(&mut bundle.command("--profile keyed run"));
        assert_has(&complaint, "the container could replace");
    }
}

#[test]
fn a_fifo_in_a_mounted_repository_does_not_hang_a_start() {
    let mut bundle = Bundle::new("true");
    let make = "mkdir -p .git/objects/info .git/refs && touch .git/HEAD && mkfifo .git/commondir";
    let shell = |script: &str, folder| {
        succeed(std::process::Command::new("sh").args(["-c", script]).current_dir(folder))
    };
    shell(make, bundle.work(""));
    bundle.configure("[profiles.discreet]\nhide = ['.env']");
    for name in ["index", "objects/info/alternates"] {
        shell(&format!("mkfifo {name}"), bundle.work(".git"));
        let complaint = fail(&mut bundle.command("--profile discreet run"));
        assert_has(&complaint, &format!("{name} is not a regular file"));
    }
}
