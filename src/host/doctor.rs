//! `agentvm doctor`: checks the host, and says how to fix each finding.

use std::fs;
use std::path::Path;

use agentvm_sys::errors::one_line;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Access, access};

use super::backend::{EMULATOR_CAVEAT, KvmStatus};
use super::engines::proofs::{self, Proof};
use super::engines::{self, EngineConfig};
use super::report::{Report, Row, Verdict};
use super::{config, explain, kernel, paths, self_test};
use crate::jail::caller;
use crate::jail::cgroup::Version;
use crate::plan::{BackendKind, Settings};
use crate::{machine, snapshot};

/// The first with `mount_setattr`.
const OLDEST_LINUX: [u32; 2] = [5, 12];

/// Who will read the findings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    Owner,
    /// The readers of a bug report, to whom nothing of the configuration's text may be quoted.
    Public,
}

impl Audience {
    /// Leaves out of a public report a `text` that may quote the configuration.
    fn redact(self, text: String, summary: &str) -> String {
        match self {
            Self::Owner => text,
            Self::Public => format!("{summary}; `agentvm doctor` without --report says why"),
        }
    }
}

/// The result of a check that did not fail. One that fails returns an error instead.
enum Finding {
    Passed(String),
    /// Containers run, but less well than they could.
    Note(String),
}
use Finding::{Note, Passed};

/// Reports the findings, and counts the failures.
struct Checks<'a, R> {
    out: &'a mut R,
    faults: usize,
}

impl<R: Report> Checks<'_, R> {
    /// Returns whether the check passed.
    fn add(&mut self, subject: &str, finding: Result<Finding>) -> Result<bool> {
        let passed = finding.is_ok();
        let (verdict, text) = match finding {
            Ok(Passed(text)) => (Verdict::Ok, text),
            Ok(Note(text)) => (Verdict::Note, text),
            Err(error) => (Verdict::Fail, one_line(&error)),
        };
        self.faults += usize::from(!passed);
        self.out.add(Row { subject: subject.into(), verdict: Some(verdict), text })?;
        Ok(passed)
    }
}

/// Returns the exit code, which is 0 if containers can run.
pub fn run(
    explicit_config: Option<&Path>,
    audience: Audience,
    out: &mut impl Report,
) -> Result<i32> {
    let mut report = Checks { out, faults: 0 };
    report.add("linux", linux())?;
    report.add("cgroups", cgroups())?;
    match config::load(explicit_config) {
        Ok(settings) => {
            report.add(
                "config",
                Ok(Passed(paths::find_config(explicit_config)?.display().to_string())),
            )?;
            check_guest(&settings, &mut report)?;
        }
        Err(error) => {
            let text = audience.redact(one_line(&error), "the configuration cannot be used");
            report.add("config", Err(anyhow!(text)))?;
        }
    }
    let engines = EngineConfig::all()?;
    for engine in &engines {
        report.add(&engine.kind.to_string(), registration(engine))?;
    }
    let config = paths::find_config(explicit_config).and_then(|file| config::Config::read(&file));
    for profile in config.ok().flatten().unwrap_or_default().profiles.iter() {
        let profile = match profile {
            Ok(profile) => profile,
            Err(error) => {
                let text = audience.redact(one_line(&error), "a profile has a mistake");
                report.add("profile", Err(anyhow!(text)))?;
                continue;
            }
        };
        for obstacle in explain::obstacles(&profile.policy) {
            let obstacle = audience.redact(obstacle, "no container will start");
            report.add("profile", Ok(Note(format!("{}: {obstacle}", profile.name))))?;
        }
        for EngineConfig { kind, .. } in
            engines.iter().filter(|engine| !engine.knows(&profile.name))
        {
            let note = format!("{kind} does not know {}; run `agentvm setup`", profile.name);
            report.add("profile", Ok(Note(note)))?;
        }
    }
    // An engine's container would only fail for the same reason.
    let can_run = report.faults == 0;
    for engine in &engines {
        check_engine(engine, can_run, audience, &mut report)?;
    }
    if let Err(error) = engines::check_docker_client() {
        report.add("docker", Err(error))?;
    } else if engines.is_empty() {
        report.add(
            "engines",
            Ok(Note("install Docker or Podman, then run `agentvm setup`".into())),
        )?;
    }
    Ok(i32::from(report.faults > 0))
}

fn check_guest(settings: &Settings, report: &mut Checks<'_, impl Report>) -> Result<()> {
    let mut can_boot = report.add("kernel", guest_kernel(&settings.kernel))?;
    can_boot &= report.add("backend", backend(settings.backend))?;
    if settings.backend == BackendKind::Emulator {
        can_boot &= report.add("qemu", qemu(settings))?;
    }
    if let Err(error) = super::installation::check_apparmor() {
        can_boot = report.add("apparmor", Err(error))?;
    }
    let can_save = report.add("cache", cache(settings))?;
    if can_boot && report.add("boot", boot(settings))? && can_save {
        report.add("restore", restore(settings))?;
    }
    Ok(())
}

/// Checks that nothing keeps the engine's containers out of their VMs, if it knows agentvm.
fn check_engine(
    engine: &EngineConfig,
    can_run: bool,
    audience: Audience,
    report: &mut Checks<'_, impl Report>,
) -> Result<()> {
    let Ok(Some(program)) = engine.registered() else { return Ok(()) };
    for fault in engine.faults() {
        report.add(&engine.kind.to_string(), Err(anyhow!(fault)))?;
    }
    if !can_run {
        return Ok(());
    }
    proofs::run(engine, &program, |way: &str, proof| {
        let finding = match proof {
            Ok(Proof::InVm(release)) => Ok(Passed(format!("{way}: it ran on Linux {release}"))),
            Ok(Proof::NotTried(reason)) => Ok(Note(format!(
                "{way} was not tried: {}",
                audience.redact(reason, "it cannot be")
            ))),
            Err(error) => Err(anyhow!("{way}: {}", audience.redact(one_line(&error), "it failed"))),
        };
        report.add("isolation", finding).map(drop)
    })
}

