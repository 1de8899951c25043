//! Reads the files that configure Podman, and finds what in them would keep a container out of its VM.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;
use toml_edit::Item;

use super::drop_in::{Layer, files_in};
use super::podman::{DEFAULT, PLATFORMS, RUNTIMES, WASM_PLATFORMS};
use super::runtime_name::is_ours;
use crate::host::{find_program, paths};
use crate::jail::caller;

const VENDOR_FOLDER: &str = "/usr/share/containers";
const SYSTEM_FOLDER: &str = "/etc/containers";
const MAIN: &str = "containers.conf";

/// The file that `$CONTAINERS_CONF` names. Podman then reads no drop-in.
pub fn sole_file() -> Option<PathBuf> {
    paths::variable("CONTAINERS_CONF")
}

/// This user's `containers.conf`, which earlier releases edited.
pub fn main_file() -> Result<PathBuf> {
    match caller::is_real_root() {
        true => Ok(Path::new(SYSTEM_FOLDER).join(MAIN)),
        false => Ok(paths::user_config_dir()?.join("containers").join(MAIN)),
    }
}

/// The name sorts late, so that it wins. Podman 6 reads only one drop-in of each name, so a user's
/// must not have the name of root's.
pub fn drop_in_file() -> Result<PathBuf> {
    let name = if caller::is_real_root() { "zz-agentvm.conf" } else { "zz-agentvm.user.conf" };
    Ok(main_file()?.with_extension("conf.d").join(name))
}

/// The files that an edit of `main` took its lists from, the weakest first.
pub fn below_main_file(main: &Path) -> Vec<Layer> {
    let paths = [VENDOR_FOLDER, SYSTEM_FOLDER].map(|folder| Path::new(folder).join(MAIN));
    let paths = paths.into_iter().filter(|path| path != main && sole_file().is_none());
    paths.filter_map(Layer::read).collect()
}

/// Every file that some version of Podman reads for this user, in Podman 5's order: the weakest first.
pub fn all() -> Vec<Layer> {
    let mut files = Vec::from_iter(sole_file());
    if files.is_empty() {
        let is_root = caller::is_real_root();
        let by_kind = if is_root { "containers.rootful.conf" } else { "containers.rootless.conf" };
        for folder in [VENDOR_FOLDER, SYSTEM_FOLDER].map(Path::new) {
            files.extend(with_drop_ins(folder.join(MAIN)));
            files.extend(with_drop_ins(folder.join(by_kind)));
            files.extend(drop_ins(&folder.join(format!("{by_kind}.d/{}", caller::outer_uid()))));
        }
        let own = paths::user_config_dir().map(|folder| folder.join("containers").join(MAIN));
        files.extend(own.into_iter().flat_map(with_drop_ins));
    }
    files.extend(paths::variable("CONTAINERS_CONF_OVERRIDE"));
    files.into_iter().filter_map(Layer::read).collect()
}

fn with_drop_ins(file: PathBuf) -> Vec<PathBuf> {
    let drop_ins = drop_ins(&file.with_extension("conf.d"));
    [file].into_iter().chain(drop_ins).collect()
}

fn drop_ins(folder: &Path) -> Vec<PathBuf> {
    let is_read = |path: &PathBuf| path.extension().is_some_and(|it| it == "conf");
    files_in(folder).into_iter().filter(is_read).collect()
}

/// The socket of `podman system service`, if there is one.
pub fn socket() -> Option<PathBuf> {
    let folder = match caller::is_real_root() {
        true => "/run".into(),
        false => PathBuf::from(env::var_os("XDG_RUNTIME_DIR")?),
    };
    Some(folder.join("podman/podman.sock")).filter(|socket| socket.exists())
}

fn default_of(layer: &Layer) -> Option<&str> {
    layer.get(&DEFAULT)?.as_str()
}

/// Whether one of the files makes agentvm the default, even if another overrides it.
pub fn wants_default(layers: &[Layer]) -> bool {
    layers.iter().filter_map(default_of).any(is_ours)
}

pub fn faults(layers: &[Layer], socket: Option<&Path>) -> Vec<String> {
    let mut faults = Vec::from_iter(rival_default(layers));
    faults.extend(platform_runtimes(layers));
    if let Some(socket) = socket.filter(|_| !wants_default(layers)) {
        faults.push(format!(
            "Compose and other Docker clients of {} get no VM, since it ignores the runtime that \
             they ask for; run `agentvm setup --default`, or turn podman.socket off",
            socket.display()
        ));
    }
    faults
}

