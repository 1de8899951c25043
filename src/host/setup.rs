//! `agentvm setup`: gets a kernel, chooses a backend, tests both, and registers with the engines.

use std::fmt::Display;
use std::path::{Path, PathBuf, absolute};
use std::{env, fs};

use agentvm_sys::errors::one_line;
use anyhow::{Context, Result, anyhow, bail};

use super::backend::{self, EMULATOR_CAVEAT, KvmStatus};
use super::config::{self, Config};
use super::edit::Edit;
use super::engines::{
    self, EngineConfig, EngineKind, Registration, RuntimeName, buildkit, nerdctl,
};
use super::report::{Report, say};
use super::toml::{self, TomlEditor};
use super::{explain, find_program, kernel, paths, self_test};
use crate::plan::{BackendKind, Settings};

/// The options that the user gave to `agentvm setup`.
pub struct Choices<'a> {
    pub config: Option<&'a Path>,
    pub backend: Option<BackendKind>,
    pub kernel: Option<&'a Path>,
    pub kernel_source: Option<&'a Path>,
    pub register: bool,
    pub make_default: bool,
    /// That of the default runtime.
    pub profile: Option<&'a str>,
    pub is_dry_run: bool,
}

pub fn run(choices: &Choices<'_>, out: &mut impl Report) -> Result<()> {
    let file = paths::config_destination(choices.config)?;
    // A user's first setup starts from the system's file, which the user's own will hide.
    let old = Config::read(&paths::find_config(choices.config)?)?.unwrap_or_default();
    let profiles = Config::read(&file)?.unwrap_or_default().profiles.all();
    let profiles = profiles.with_context(|| file.display().to_string())?;
    let program = env::current_exe().context("find agentvm's own path")?;
    let elsewhere = paths::own_config().ok().is_none_or(|usual| usual != file);
    let registration = Registration {
        program: &program,
        config: elsewhere.then_some(&file),
        profiles: profiles.iter().map(|profile| &*profile.name).collect(),
        scripts: scripts_beside(&file),
        default: choices.make_default.then_some(RuntimeName(choices.profile)),
    };
    if let Some(name) = choices.profile.filter(|name| !registration.profiles.contains(name)) {
        bail!("{} has no profile {name:?}; `agentvm policy list` names them", file.display());
    }
    let engines = if choices.register { EngineConfig::all()? } else { Vec::new() };
    // Whatever can be seen to be wrong is reported before minutes go into a kernel.
    for engine in &engines {
        engine.plan(&registration).and_then(|_| engine.plan_former_undo())?;
    }
    let has_nerdctl = choices.register && find_program("nerdctl").is_some();
    let links = if has_nerdctl { missing_links(&registration)? } else { Vec::new() };

    let settings = choose_guest(choices, &old, out)?;
    let mut writer = ConfigWriter { out, is_dry_run: choices.is_dry_run };
    writer.apply("config", &file, Edit::plan(&file, |text| record(text, &settings))?)?;
    for engine in &engines {
        writer.register(engine, &registration)?;
    }
    writer.link_scripts(&links, &registration)?;
    if choices.is_dry_run {
        return Ok(());
    }
    for engine in &engines {
        engine
            .faults()
            .iter()
            .try_for_each(|it| say(out, "warning", format_args!("{}: {it}", engine.kind)))?;
    }
    for &profile in registration.profiles.iter().filter(|_| !engines.is_empty()) {
        say(out, "profile", format_args!("--runtime={}", RuntimeName(Some(profile))))?;
    }
    for profile in &profiles {
        for obstacle in explain::obstacles(&profile.policy) {
            say(out, "profile", format_args!("{}: {obstacle}", profile.name))?;
        }
    }
    if choices.register
        && let Err(error) = engines::check_docker_client()
    {
        return say(out, "warning", one_line(&error));
    }
    let flag = if choices.make_default { "" } else { " --runtime=agentvm" };
    match engines.first().map(|engine| engine.kind) {
        Some(EngineKind::Containerd | EngineKind::Crio) => {
            say(out, "try", "a RuntimeClass whose handler is agentvm")
        }
        Some(engine) => say(out, "try", format_args!("{engine} run --rm{flag} IMAGE uname -r")),
        None if choices.register => {
            say(out, "engines", "install Docker or Podman, then run this again")
        }
        None => Ok(()),
    }
}

