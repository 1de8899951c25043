//! Finds the flags that Docker's daemon has now, or that systemd will give it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::drop_in::files_in;
use crate::host::{edit, paths};
use crate::jail::caller;

/// Texts that may hold the daemon's flags, each with its place as a message would name it.
#[derive(Default)]
pub struct Flags(Vec<(String, String)>);

/// A flag that the daemon gets.
#[derive(Debug, PartialEq)]
pub struct Flag<'a> {
    pub place: &'a str,
    pub value: &'a str,
}

impl Flags {
    /// `daemon` is the id of the running one.
    pub fn read(daemon: Option<u32>) -> Self {
        let mut flags = Self::of_unit(&unit_folders());
        let line = daemon.and_then(|pid| fs::read(format!("/proc/{pid}/cmdline")).ok());
        let line = line.map(|line| String::from_utf8_lossy(&line).into_owned());
        flags.0.extend(line.map(|line| ("the running daemon's command line".into(), line)));
        flags
    }

    /// `folders` are where systemd looks for units, the strongest first.
    fn of_unit(folders: &[PathBuf]) -> Self {
        let unit = folders.iter().map(|it| it.join("docker.service")).find(|unit| unit.exists());
        let drop_ins = folders.iter().rev().flat_map(|it| files_in(&it.join("docker.service.d")));
        let drop_ins: BTreeMap<_, _> = drop_ins
            .filter(|path| path.extension().is_some_and(|it| it == "conf"))
            .map(|path| (path.file_name().map(ToOwned::to_owned), path))
            .collect();
        let mut settings = Vec::<(String, PathBuf, String)>::new();
        for path in unit.into_iter().chain(drop_ins.into_values()) {
            for (key, value) in assignments(&path) {
                // An empty value takes back the earlier ones.
                settings.retain(|(earlier, ..)| !value.is_empty() || *earlier != key);
                settings.push((key, path.clone(), value));
            }
        }
        let mut flags = Self::default();
        for (key, path, value) in settings {
            match &*key {
                "ExecStart" | "Environment" => flags.0.push((path.display().to_string(), value)),
                "EnvironmentFile" => {
                    let file = value.trim_start_matches('-');
                    let values = assignments(Path::new(file)).into_iter();
                    flags.0.extend(values.map(|(_, value)| (file.to_owned(), value)));
                }
                _ => {}
            }
        }
        flags
    }

    pub fn find(&self, name: &str) -> Option<Flag<'_>> {
        self.0.iter().find_map(|(place, text)| {
            let words = text.split(|c: char| c.is_whitespace() || "\0=\"'".contains(c));
            let mut words = words.filter(|word| !word.is_empty()).skip_while(|&word| word != name);
            Some(Flag { place, value: words.nth(1)? })
        })
    }

    #[cfg(test)]
    pub fn of(text: &str) -> Self {
        Self(vec![("the unit".into(), text.into())])
    }
}

fn unit_folders() -> Vec<PathBuf> {
    if !caller::is_real_root() {
        return Vec::from_iter(paths::user_config_dir().map(|it| it.join("systemd/user")));
    }
    let prefixes = ["/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"];
    prefixes.map(|prefix| Path::new(prefix).join("systemd/system")).into()
}

/// The `KEY=VALUE` lines of a unit or of a file of variables.
fn assignments(path: &Path) -> Vec<(String, String)> {
    let text = edit::read_text(path).unwrap_or_default();
    let lines = text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
    let text = lines.collect::<Vec<_>>().join("\n").replace("\\\n", " ");
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLAG: &str = "--default-runtime";

    #[test]
    fn a_flag_is_found_in_each_spelling() {
        for text in ["dockerd\0--default-runtime\0crun\0", "OPTS=\"-D --default-runtime=crun\""] {
            assert_eq!(Flags::of(text).find(FLAG), Some(Flag { place: "the unit", value: "crun" }));
        }
        assert_eq!(Flags::of("dockerd --default-runtime-x=a --add-runtime b=c").find(FLAG), None);
    }

    #[test]
    fn a_unit_counts_as_systemd_puts_it_together() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name).display().to_string();
        let write = |name: &str, text: &str| {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(path(name), text).unwrap();
        };
        let place = || {
            let flags = Flags::of_unit(&[path("etc").into(), path("lib").into()]);
            flags.find(FLAG).map(|flag| flag.place.to_owned())
        };
        write("lib/docker.service", "ExecStart=dockerd \\\n# why\n  --default-runtime=a\n");
        assert_eq!(place(), Some(path("lib/docker.service")));

        let options = path("options");
        let drop_in = format!("ExecStart=\nExecStart=dockerd $OPTS\nEnvironmentFile=-{options}\n");
        write("etc/docker.service.d/own.conf", &drop_in);
        write("options", "#OPTS='--default-runtime b'\n");
        assert_eq!(place(), None);
        write("options", "OPTS='--default-runtime b'\n");
        assert_eq!(place(), Some(options));
    }
}