fn linux() -> Result<Finding> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let [major, minor] = OLDEST_LINUX;
    ensure!(
        version_in(&release) >= Some(OLDEST_LINUX),
        "{release} is too old; upgrade the host to Linux {major}.{minor} or later"
    );
    Ok(Passed(release))
}

fn cgroups() -> Result<Finding> {
    let version = if Version::of_host() == Version::V2 { "v2" } else { "v1" };
    if caller::is_real_root() {
        let mounted =
            ["cgroup.procs", "cpu/tasks"].map(|file| Path::new("/sys/fs/cgroup").join(file));
        ensure!(
            mounted.iter().any(|file| access(file, Access::WRITE_OK).is_ok()),
            "none are writable; run `mount -t cgroup2 cgroup2 /sys/fs/cgroup`"
        );
        return Ok(Passed(version.into()));
    }
    let uid = caller::outer_uid();
    let own = format!("/sys/fs/cgroup/user.slice/user-{uid}.slice/user@{uid}.service");
    let delegated = fs::read_to_string(own + "/cgroup.controllers").unwrap_or_default();
    let mut lacking = vec!["cpu", "cpuset", "io"];
    lacking.retain(|name| !delegated.split_whitespace().any(|other| other == *name));
    if lacking.is_empty() {
        return Ok(Passed(version.into()));
    }
    Ok(Note(format!(
        "{version}; limits on {} are refused for this user; they need cgroup v2 and \
         `Delegate=yes` for systemd's user@.service",
        lacking.join(", ")
    )))
}

fn guest_kernel(path: &Path) -> Result<Finding> {
    ensure!(path.exists(), "{} is missing; run `agentvm setup`", path.display());
    kernel::check(path)?;
    let release = kernel::release(path)?.unwrap_or_else(|| "of an unknown version".into());
    Ok(Passed(format!("{} (Linux {release})", path.display())))
}

fn backend(backend: BackendKind) -> Result<Finding> {
    match (backend, KvmStatus::probe()) {
        (BackendKind::Kvm, KvmStatus::Usable) => Ok(Passed(backend.to_string())),
        (BackendKind::Kvm, kvm) => bail!("{}", kvm.explain()),
        (_, KvmStatus::Usable) => {
            Ok(Note(format!("emulator: {EMULATOR_CAVEAT}; run `agentvm setup --backend kvm`")))
        }
        (_, kvm) => Ok(Note(format!("emulator: {EMULATOR_CAVEAT}; {}", kvm.explain()))),
    }
}

fn qemu(settings: &Settings) -> Result<Finding> {
    let name = settings.qemu.display();
    Ok(match machine::can_save(settings)? {
        true => Passed(name.to_string()),
        false => Note(format!("{name} is old; for fast starts and snapshots, install QEMU 8.2")),
    })
}

fn cache(settings: &Settings) -> Result<Finding> {
    let name = settings.cache_dir.display();
    let damaged = snapshot::remove_damaged_templates(settings).map_err(|error| {
        anyhow!("cannot use {name}: {}; set cache_dir to another folder", one_line(&error))
    })?;
    Ok(match damaged {
        0 => Passed(name.to_string()),
        _ => Note(format!("{name}: removed damaged templates ({damaged}), which will be rebuilt")),
    })
}

fn boot(settings: &Settings) -> Result<Finding> {
    match self_test::boot(settings) {
        Ok(()) => Ok(Passed("a guest booted and answered".into())),
        Err(error) => {
            bail!("{}; try another kernel or backend with `agentvm setup`", one_line(&error))
        }
    }
}

fn restore(settings: &Settings) -> Result<Finding> {
    match self_test::restore(settings) {
        Ok(true) => Ok(Passed("a guest was restored from a template and answered".into())),
        Ok(false) if settings.templates => {
            Ok(Note("this backend cannot restore a guest, so every start boots".into()))
        }
        Ok(false) => Ok(Note("every start boots; for fast starts, set `templates = true`".into())),
        Err(error) => bail!("{}; {}", one_line(&error), self_test::RESTORE_ADVICE),
    }
}

fn registration(engine: &EngineConfig) -> Result<Finding> {
    let file = engine.file.display();
    let Some(program) = engine.registered()? else {
        return Ok(Note(format!("agentvm is not in {file}; run `agentvm setup`")));
    };
    // Docker takes a bare name too.
    let name = program.display();
    super::find_program(&program)
        .with_context(|| format!("{file} names {name}, which is missing; run `agentvm setup`"))?;
    if engine.other_copy().is_some() {
        return Ok(Note(format!(
            "{file} names another copy, {name}; to use this one, run `agentvm setup`"
        )));
    }
    if let Some(former) =
        engine.former_file().filter(|_| matches!(engine.plan_former_undo(), Ok(Some(_))))
    {
        return Ok(Note(format!(
            "registered in {}, which can hide Podman's other files; run `agentvm setup`",
            former.display()
        )));
    }
    Ok(Passed(match engine.file.exists() {
        true => format!("registered in {file}"),
        false => "registered for all users".into(),
    }))
}

/// The first two numbers in `text`.
fn version_in(text: &str) -> Option<[u32; 2]> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
    Some([numbers.next()?, numbers.next()?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        assert!(version_in("10.0.2") > Some(OLDEST_LINUX));
        assert!(version_in("5.4.0-216-generic") < Some(OLDEST_LINUX));
        assert_eq!(version_in("none"), None);
    }
}
