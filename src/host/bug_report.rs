//! `agentvm doctor --report`: gathers what a bug report needs.
//!
//! The report is meant to be pasted in public. So it never copies the configuration's text: it
//! prints chosen settings, and only the number or kind of those that could hold something private.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use agentvm_sys::errors::one_line;
use anyhow::Result;

use super::backend::KvmStatus;
use super::config::Config;
use super::doctor::{self, Audience};
use super::report::{Report, say};
use super::{find_program, kernel, paths};
use crate::arch;
use crate::jail::caller;
use crate::jail::cgroup::Version;
use crate::plan::{self, BackendKind, Profile, Settings};
use crate::policy::SecretSource;
use crate::sandboxes::Sandbox;

/// Each of these prints its version without asking a daemon, which might not answer.
const ENGINE_PROGRAMS: [&str; 4] = ["docker", "dockerd", "podman", "containerd"];

/// Prints the report, and returns `doctor`'s exit code.
pub fn write(
    explicit_config: Option<&Path>,
    sandboxes: Result<Vec<Sandbox>>,
    out: &mut impl Report,
) -> Result<i32> {
    let config = paths::find_config(explicit_config).and_then(|file| Config::read(&file));
    let config = config.ok().flatten();
    let settings = |config: &Config| config.settings(config.backend.unwrap_or(BackendKind::Kvm));
    let settings = settings(&config.clone().unwrap_or_default()).ok();

    section(out, "Versions", versions(settings.as_ref()))?;
    section(out, "Host", host())?;
    let rows = config.zip(settings).map(|(config, settings)| configuration(&config, &settings));
    let unread = || vec![("config", "cannot be read; see the checks below".into())];
    section(out, "Configuration", rows.unwrap_or_else(unread))?;
    let rows = match sandboxes {
        Ok(all) if all.is_empty() => vec![("none", String::new())],
        Ok(all) => all.iter().map(|it| ("sandbox", describe_sandbox(it))).collect(),
        Err(error) => vec![("unknown", one_line(&error))],
    };
    section(out, "Sandboxes", rows)?;
    out.begin_section("Checks")?;
    doctor::run(explicit_config, Audience::Public, out)
}

/// A subject, and what the report says about it.
type Row = (&'static str, String);

fn section(out: &mut impl Report, heading: &'static str, rows: Vec<Row>) -> Result<()> {
    out.begin_section(heading)?;
    rows.into_iter().try_for_each(|(subject, text)| say(out, subject, text))
}

fn versions(settings: Option<&Settings>) -> Vec<Row> {
    let guest = settings.and_then(|it| kernel::release(&it.kernel).ok()?);
    let system = rustix::system::uname();
    let host = [system.release(), system.version()].map(|it| it.to_string_lossy()).join(" ");
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    let mut rows = vec![
        ("agentvm", format!("{} (spec {})", env!("CARGO_PKG_VERSION"), plan::OCI_VERSION)),
        ("guest", format!("Linux {}", guest.as_deref().unwrap_or("of an unknown version"))),
        ("host", format!("Linux {host}")),
        ("system", system.unwrap_or("unknown").trim_matches('"').into()),
    ];
    rows.extend(settings.map(|it| ("qemu", version_of(&it.qemu))));
    rows.extend(ENGINE_PROGRAMS.map(|name| (name, version_of(name.as_ref()))));
    rows
}

pub(super) fn version_of(program: &Path) -> String {
    let Some(program) = find_program(program) else { return "not installed".into() };
    let output = Command::new(program).arg("--version").stdin(Stdio::null()).output();
    let text = output.map(|it| String::from_utf8_lossy(&it.stdout).into_owned());
    text.unwrap_or_default().lines().next().unwrap_or("gives no version").into()
}

pub(super) fn host() -> Vec<Row> {
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_once(':'));
        value.map_or("unknown", |(_, value)| value.trim()).to_owned()
    };
    let cpus = std::thread::available_parallelism().map_or(0, usize::from);
    vec![
        (
            "cpu",
            format!(
                "{}; {cpus} available",
                arch::host::describe_cpu(|name| field("/proc/cpuinfo", name))
            ),
        ),
        ("memory", field("/proc/meminfo", "MemTotal")),
        ("kvm", KvmStatus::probe().explain().into()),
        ("cgroups", if Version::of_host() == Version::V2 { "v2" } else { "v1" }.into()),
        ("user", if caller::is_real_root() { "root" } else { "rootless" }.into()),
    ]
}

fn configuration(config: &Config, settings: &Settings) -> Vec<Row> {
    let memory = settings.default_memory_mib.map_or("unset".into(), |mib| format!("{mib}m"));
    let limits = format!(
        "max_vcpus {}, default_memory {memory}, snapshot_limit {}m",
        settings.max_vcpus, settings.snapshot_limit_mib
    );
    let mut rows = vec![
        ("backend", config.backend.map_or("unset".into(), |it| it.to_string())),
        ("kernel", settings.kernel.display().to_string()),
        ("qemu", settings.qemu.display().to_string()),
        ("cache_dir", settings.cache_dir.display().to_string()),
        ("data_dir", settings.data_dir.display().to_string()),
        ("templates", settings.templates.to_string()),
        ("limits", limits),
    ];
    let profiles = config.profiles.iter().flatten();
    rows.extend(profiles.map(|it| ("profile", describe_profile(&it))));
    rows
}

/// Rules are only counted, since one may name an internal host or have a token in its path.
fn describe_profile(
    Profile { name, policy, review, direct, hide, private, .. }: &Profile,
) -> String {
    let secrets = |is_from: fn(&SecretSource) -> bool| {
        policy.secrets.iter().filter(|it| is_from(&it.source)).count()
    };
    let counts = [
        ("allow", policy.rules.allow.iter().count()),
        ("deny", policy.rules.deny.iter().count()),
        ("dns", policy.dns.len()),
        ("no_proxy", policy.no_proxy.iter().count()),
        ("secrets from files", secrets(|it| matches!(it, SecretSource::File(_)))),
        ("secrets from commands", secrets(|it| matches!(it, SecretSource::Command { .. }))),
        ("secrets from variables", secrets(|it| matches!(it, SecretSource::Env(_)))),
        ("review", review.len()),
        ("direct", direct.len()),
        ("hide", hide.len()),
        ("private", private.len()),
    ];
    let flags = [
        ("lifetime", policy.lifetime.is_some()),
        ("ca_file", policy.ca_file.is_some()),
        ("proxy", policy.proxy.is_some()),
        ("proxy account", policy.proxy.as_ref().is_some_and(|it| it.authorization.is_some())),
        ("allow_engine_socket", policy.allow_engine_socket),
    ];
    let mut parts = vec![format!("{name}: mode {}", policy.mode)];
    parts
        .extend(counts.iter().filter(|it| it.1 > 0).map(|(key, count)| format!("{key} ({count})")));
    parts.extend(flags.iter().filter(|it| it.1).map(|(key, _)| format!("{key} (set)")));
    parts.join(", ")
}

fn describe_sandbox(Sandbox { container, engine, name, .. }: &Sandbox) -> String {
    let (settings, (memory_mib, vcpus)) =
        (&container.record.settings, container.record.guest_size());
    format!(
        "{name}: {}, engine {}, backend {}, {memory_mib} MiB, {vcpus} vCPUs, profile {}",
        container.status(),
        engine.unwrap_or("none"),
        settings.backend,
        settings.profile.as_ref().map_or("none", |it| &it.name),
    )
}