/// The options that the user gave to `agentvm setup --undo`.
pub struct UndoChoices<'a> {
    pub config: Option<&'a Path>,
    /// Leaves alone what another copy of agentvm has registered.
    pub only_this_copy: bool,
    pub is_dry_run: bool,
}

/// Takes agentvm out of the engines' files. Its own configuration and data stay.
///
/// One engine's broken file does not hold up the others, since the program may be about to go.
pub fn undo(choices: &UndoChoices<'_>, out: &mut impl Report) -> Result<()> {
    let mut writer = ConfigWriter { out, is_dry_run: choices.is_dry_run };
    let (mut outcome, mut is_shared) = (Ok(()), false);
    for engine in EngineConfig::all()? {
        if let Some(other) = engine.other_copy().filter(|_| choices.only_this_copy) {
            say(writer.out, engine.kind, format_args!("goes on using {}", other.display()))?;
            is_shared = true;
        } else {
            outcome = outcome.and(writer.unregister(&engine));
        }
    }
    if is_shared { outcome } else { outcome.and(remove_extras(choices.config, &mut writer)) }
}

/// Removes what `setup` has added beside the engines' files.
fn remove_extras(config: Option<&Path>, writer: &mut ConfigWriter<'_, impl Report>) -> Result<()> {
    let is_dry_run = writer.is_dry_run;
    writer.change_buildkit(None)?;
    let scripts = scripts_beside(&paths::config_destination(config)?);
    for link in nerdctl::links(&nerdctl::folder()?, &scripts) {
        if !is_dry_run {
            fs::remove_file(&link).with_context(|| format!("remove {}", link.display()))?;
        }
        let verb = if is_dry_run { "would remove" } else { "removed" };
        say(writer.out, "nerdctl", format_args!("{verb} {}", link.display()))?;
    }
    if is_dry_run { Ok(()) } else { engines::remove_scripts(&scripts) }
}

/// The links that nerdctl lacks, each with the script that it is to lead to.
fn missing_links(registration: &Registration<'_>) -> Result<Vec<(PathBuf, PathBuf)>> {
    let mut links = Vec::new();
    for runtime in registration.profiles.iter().map(|&profile| RuntimeName(Some(profile))) {
        let (link, script) =
            (nerdctl::folder()?.join(runtime.to_string()), registration.program_for(runtime));
        if nerdctl::is_missing(&link, &script)? {
            links.push((link, script));
        }
    }
    Ok(links)
}

fn scripts_beside(config: &Path) -> PathBuf {
    config.with_file_name("runtimes")
}

/// Settings that have been seen to work, unless this is a dry run.
fn choose_guest(choices: &Choices<'_>, old: &Config, out: &mut impl Report) -> Result<Settings> {
    let (backend, reason) = backend::choose(choices.backend, old.backend, KvmStatus::probe())?;
    say(out, "backend", format_args!("{backend}: {reason}"))?;
    let mut settings = old.settings(backend)?;
    if backend == BackendKind::Emulator {
        say(out, "", EMULATOR_CAVEAT)?;
        settings.qemu = find_qemu(&settings.qemu)?;
    }
    settings.kernel = get_kernel(choices, &settings, out)?;
    say(out, "kernel", settings.kernel.display())?;
    if choices.is_dry_run {
        return Ok(settings);
    }
    self_test::boot(&settings).context("the guest did not boot, so nothing was changed")?;
    say(out, "boot", "a guest booted and answered")?;
    let restored = self_test::restore(&settings)
        .map_err(|error| anyhow!("{}; {}", one_line(&error), self_test::RESTORE_ADVICE))?;
    if restored {
        say(out, "restore", "a guest was restored from a template and answered")?;
    }
    Ok(settings)
}

