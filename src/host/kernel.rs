//! Checks a guest kernel, or builds one from the copy of `kernel-config/` in this binary.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::find_program;
use crate::jail::caller;

/// Each file's path within `kernel-config/`, and its contents.
const RECIPE: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/kernel_config.rs"));

pub const DEBIAN_SOURCE: &str = "/usr/src/linux-source-6.12.tar.xz";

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
    let mut file =
        caller::open_trusted(path)?.with_context(|| format!("the kernel {name} is missing"))?;
    let mut magic = [0; 4];
    ensure!(
        file.read_exact(&mut magic).is_ok() && magic == *b"\x7fELF",
        "{name} is not an uncompressed kernel; name a vmlinux, not a vmlinuz or bzImage"
    );
    Ok(())
}

pub fn build_folder(cache_dir: &Path) -> PathBuf {
    cache_dir.join("built-kernel")
}

/// Returns the new kernel's path. The build's own messages go to standard error.
pub fn build(cache_dir: &Path, source: &Path) -> Result<PathBuf> {
    check_prerequisites(source)?;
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
        "the kernel did not build, for the reason above; mend that, or use `--kernel FILE`"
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
        assert!(build(cache.path(), &source).unwrap_err().to_string().contains("did not build"));
        let left = fs::read_dir(build_folder(cache.path())).unwrap();
        assert!(left.flatten().all(|entry| !entry.path().is_dir()));
    }

    #[test]
    fn a_compressed_kernel_is_named_as_such() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "MZ and so on").unwrap();
        assert!(check(file.path()).unwrap_err().to_string().contains("not a vmlinuz"));
    }
}
