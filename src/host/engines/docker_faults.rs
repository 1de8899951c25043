//! Finds what would keep Docker from using our `daemon.json`, or break if agentvm were its default.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::docker;
use super::dockerd_flags::{Flag, Flags};
use super::drop_in::files_in;
use crate::host::{edit, paths};
use crate::jail::caller;

/// `settings` are those of `file`.
pub fn find(file: &Path, settings: &Value, flags: &Flags, is_default: bool) -> Vec<String> {
    let mut faults = Vec::new();
    let is_elsewhere = |other: &Path| {
        other.is_absolute()
            && other != file
            && other.canonicalize().ok() != file.canonicalize().ok()
    };
    if let Some(Flag { place, value }) = flags.find("--config-file")
        && is_elsewhere(Path::new(value))
    {
        let file = file.display();
        faults.push(format!("{place} has Docker read {value} instead; make {file} a link to that"));
    }
    if is_default {
        faults.extend(against_default(settings, flags));
    }
    faults
}

/// Why agentvm cannot be the default.
pub fn against_default(settings: &Value, flags: &Flags) -> Option<String> {
    if let Some(Flag { place, .. }) = flags.find("--default-runtime") {
        return Some(format!(
            "{place} has --default-runtime, and Docker does not start if daemon.json sets it too; \
             remove that flag, and restart Docker"
        ));
    }
    let plugin = enabled_plugins(&data_root(settings, flags)?).next()?;
    Some(format!(
        "Docker runs its plugin {plugin} under the default runtime, and a plugin needs the host's \
         kernel; run `docker plugin disable {plugin}`, or leave runc as the default"
    ))
}

fn data_root(settings: &Value, flags: &Flags) -> Option<PathBuf> {
    match settings["data-root"].as_str().or(flags.find("--data-root").map(|flag| flag.value)) {
        Some(folder) => Some(folder.into()),
        None if caller::is_real_root() => Some("/var/lib/docker".into()),
        None => Some(paths::user_dir("XDG_DATA_HOME", ".local/share").ok()?.join("docker")),
    }
}

/// From the daemon's files, since it need not be running.
fn enabled_plugins(data_root: &Path) -> impl Iterator<Item = String> {
    files_in(&data_root.join("plugins")).into_iter().filter_map(|folder| {
        let file = docker::parse(&edit::read_text(&folder.join("config.json")).ok()?).ok()?;
        let plugin = &file["plugin"];
        plugin["Name"].as_str().filter(|_| plugin["Enabled"] == true).map(str::to_owned)
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_flag_or_an_enabled_plugin_stands_against_the_default() {
        let root = tempfile::tempdir().unwrap();
        let (file, settings) = (Path::new("/daemon.json"), json!({"data-root": root.path()}));
        let faults = |flags, is_default| find(file, &settings, &Flags::of(flags), is_default);
        assert!(faults("--default-runtime crun", true)[0].starts_with("the unit has --default"));
        assert!(faults("--default-runtime crun", false).is_empty());

        fs::create_dir_all(root.path().join("plugins/f00")).unwrap();
        for is_enabled in [false, true] {
            let plugin = json!({"plugin": {"Name": "sshfs:latest", "Enabled": is_enabled}});
            fs::write(root.path().join("plugins/f00/config.json"), plugin.to_string()).unwrap();
            assert_eq!(faults("", true).concat().contains("disable sshfs:latest"), is_enabled);
        }
        assert!(faults("", false).is_empty());
    }

    #[test]
    fn a_daemon_with_another_file_is_a_fault() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let faults = |other: &str| {
            find(file.path(), &Value::Null, &Flags::of(&format!("--config-file={other}")), false)
        };
        assert!(faults("/other.json")[0].contains("read /other.json instead"));
        assert!(faults(file.path().to_str().unwrap()).is_empty() && faults("$FILE").is_empty());
    }
}
