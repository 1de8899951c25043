//! Tests of identifying an engine, and of asking it about a container.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::json;
use tempfile::TempDir;

use super::*;

const TASKS: &str = "io.containerd.runtime.v2.task";

/// A host's files, with one container whose id is `x`.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn write(&self, path: &str, text: impl ToString) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text.to_string()).unwrap();
    }

    /// Of a container that started after all the files were made.
    fn info(&self, engine: &str, bundle: &str, rootfs: &str) -> ContainerInfo {
        let started = SystemTime::now() + Duration::from_secs(3600);
        ContainerInfo {
            id: "x".parse().unwrap(),
            name: "x".into(),
            engine: Some(engine.into()),
            engine_id: None,
            created: humantime::format_rfc3339(started).to_string(),
            bundle: self.path(bundle),
            rootfs: self.path(rootfs),
            root: self.path("root"),
        }
    }

    /// The engine and the name, with a space between them.
    fn identify(&self, bundle: &str, rootfs: &str, annotations: &[(&str, &str)]) -> String {
        let annotations = &annotations.iter().map(|&(key, it)| (key.into(), it.into())).collect();
        let (bundle, rootfs) = (&self.path(bundle), &self.path(rootfs));
        let found = identify(&ContainerFacts { id: "x", bundle, rootfs, annotations });
        found.map_or("-".into(), |(it, found)| {
            format!("{} {}", it.name(), found.name.unwrap_or("-".into()))
        })
    }
}

fn presence(info: &ContainerInfo) -> &'static str {
    match of(info).unwrap().exists(info) {
        Presence::Present => "present",
        Presence::Gone => "gone",
        Presence::Unknown(_) => "unknown",
    }
}

#[test]
fn annotations_name_a_container_only_under_containerd() {
    let annotations = [
        ("io.kubernetes.cri.sandbox-namespace", "team"),
        ("io.kubernetes.cri.sandbox-name", "pod"),
        ("io.kubernetes.cri.container-name", "app"),
        ("nerdctl/name", "web"),
    ];
    for (bundle, expected) in [
        (&*format!("{TASKS}/k8s.io/x"), "kubernetes team/pod/app"),
        (&format!("{TASKS}/default/x"), "containerd web"),
        (&format!("{TASKS}/moby-dick/x"), "containerd web"),
        (&format!("{TASKS}/moby/x"), "docker -"),
        (&format!("{TASKS}/moby-100000.100000/x"), "docker -"),
        ("overlay-containers/x/userdata", "podman -"),
        ("bundle", "-"),
    ] {
        assert_eq!(Host::new().identify(bundle, bundle, &annotations), expected);
    }
}

#[test]
fn docker_is_known_by_its_files_in_any_namespace_and_under_an_old_label() {
    let (host, bundle) = (Host::new(), format!("{TASKS}/custom/x"));
    host.write("docker/containers/x/config.v2.json", json!({"Name": "/box"}));
    assert_eq!(host.identify(&bundle, "docker/overlay2/l/merged", &[]), "docker box");
    let info = host.info("containerd", &bundle, "docker/overlay2/l/merged");
    assert_eq!((of(&info).unwrap().name(), presence(&info)), ("docker", "present"));
}

#[test]
fn only_the_docker_that_made_a_container_can_say_that_it_is_gone() {
    let host = Host::new();
    host.write("old/containers/other", "");
    host.write("new/containers/other", "");
    let mut info = host.info("docker", "bundle", "old/overlay2/l/merged");
    let is_stored = |info: &ContainerInfo, id, root| {
        docker::is_still_stored(info, &json!({"ID": id, "DockerRootDir": host.path(root)})).ok()
    };
    assert_eq!([is_stored(&info, "a", "old"), is_stored(&info, "a", "new")], [Some(false), None]);
    info.engine_id = Some("a".into());
    assert_eq!([is_stored(&info, "a", "new"), is_stored(&info, "b", "old")], [Some(false), None]);
    host.write("new/containers/x/config.v2.json", "");
    assert_eq!(is_stored(&info, "a", "new"), Some(true));
}

#[test]
fn crio_is_told_from_podman_by_the_store_and_not_by_an_image() {
    let (host, rootfs) = (Host::new(), "store/overlay/l/merged");
    let annotations = [
        ("io.container.manager", "cri-o"),
        ("io.kubernetes.pod.namespace", "team"),
        ("io.kubernetes.pod.name", "pod"),
        ("io.kubernetes.container.name", "app"),
    ];
    let list =
        |metadata: Value| json!([{"id": "x", "names": ["box"], "metadata": metadata.to_string()}]);
    host.write("store/overlay-containers/containers.json", list(json!({"name": "box"})));
    let bundle = "store/overlay-containers/x/userdata";
    assert_eq!(host.identify(bundle, rootfs, &annotations), "podman box");

    host.write("store/overlay-containers/containers.json", "[]");
    host.write("store/overlay-containers/volatile-containers.json", list(json!({"pod-id": "p"})));
    let bundle = "run/overlay-containers/x/userdata";
    assert_eq!(host.identify(bundle, rootfs, &annotations[1..]), "cri-o team/pod/app");
    assert_eq!(presence(&host.info("podman", bundle, rootfs)), "present");
    host.write("store/overlay-containers/volatile-containers.json", "[]");
    assert_eq!(presence(&host.info("cri-o", bundle, rootfs)), "gone");
}

#[test]
fn a_podman_container_is_gone_only_by_the_list_that_had_it() {
    let (host, list) = (Host::new(), "store/overlay-containers/containers.json");
    let mut info = host.info("podman", "store/overlay-containers/x/userdata", "rootfs");
    assert_eq!(presence(&info), "unknown");
    for (text, expected) in [(r#"[{"id": "x"}]"#, "present"), ("[{", "unknown"), ("[]", "gone")] {
        host.write(list, text);
        assert_eq!(presence(&info), expected, "{text}");
    }
    info.created = "2020-01-01T00:00:00Z".into();
    let keeps_births = host.path(list).metadata().unwrap().created().is_ok();
    assert_eq!(presence(&info), if keeps_births { "unknown" } else { "gone" });
}

#[test]
fn a_containerd_that_is_not_listening_says_nothing() {
    let bundle = format!("{TASKS}/default/x");
    let info = Host::new().info("containerd", &bundle, &format!("{bundle}/rootfs"));
    assert_eq!(presence(&info), "unknown");
}