fn rival_default(layers: &[Layer]) -> Option<String> {
    let ours = layers.iter().rposition(|layer| default_of(layer).is_some_and(is_ours))?;
    // Podman 6 sorts the drop-ins by name, whichever folder they are in.
    let name_of_drop_in = |layer: &Layer| {
        let is_main = layer.path.ends_with(MAIN);
        layer.path.file_name().filter(|_| !is_main).map(ToOwned::to_owned)
    };
    let wins = |index: usize| {
        index > ours || name_of_drop_in(&layers[index]) > name_of_drop_in(&layers[ours])
    };
    (0..layers.len()).rev().filter(|&index| wins(index)).find_map(|index| {
        let name = default_of(&layers[index]).filter(|name| !is_ours(name))?;
        let file = layers[index].path.display();
        Some(format!("{file} makes {name} the default in agentvm's place; remove its `runtime`"))
    })
}

/// An image chooses its own platform, and the runtime for that overrides `--runtime`.
fn platform_runtimes(layers: &[Layer]) -> Option<String> {
    let built_in = WASM_PLATFORMS.map(|platform| (platform, ("crun-wasm", None)));
    let mut runtimes = BTreeMap::from(built_in);
    for layer in layers {
        for (platform, name) in layer.entries(&PLATFORMS) {
            runtimes.insert(platform, (name.as_str().unwrap_or_default(), Some(&layer.path)));
        }
    }
    let (platform, (name, file)) =
        runtimes.into_iter().find(|(_, (name, _))| is_installed(name, layers))?;
    let fix = match file {
        Some(file) => format!("remove that platform from {}", file.display()),
        None => "run `agentvm setup`".into(),
    };
    Some(format!("an image for {platform} runs under {name}, whatever --runtime says; {fix}"))
}

fn is_installed(runtime: &str, layers: &[Layer]) -> bool {
    let listed = layers.iter().rev().find_map(|layer| layer.get(&RUNTIMES)?.get(runtime));
    let listed = listed.and_then(Item::as_array).into_iter().flatten().filter_map(|it| it.as_str());
    listed.chain([runtime]).any(|program| find_program(program).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: &str = "/etc/containers/containers.conf.d/zz-agentvm.conf";
    /// As on a host with no runtime for wasm, whatever this one has.
    const NO_WASM: &str = "[engine.platform_to_oci_runtime]\n\
                           'wasi/wasm' = '-'\n'wasi/wasm32' = '-'\n'wasi/wasm64' = '-'\n";

    fn faults_of(files: &[(&str, &str)], socket: Option<&str>) -> Vec<String> {
        let layers: Vec<_> = files.iter().map(|(path, text)| Layer::of(path, text)).collect();
        faults(&layers, socket.map(Path::new))
    }

    #[test]
    fn a_file_that_any_podman_reads_later_beats_our_default() {
        let ours = format!("engine.runtime = 'agentvm'\n{NO_WASM}");
        let (ours, crun) = ((OURS, &*ours), "engine.runtime = 'crun'");
        for earlier in
            ["/etc/containers/containers.conf", "/etc/containers/containers.conf.d/9.conf"]
        {
            assert_eq!(faults_of(&[(earlier, crun), ours], None), [""; 0]);
        }
        let (users, vendors) = ("/home/containers.conf", "/usr/containers.conf.d/zzz.conf");
        for (files, rival) in [([ours, (users, crun)], users), ([(vendors, crun), ours], vendors)] {
            assert!(faults_of(&files, None)[0].starts_with(&format!("{rival} makes crun")));
        }
        assert_eq!(faults_of(&[(OURS, NO_WASM), (users, crun)], None), [""; 0]);
    }

    #[test]
    fn an_installed_runtime_for_a_platform_is_a_fault() {
        let wasm = ("/a.conf", "engine.runtimes.crun-wasm = ['/absent', '/bin/sh']");
        let fault = &faults_of(&[wasm], None)[0];
        assert!(fault.contains("wasi/wasm runs under crun-wasm") && fault.ends_with("setup`"));
        assert_eq!(faults_of(&[wasm, (OURS, NO_WASM)], None), [""; 0]);

        let mapped = |name| format!("engine.platform_to_oci_runtime.'linux/arm' = '{name}'");
        let with = |name| faults_of(&[("/b.conf", &mapped(name)), (OURS, NO_WASM)], None);
        assert!(with("sh")[0].ends_with("remove that platform from /b.conf"));
        assert_eq!(with("no-such-runtime"), [""; 0]);
    }

    #[test]
    fn the_socket_is_a_fault_unless_we_are_the_default() {
        assert!(faults_of(&[(OURS, NO_WASM)], Some("/s"))[0].contains("clients of /s get no VM"));
        let default = format!("engine.runtime = 'agentvm-ci'\n{NO_WASM}");
        assert_eq!(faults_of(&[(OURS, &default)], Some("/s")), [""; 0]);
    }
}