fn find_qemu(configured: &Path) -> Result<PathBuf> {
    use crate::arch::qemu::{DEBIAN_PACKAGE, PROGRAM};
    let found = Some(configured.to_owned()).filter(|path| path.is_file());
    found.or_else(|| find_program(PROGRAM)).with_context(|| {
        format!("the emulator needs {PROGRAM}; run `apt-get install {DEBIAN_PACKAGE}`")
    })
}

fn get_kernel(
    choices: &Choices<'_>,
    settings: &Settings,
    out: &mut impl Report,
) -> Result<PathBuf> {
    // One that an older agentvm built may lack this one's patches. If it does not, it is reused.
    let may_be_stale = settings.kernel.starts_with(kernel::build_folder(&settings.cache_dir))
        && Path::new(kernel::DEBIAN_SOURCE).exists();
    let installed = super::installation::kernel();
    // One that came with another copy goes with that copy.
    let is_anothers =
        super::installation::is_packaged_kernel(&settings.kernel) && installed.exists();
    let configured = Some(&*settings.kernel).filter(|_| !may_be_stale && !is_anothers);
    let mut present = configured.into_iter().chain([&*installed]);
    let path = match (choices.kernel, choices.kernel_source, present.find(|path| path.exists())) {
        (Some(path), _, _) | (None, None, Some(path)) => absolute(path)?,
        (None, source, _) => {
            let source = absolute(source.unwrap_or(Path::new(kernel::DEBIAN_SOURCE)))?;
            say(out, "source", source.display())?;
            if choices.is_dry_run {
                return Ok(kernel::build_folder(&settings.cache_dir).join("vmlinux-TO-BE-BUILT"));
            }
            kernel::build(&settings.cache_dir, &source)?
        }
    };
    kernel::check(&path)?;
    Ok(path)
}

/// The configuration's text with our choices in it.
fn record(text: &str, settings: &Settings) -> Result<String> {
    let mut editor = TomlEditor::parse(text)?;
    toml::set(editor.root(), "version", config::VERSION);
    toml::set(editor.root(), "backend", settings.backend.to_string());
    let qemu = (settings.backend == BackendKind::Emulator).then_some(("qemu", &settings.qemu));
    for (key, path) in [("kernel", &settings.kernel)].into_iter().chain(qemu) {
        let path = path.to_str().with_context(|| format!("the path {path:?} is not UTF-8"))?;
        toml::set(editor.root(), key, path);
    }
    Ok(editor.text())
}

/// Writes `setup`'s edits to configuration files, or only shows them, and reports each to the user.
struct ConfigWriter<'a, W> {
    out: &'a mut W,
    is_dry_run: bool,
}

