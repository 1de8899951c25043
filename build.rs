//! Builds guest-init as a static program, for the binary to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const GUEST_TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for input in ["guest-init", "protocol", "sys", "Cargo.lock", "Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // OUT_DIR is PROFILE/build/PACKAGE/out. Beside PROFILE, one build serves every profile.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let target_dir = out_dir.ancestors().nth(4).expect("OUT_DIR is nested").join("guest-init");

    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--locked", "--package=guest-init", "--profile=guest"])
        .args(["--target", GUEST_TARGET])
        .arg("--target-dir")
        .arg(&target_dir)
        // What the caller chose for the host (lints, sanitizers, a CPU) is wrong for the guest.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WRAPPER")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("run cargo");
    assert!(status.success(), "guest-init did not build");

    let program = target_dir.join(GUEST_TARGET).join("guest/guest-init");
    println!("cargo::rustc-env=GUEST_INIT={}", program.display());
}
