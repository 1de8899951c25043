//! Prepares what the binary embeds: guest-init as a static program, and the kernel's recipe.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    build_guest_init(&out_dir);
    list_kernel_config(&out_dir);
}

fn build_guest_init(out_dir: &Path) {
    for input in ["guest-init", "protocol", "sys", "Cargo.lock", "Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // OUT_DIR is PROFILE/build/PACKAGE/out. Beside PROFILE, one build serves every profile.
    let target_dir = out_dir.ancestors().nth(4).expect("OUT_DIR is nested").join("guest-init");

    // What the caller chose for the host (lints, sanitizers, a CPU) is wrong for the guest. But a
    // path that it keeps out of the binary must stay out of this part too.
    let inherited = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let mut flags = vec!["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];
    flags.extend(inherited.split('\x1f').filter(|flag| flag.starts_with("--remap-path-prefix=")));

    let architecture = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo sets the architecture");
    let target = format!("{architecture}-unknown-linux-gnu");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--locked", "--package=guest-init", "--profile=guest"])
        .args(["--target", &target])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WRAPPER")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("run cargo");
    assert!(status.success(), "guest-init did not build");

    let program = target_dir.join(target).join("guest/guest-init");
    println!("cargo::rustc-env=GUEST_INIT={}", program.display());
}

/// Writes a slice of the name and contents of each file, from which `setup` can build a kernel.
fn list_kernel_config(out_dir: &Path) {
    println!("cargo::rerun-if-changed=kernel-config");
    let root = fs::canonicalize("kernel-config").expect("find kernel-config");
    let (mut folders, mut rows) = (vec![root.clone()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).expect("list kernel-config") {
            let path = entry.expect("list kernel-config").path();
            if path.is_dir() {
                folders.push(path);
            } else {
                let name = path.strip_prefix(&root).expect("it lies below the root");
                rows.push(format!("({name:?}, include_bytes!({path:?}))"));
            }
        }
    }
    rows.sort();
    fs::write(out_dir.join("kernel_config.rs"), format!("&[{}]", rows.join(",\n")))
        .expect("write to OUT_DIR");
}