impl<W: Report> ConfigWriter<'_, W> {
    fn register(&mut self, engine: &EngineConfig, registration: &Registration<'_>) -> Result<()> {
        let edit = engine.plan(registration)?;
        if !self.is_dry_run && (engine.kind != EngineKind::Docker || registration.default.is_some())
        {
            registration.write_scripts()?;
        }
        self.change_engine(engine, edit)?;
        self.change_former_file(engine, engine.plan_former_undo()?)?;
        match (engine.kind, registration.default, registration.config) {
            (EngineKind::Docker, Some(runtime), config) => {
                let program = registration.program_for(runtime);
                self.change_buildkit(Some(buildkit::drop_in(&program, config)?))
            }
            (EngineKind::Podman | EngineKind::Containerd | EngineKind::Crio, _, Some(config)) => {
                let (kind, config) = (engine.kind, config.display());
                say(self.out, "", format_args!("run {kind} with AGENTVM_CONFIG={config}"))
            }
            _ => Ok(()),
        }
    }

    fn unregister(&mut self, engine: &EngineConfig) -> Result<()> {
        let (edit, former) = (engine.plan_undo()?, engine.plan_former_undo()?);
        if edit.is_none() {
            let file = engine.file.display();
            say(self.out, engine.kind, format_args!("agentvm is not in {file}"))?;
        } else {
            self.change_engine(engine, edit)?;
            if engine.kind == EngineKind::Docker && !self.is_dry_run {
                // A reload leaves alone each setting whose key has gone from the file.
                say(
                    self.out,
                    "",
                    "Docker may go on using agentvm until: systemctl restart docker",
                )?;
            }
        }
        self.change_former_file(engine, former)
    }

    fn change_engine(&mut self, engine: &EngineConfig, edit: Option<Edit>) -> Result<()> {
        let has_changed = self.apply(engine.kind, &engine.file, edit)?;
        if has_changed && engine.is_drop_in {
            // This fails unless the folder is now empty.
            let _ = engine.file.parent().map(fs::remove_dir);
        }
        let note = has_changed.then(|| engine.reload()).flatten();
        note.map_or(Ok(()), |note| say(self.out, "", note))
    }

    fn change_former_file(&mut self, engine: &EngineConfig, edit: Option<Edit>) -> Result<()> {
        let Some(file) = engine.former_file().filter(|_| edit.is_some()) else { return Ok(()) };
        self.apply("", &file, edit).map(drop)
    }

    fn link_scripts(
        &mut self,
        links: &[(PathBuf, PathBuf)],
        registration: &Registration<'_>,
    ) -> Result<()> {
        if !self.is_dry_run && !links.is_empty() {
            registration.write_scripts()?;
        }
        for (link, script) in links {
            if !self.is_dry_run {
                nerdctl::link(link, script)?;
            }
            let verb = if self.is_dry_run { "would make" } else { "made" };
            say(self.out, "nerdctl", format_args!("{verb} {}", link.display()))?;
        }
        Ok(())
    }

    fn change_buildkit(&mut self, drop_in: Option<String>) -> Result<()> {
        let file = buildkit::file()?;
        let is_wanted = drop_in.is_some();
        let edit = Edit::plan_own(&file, drop_in)?;
        if edit.is_none() {
            return Ok(());
        }
        if self.apply("buildkit", &file, edit)? {
            let _ = file.parent().map(fs::remove_dir);
        }
        say(
            self.out,
            "",
            "the change takes effect after: systemctl daemon-reload && systemctl restart docker",
        )?;
        let caveat = "before Docker 25, BuildKit always uses runc; DOCKER_BUILDKIT=0 avoids it";
        if is_wanted { say(self.out, "", caveat) } else { Ok(()) }
    }

    /// Returns whether the file has changed.
    fn apply(&mut self, subject: impl Display, file: &Path, edit: Option<Edit>) -> Result<bool> {
        let file = file.display();
        let Some(edit) = edit else {
            return say(self.out, subject, format_args!("{file} is up to date")).map(|()| false);
        };
        if self.is_dry_run {
            let verb = if edit.removes() { "remove" } else { "write" };
            say(self.out, subject, format_args!("would {verb} {file}"))?;
            edit.preview().iter().try_for_each(|line| say(self.out, "", line))?;
            return Ok(false);
        }
        let text = match (edit.removes(), edit.apply()?) {
            (true, _) => format!("removed {file}"),
            (false, None) => format!("wrote {file}"),
            (false, Some(backup)) => {
                format!("changed {file}; the original is {}", backup.display())
            }
        };
        say(self.out, subject, text).map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recording_keeps_comments_and_other_keys() {
        let config = Config { kernel: Some("/k".into()), ..Config::default() };
        let settings = config.settings(BackendKind::Kvm).unwrap();
        let old = "# Mine.\nbackend = \"emulator\" # for now\nmax_vcpus = 2\n";
        let new = record(old, &settings).unwrap();
        assert_eq!(new, old.replace("emulator", "kvm") + "version = 1\nkernel = \"/k\"\n");
        assert_eq!(record(&new, &settings).unwrap(), new);
    }
}
