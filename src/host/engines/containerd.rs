//! Adds and removes our runtimes in containerd's `config.toml`. Only Kubernetes reads them, through
//! the CRI plugin.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use agentvm_sys::errors::one_line;
use anyhow::{Result, bail};
use toml_edit::{DocumentMut, Item, TableLike};

use super::runtime_name::{RUNTIME, is_ours};
use crate::host::toml::{self, TomlEditor};
use crate::host::{edit, find_program, program};
use crate::jail::caller;

pub const SOCKET: &str = "/run/containerd/containerd.sock";
const FILE: &str = "/etc/containerd/config.toml";
const SHIM: &str = "io.containerd.runc.v2";
const DRIVER: [&str; 2] = ["options", "SystemdCgroup"];
const TIMEOUT: Duration = Duration::from_secs(60);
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

/// The settings that containerd makes of `file` and its imports. `None` if it is not installed.
pub fn dump(file: &Path) -> Result<Option<DocumentMut>> {
    let Some(containerd) = find_program("containerd") else { return Ok(None) };
    let mut command = Command::new(containerd);
    let printed =
        program::run(command.arg("--config").arg(file).args(["config", "dump"]), TIMEOUT)?;
    Ok(Some(toml::parse(&printed.stdout)?.into_mut()))
}

/// A setting of the table with `runtimes` in it.
fn get<'a>(root: &'a dyn TableLike, keys: &[&str]) -> Option<&'a Item> {
    toml::get(root, &[&section(root).ok()?[..], keys].concat())
}

fn default_of(root: &dyn TableLike) -> Option<&str> {
    get(root, &[DEFAULT])?.as_str()
}

fn driver_of(root: &dyn TableLike, runtime: &str) -> Option<bool> {
    get(root, &[&["runtimes", runtime][..], &DRIVER].concat())?.as_bool()
}

/// Whether the other runtimes use the systemd driver. The kubelet has one driver for them all.
fn uses_systemd(root: &dyn TableLike) -> bool {
    let runtimes = get(root, &["runtimes"]).and_then(Item::as_table_like).into_iter();
    let mut others = runtimes.flat_map(|it| it.iter()).filter(|(name, _)| !is_ours(name));
    let default = default_of(root).filter(|name| !is_ours(name));
    (default.and_then(|name| driver_of(root, name)))
        .unwrap_or_else(|| others.any(|(name, _)| driver_of(root, name) == Some(true)))
}

/// `dump` is from [`dump`]. Without one, only the text counts.
pub fn register(
    text: &str,
    runtime: &str,
    program: &str,
    dump: Option<&DocumentMut>,
) -> Result<String> {
    let mut editor = TomlEditor::parse(text)?;
    if editor.root().is_empty() {
        // Some releases refuse an import of a later version than this file's.
        let newest = dump.and_then(|dump| dump.get("version")?.as_integer());
        toml::set(editor.root(), "version", newest.unwrap_or(2).max(2));
    }
    let is_systemd = match dump {
        Some(dump) => uses_systemd(dump.as_table()),
        None => uses_systemd(editor.root()),
    };
    let keys = section(editor.root())?;
    let runtimes = toml::table(editor.root(), &[&keys[..], &["runtimes"]].concat())?;
    // A list in the file replaces containerd's own.
    if runtimes.is_empty() {
        toml::set(toml::table(runtimes, &["runc"])?, "runtime_type", SHIM);
    }
    let entry = toml::table(runtimes, &[runtime])?;
    toml::set(entry, "runtime_type", SHIM);
    toml::set(entry, "privileged_without_host_devices", true);
    let options = toml::table(entry, &["options"])?;
    toml::set(options, "BinaryName", program);
    if is_systemd || options.contains_key(DRIVER[1]) {
        toml::set(options, DRIVER[1], is_systemd);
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

pub fn is_default(text: &str) -> bool {
    toml::parse(text).is_ok_and(|file| default_of(file.as_table()).is_some_and(is_ours))
}

/// Where what containerd makes of its files differs from what `setup` wrote in `text`.
pub fn faults(text: &str, dump: Result<Option<DocumentMut>>) -> Vec<String> {
    let dump = match dump {
        Ok(Some(dump)) => dump,
        Ok(None) => return Vec::new(),
        Err(error) => return vec![format!("{}; correct containerd's files", one_line(&error))],
    };
    let dump = dump.as_table();
    let Some(runtimes) = get(dump, &["runtimes"])
        .and_then(Item::as_table_like)
        .filter(|it| it.contains_key(RUNTIME))
    else {
        return vec![format!(
            "a file that {FILE} imports replaces the CRI plugin's settings, and agentvm with them; \
             move that file's settings into {FILE}, and run `agentvm setup`"
        )];
    };
    let mut faults = Vec::new();
    if let Some(other) = default_of(dump).filter(|name| is_default(text) && !is_ours(name)) {
        faults.push(format!(
            "a file that {FILE} imports makes {other} the default in agentvm's place; remove its \
             `{DEFAULT}`"
        ));
    }
    let differs = |name| driver_of(dump, name).unwrap_or(false) != uses_systemd(dump);
    if let Some((name, _)) = runtimes.iter().find(|&(name, _)| is_ours(name) && differs(name)) {
        faults.push(format!(
            "{name} has another cgroup driver than the other runtimes, which puts its sandboxes \
             outside their pods' cgroups; run `agentvm setup`"
        ));
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    fn register(text: &str, runtime: &str, program: &str) -> Result<String> {
        super::register(text, runtime, program, None)
    }

    /// What containerd 2 prints, with these lines for the CRI plugin's runtimes.
    fn dumped(lines: &str) -> DocumentMut {
        format!("version = 3\n[plugins.'{}'.containerd]\n{lines}", PLUGINS[2]).parse().unwrap()
    }

    #[test]
    fn the_dump_gives_a_new_file_its_version_and_the_driver_of_an_import() {
        let dump =
            dumped("default_runtime_name = 'crun'\nruntimes.crun.options.SystemdCgroup = true");
        let new = super::register("", RUNTIME, "/a", Some(&dump)).unwrap();
        assert!(new.starts_with("version = 3\n") && new.contains("SystemdCgroup = true"), "{new}");
        assert_eq!(unregister(&new, "").unwrap(), "");

        let dump = dumped("runtimes.runc.options.SystemdCgroup = false");
        let later = super::register(&new, RUNTIME, "/a", Some(&dump)).unwrap();
        assert_eq!(later, new.replace("SystemdCgroup = true", "SystemdCgroup = false"));
    }

    #[test]
    fn what_an_import_has_overridden_is_a_fault() {
        let text = make_default(&register("", RUNTIME, "/a").unwrap(), RUNTIME).unwrap();
        let faults = |lines: &str| faults(&text, Ok(Some(dumped(lines)))).concat();
        let ours = "runtimes.agentvm.options.BinaryName = '/a'";
        assert_eq!(faults(&format!("default_runtime_name = 'agentvm'\n{ours}")), "");
        assert!(faults("runtimes.runc = {}").contains("replaces the CRI plugin's settings"));
        assert!(faults(&format!("default_runtime_name = 'runc'\n{ours}")).contains("makes runc"));
        let driver = format!("runtimes.runc.options.SystemdCgroup = true\n{ours}");
        assert!(faults(&driver).starts_with("agentvm has another cgroup driver"));
    }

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
