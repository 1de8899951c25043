//! Adds and removes our runtimes in containerd's `config.toml`. Only Kubernetes reads them, through
//! the CRI plugin.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use toml_edit::{DocumentMut, Item, TableLike};

use super::runtime_name::{RUNTIME, is_ours};
use crate::host::edit;
use crate::host::toml::{self, TomlEditor};
use crate::jail::caller;

const FILE: &str = "/etc/containerd/config.toml";
const SHIM: &str = "io.containerd.runc.v2";
const DEFAULT: &str = "default_runtime_name";
/// The CRI plugin's name in each version of the file.
const PLUGINS: [&str; 3] = ["cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];

/// `None` where containerd serves Docker alone, which has its own list of runtimes.
pub fn locate() -> Option<(&'static str, PathBuf)> {
    let text = edit::read_text(Path::new(FILE)).unwrap_or_default();
    let is_disabled = text.parse::<DocumentMut>().is_ok_and(|file| {
        let disabled = file.get("disabled_plugins").and_then(Item::as_array);
        disabled.into_iter().flatten().any(|name| PLUGINS.contains(&name.as_str().unwrap_or("")))
    });
    (caller::is_real_root() && !is_disabled).then(|| ("containerd", FILE.into()))
}

/// The keys that lead to the table with `runtimes` in it.
fn section(root: &dyn TableLike) -> Result<[&'static str; 3]> {
    let plugin = match root.get("version").map(Item::as_integer) {
        None | Some(Some(1)) => PLUGINS[0],
        Some(Some(2)) => PLUGINS[1],
        Some(Some(3..)) => PLUGINS[2],
        Some(_) => bail!("version must be a number from 1 up; correct the file first"),
    };
    Ok(["plugins", plugin, "containerd"])
}

pub fn register(text: &str, runtime: &str, program: &str) -> Result<String> {
    let mut editor = TomlEditor::parse(text)?;
    if editor.root().is_empty() {
        toml::set(editor.root(), "version", 2);
    }
    let keys = section(editor.root())?;
    let runtimes = toml::table(editor.root(), &[&keys[..], &["runtimes"]].concat())?;
    // A list in the file replaces containerd's own.
    if runtimes.is_empty() {
        toml::set(toml::table(runtimes, &["runc"])?, "runtime_type", SHIM);
    }
    // The kubelet has one cgroup driver for all runtimes.
    let driver = toml::get(runtimes, &["runc", "options", "SystemdCgroup"]).and_then(Item::as_bool);
    let entry = toml::table(runtimes, &[runtime])?;
    toml::set(entry, "runtime_type", SHIM);
    toml::set(entry, "privileged_without_host_devices", true);
    let options = toml::table(entry, &["options"])?;
    toml::set(options, "BinaryName", program);
    if let Some(driver) = driver {
        toml::set(options, "SystemdCgroup", driver);
    }
    Ok(editor.text())
}

pub fn make_default(text: &str, runtime: &str) -> Result<String> {
    let mut editor = TomlEditor::parse(text)?;
    let keys = section(editor.root())?;
    toml::set(toml::table(editor.root(), &keys)?, DEFAULT, runtime);
    Ok(editor.text())
}

pub fn unregister(text: &str, before_text: &str) -> Result<String> {
    let (mut editor, before) = (TomlEditor::parse(text)?, toml::parse(before_text)?.into_mut());
    let keys = section(editor.root())?;
    let (default, list) = ([&keys[..], &[DEFAULT]].concat(), [&keys[..], &["runtimes"]].concat());
    let Some(runtimes) = toml::get_table(editor.root(), &list) else { return Ok(text.to_owned()) };
    if toml::remove_keys(runtimes, is_ours) == 0 {
        return Ok(text.to_owned());
    }
    let has_only_our_runc = runtimes.len() == 1
        && toml::get_table(runtimes, &["runc"]).is_some_and(|runc| runc.len() == 1);
    if has_only_our_runc && toml::get(before.as_table(), &list).is_none() {
        runtimes.clear();
    }
    toml::restore_value(editor.root(), before.as_table(), &default, is_ours);
    toml::prune(editor.root(), before.as_table(), &list);
    if before.is_empty() && editor.root().len() == 1 {
        editor.root().remove("version");
        editor.keep_heading_of(before_text);
    }
    Ok(editor.text())
}

pub fn registered(text: &str) -> Result<Option<String>> {
    let file = toml::parse(text)?;
    let keys = [&section(file.as_table())?[..], &["runtimes", RUNTIME, "options", "BinaryName"]];
    Ok(toml::get(file.as_table(), &keys.concat()).and_then(Item::as_str).map(str::to_owned))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBERNETES: &str = r#"version = 2 # ours
[plugins."io.containerd.grpc.v1.cri".containerd]
  default_runtime_name = "runc" # for now
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
    SystemdCgroup = true
"#;

    #[test]
    fn each_version_of_the_file_gets_the_runtime_and_keeps_runc() {
        for (old, plugin) in [("", 1), ("root = '/r'", 0), ("version = 3", 2), (KUBERNETES, 1)] {
            let new = register(old, RUNTIME, "/a").unwrap();
            assert_eq!(registered(&new).unwrap().as_deref(), Some("/a"), "{new}");
            let runc = ["plugins", PLUGINS[plugin], "containerd", "runtimes", "runc"];
            assert!(toml::get(toml::parse(&new).unwrap().as_table(), &runc).is_some(), "{new}");
            assert_eq!(register(&new, RUNTIME, "/a").unwrap(), new);
        }
    }

    #[test]
    fn the_cgroup_driver_is_that_of_runc() {
        let new = register(KUBERNETES, RUNTIME, "/a").unwrap();
        assert_eq!(new.matches("SystemdCgroup = true").count(), 2);
    }

    #[test]
    fn undoing_gives_the_text_back() {
        for old in ["", "# Later.\n", "version = 3\n", "version = 2\n\n[plugins]\n", KUBERNETES] {
            let new = make_default(&register(old, RUNTIME, "/a").unwrap(), RUNTIME).unwrap();
            assert!(new.contains("default_runtime_name = \"agentvm\""), "{new}");
            assert_eq!(unregister(&new, old).unwrap(), old);
        }
    }
}
