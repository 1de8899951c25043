//! Checks and identifies a guest kernel, or builds one from the copy of `kernel-config/` in this binary.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::config::Config;
use super::{find_program, installation, paths};
use crate::arch::boot;
use crate::jail::caller;

/// Each file's path within `kernel-config/`, and its contents.
const RECIPE: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/kernel_config.rs"));

pub const DEBIAN_SOURCE: &str = "/usr/src/linux-source-6.12.tar.xz";

/// What a kernel's file has before its release.
const BANNER: &[u8] = b"Linux version ";
/// The most that `uname` has room for.
const MAX_RELEASE_LEN: usize = 64;
const SCAN_CHUNK_LEN: usize = 256 << 10;

/// Programs that the build runs, each with its Debian package.
const TOOLS: [(&str, &str); 8] = [
    ("bash", "bash"),
    ("bc", "bc"),
    ("bison", "bison"),
    ("flex", "flex"),
    ("gcc", "gcc"),
    ("make", "make"),
    ("patch", "patch"),
    ("xz", "xz-utils"),
];

pub fn check(path: &Path) -> Result<()> {
    let name = path.display();
    let file =
        caller::open_trusted(path)?.with_context(|| format!("the kernel {name} is missing"))?;
    ensure!(
        boot::is_kernel(&file),
        "{name} is not an uncompressed kernel; name the {} that a build of Linux makes",
        boot::KERNEL_FORMAT
    );
    Ok(())
}

/// The Linux version, such as `6.12.122`, of the kernel that a new sandbox would boot.
///
/// It is read from that file and not fixed at compile time, since `setup` builds from whatever
/// source the host has, and the configuration may name any kernel.
pub fn base_version(explicit_config: Option<&Path>) -> Option<String> {
    let config = Config::read(&paths::find_config(explicit_config).ok()?).ok()?;
    let path = config.and_then(|config| config.kernel).unwrap_or_else(installation::kernel);
    let release = release(&path).ok()??;
    Some(release.chars().take_while(|&c| c.is_ascii_digit() || c == '.').collect())
}

/// What `uname -r` prints under this kernel. `None` if the file is missing or does not say.
pub fn release(path: &Path) -> Result<Option<String>> {
    let Some(file) = caller::open_trusted(path)? else { return Ok(None) };
    // Each read overlaps the next by enough to hold a whole release and the space after it.
    let mut chunk = vec![0; SCAN_CHUNK_LEN + BANNER.len() + MAX_RELEASE_LEN];
    for offset in (0..file.metadata()?.len()).step_by(SCAN_CHUNK_LEN) {
        let len =
            file.read_at(&mut chunk, offset).with_context(|| format!("read {}", path.display()))?;
        if let Some(release) = find_release(&chunk[..len]) {
            return Ok(Some(release.to_owned()));
        }
    }
    Ok(None)
}

fn find_release(bytes: &[u8]) -> Option<&str> {
    memchr::memmem::find_iter(bytes, BANNER).find_map(|at| {
        let rest = &bytes[at + BANNER.len()..];
        let len = rest.iter().take(MAX_RELEASE_LEN + 1).position(|it| !it.is_ascii_graphic())?;
        let is_release = rest[0].is_ascii_digit() && rest[len] == b' ';
        str::from_utf8(&rest[..len]).ok().filter(|_| is_release)
    })
}

pub fn build_folder(cache_dir: &Path) -> PathBuf {
    cache_dir.join("built-kernel")
}

/// Returns the new kernel's path. The build's own messages go to standard error.
pub fn build(cache_dir: &Path, source: &Path) -> Result<PathBuf> {
    check_prerequisites(source)?;
    run_recipe(cache_dir, source)
}

fn run_recipe(cache_dir: &Path, source: &Path) -> Result<PathBuf> {
    let folder = build_folder(cache_dir);
    let lock = DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(&folder)
        .and_then(|()| File::open(&folder))
        .with_context(|| format!("make {}", folder.display()))?;
    lock.lock()?;

    let recipe = folder.join("recipe");
    unpack_recipe(&recipe).with_context(|| format!("write {}", recipe.display()))?;
    let mut script = Command::new("bash");
    script.arg(recipe.join("build")).arg(&folder).arg(source);
    let output = script.stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    // The source tree takes over a gigabyte, and a user's next build will be of another source.
    for entry in fs::read_dir(&folder)?.flatten().filter(|entry| entry.path().is_dir()) {
        fs::remove_dir_all(entry.path())?;
    }
    let output = output.context("run bash")?;
    ensure!(
        output.status.success(),
        "the kernel did not build, for the reason above; correct that, or use `--kernel FILE`"
    );
    Ok(OsString::from_vec(output.stdout.trim_ascii_end().to_vec()).into())
}

fn check_prerequisites(source: &Path) -> Result<()> {
    let absent = TOOLS.into_iter().filter(|(program, _)| find_program(program).is_none());
    let mut packages: Vec<_> = absent.map(|(_, package)| package).collect();
    if !Path::new("/usr/include/gelf.h").exists() {
        packages.push("libelf-dev");
    }
    if !source.is_file() {
        ensure!(source == Path::new(DEBIAN_SOURCE), "the source {} is missing", source.display());
        packages.push("linux-source-6.12");
    }
    ensure!(
        packages.is_empty(),
        "to build the guest kernel, run `apt-get install {}`; or use `--kernel FILE`",
        packages.join(" ")
    );
    Ok(())
}

fn unpack_recipe(folder: &Path) -> std::io::Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    RECIPE.iter().try_for_each(|(name, contents)| {
        let path = folder.join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(path, contents)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recipe_is_the_checkouts() {
        let folder = tempfile::tempdir().unwrap();
        unpack_recipe(folder.path()).unwrap();
        let original = concat!(env!("CARGO_MANIFEST_DIR"), "/kernel-config");
        let diff = Command::new("diff").arg("-r").arg(folder.path()).arg(original).status();
        assert!(diff.unwrap().success());
    }

    #[test]
    fn a_failed_build_leaves_no_tree() {
        let cache = tempfile::tempdir().unwrap();
        let source = cache.path().join("linux.tar");
        fs::write(&source, "not an archive").unwrap();
        let error = run_recipe(cache.path(), &source).unwrap_err();
        assert!(error.to_string().contains("did not build"));
        let left = fs::read_dir(build_folder(cache.path())).unwrap();
        assert!(left.flatten().all(|entry| !entry.path().is_dir()));
    }

    #[test]
    fn the_release_is_found_wherever_a_read_ends() {
        let banner = b"Linux version %s (\0Linux version 6.12.7-agentvm (agentvm@agentvm)";
        let file = tempfile::NamedTempFile::new().unwrap();
        for start in SCAN_CHUNK_LEN - 50..SCAN_CHUNK_LEN + 100 {
            file.as_file().set_len(0).unwrap();
            file.as_file().write_all_at(banner, start as u64).unwrap();
            assert_eq!(release(file.path()).unwrap().as_deref(), Some("6.12.7-agentvm"));
        }
    }

    #[test]
    fn text_that_only_resembles_a_banner_is_not_a_release() {
        let too_long = format!("{} ", "6".repeat(MAX_RELEASE_LEN + 1));
        for text in ["", " ", "6.12", "6.12\ncommit: x ", "6\x1b[2J ", &too_long] {
            assert_eq!(find_release(&[BANNER, text.as_bytes()].concat()), None, "{text:?}");
        }
    }

    #[test]
    fn a_compressed_kernel_is_named_as_such() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "MZ and so on").unwrap();
        assert!(check(file.path()).unwrap_err().to_string().contains("not an uncompressed"));
    }
}
