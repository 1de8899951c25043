//! Writes the drop-in that gives CRI-O our runtimes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use toml_edit::{Item, Value};

use super::drop_in::{self, HEADING, Layer, Runtimes};
use super::runtime_name::is_ours;
use crate::host::toml::{self, TomlEditor};
use crate::jail::caller;

const MAIN_FILE: &str = "/etc/crio/crio.conf";
/// CRI-O reads every file here, whatever its name, so no backup may be left in it.
const FOLDER: &str = "/etc/crio/crio.conf.d";
const NAME: &str = "zz-agentvm.conf";
const SECTION: [&str; 2] = ["crio", "runtime"];
const RUNTIMES: [&str; 3] = ["crio", "runtime", "runtimes"];
const DEFAULT: [&str; 3] = ["crio", "runtime", "default_runtime"];
/// CRI-O's packages keep conmon off the `PATH`, and it does not start if a runtime cannot find it.
const MONITOR_KEYS: [&str; 4] =
    ["monitor_path", "monitor_cgroup", "monitor_exec_cgroup", "monitor_env"];

pub fn locate() -> Option<(&'static str, PathBuf)> {
    caller::is_real_root().then(|| ("crio", Path::new(FOLDER).join(NAME)))
}

/// CRI-O's files, the weakest first.
pub fn layers() -> Vec<Layer> {
    let paths = [MAIN_FILE.into()].into_iter().chain(drop_in::files_in(Path::new(FOLDER)));
    paths.filter_map(Layer::read).collect()
}

/// What our drop-in registers now.
pub fn registered(layers: &[Layer]) -> Runtimes {
    let Some(ours) = layers.iter().find(|layer| layer.path.ends_with(NAME)) else {
        return Runtimes::default();
    };
    let program = |(name, handler): (&str, &Item)| {
        Some((name.to_owned(), handler.get("runtime_path")?.as_str()?.to_owned()))
    };
    Runtimes {
        programs: ours.entries(&RUNTIMES).filter_map(program).collect(),
        default: ours.get(&DEFAULT).and_then(Item::as_str).map(str::to_owned),
    }
}

pub fn drop_in(runtimes: &Runtimes, layers: &[Layer]) -> Result<String> {
    let mut editor = TomlEditor::parse(HEADING)?;
    if let Some(default) = &runtimes.default {
        toml::set(toml::table(editor.root(), &SECTION)?, DEFAULT[2], default);
    }
    for (name, program) in &runtimes.programs {
        let handler = toml::table(editor.root(), &[&RUNTIMES[..], &[name]].concat())?;
        toml::set(handler, "runtime_path", program);
        toml::set(handler, "runtime_type", "oci");
        toml::set(handler, "runtime_root", "/run/agentvm");
        toml::set(handler, "privileged_without_host_devices", true);
        for (key, value) in monitor_settings(layers) {
            toml::set(handler, key, value.decorated(" ", ""));
        }
    }
    Ok(editor.text())
}

/// Those of another runtime that conmon watches, and of the default one if that is such.
fn monitor_settings(layers: &[Layer]) -> Vec<(&'static str, Value)> {
    let mut defaults = layers.iter().rev().filter_map(|layer| layer.get(&DEFAULT)?.as_str());
    let default = defaults.find(|name| !is_ours(name));
    let uses_conmon = |handler: &Item| {
        matches!(handler.get("runtime_type").and_then(Item::as_str), None | Some("" | "oci"))
    };
    let handlers = layers.iter().flat_map(|layer| layer.entries(&RUNTIMES));
    let model = handlers
        .filter(|(name, it)| !is_ours(name) && uses_conmon(it) && it.get(MONITOR_KEYS[0]).is_some())
        .max_by_key(|&(name, _)| Some(name) == default);
    let setting = |key| Some((key, model?.1.get(key)?.as_value()?.clone()));
    MONITOR_KEYS.into_iter().filter_map(setting).collect()
}

pub fn faults(layers: &[Layer]) -> Vec<String> {
    let last = layers.iter().rev().find_map(|layer| Some((layer, layer.get(&DEFAULT)?.as_str()?)));
    let rival = last.filter(|(_, name)| !is_ours(name) && registered(layers).default.is_some());
    let describe = |(layer, name): (&Layer, &str)| {
        let file = layer.path.display();
        format!("{file} makes {name} the default in agentvm's place; remove its `default_runtime`")
    };
    rival.map(describe).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACKAGED: &str = r#"[crio.runtime]
default_runtime = "crun"
[crio.runtime.runtimes.crun]
monitor_path = "/usr/libexec/crio/conmon" # bundled
monitor_cgroup = "pod"
[crio.runtime.runtimes.runc]
monitor_path = "/elsewhere"
[crio.runtime.runtimes.rust]
runtime_type = "pod"
monitor_path = "/usr/libexec/crio/conmonrs"
"#;

    fn with_default() -> Runtimes {
        let programs = [("agentvm".into(), "/a".into())].into();
        Runtimes { programs, default: Some("agentvm".into()) }
    }

    #[test]
    fn a_handler_gets_the_monitor_of_the_default_one() {
        let mut layers = vec![Layer::of("10-crio.conf", PACKAGED)];
        let text = drop_in(&with_default(), &layers).unwrap();
        let expected = r#"[crio.runtime]
default_runtime = "agentvm"

[crio.runtime.runtimes.agentvm]
runtime_path = "/a"
runtime_type = "oci"
runtime_root = "/run/agentvm"
privileged_without_host_devices = true
monitor_path = "/usr/libexec/crio/conmon"
monitor_cgroup = "pod"
"#;
        assert_eq!(text, format!("{HEADING}{expected}"));
        layers.push(Layer::of(NAME, &text));
        assert_eq!(registered(&layers), with_default());
        assert_eq!(drop_in(&with_default(), &layers).unwrap(), text);
    }

    #[test]
    fn only_a_later_default_is_a_fault() {
        let ours = Layer::of(NAME, &drop_in(&with_default(), &[]).unwrap());
        let mut layers = vec![Layer::of("10-crio.conf", PACKAGED), ours];
        assert!(faults(&layers).is_empty());
        layers.push(Layer::of("zzz.conf", PACKAGED));
        assert!(faults(&layers)[0].starts_with("zzz.conf makes crun the default"));
        layers.remove(1);
        assert!(faults(&layers).is_empty());
    }
}
