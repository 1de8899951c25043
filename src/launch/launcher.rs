//! The steps of a launch: plan it, start the sandbox, run the agent, and stop the sandbox.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use agentvm_sys::errors::printable;
use agentvm_sys::process::Child;
use anyhow::{Context, Result, bail, ensure};
use rustix::process::Pid;

use super::agent::Agent;
use super::commands::{self, Account, ContainerSpec, ExecSpec};
use super::engine::{Engine, EngineName, Inspected};
use super::handover::Offer;
use super::home::{self, HomeOptions};
use super::keys::Keys;
use super::profile::{ProfileDraft, Sources};
use super::session::Session;
use super::state::{self, Record, SandboxFolder};
use super::{image, project};
use crate::host::paths;
use crate::plan::Profile;

const SHELL: &str = "shell";
/// What a terminal's programs need to know of it.
const TERMINAL_VARIABLES: [&str; 4] = ["COLORTERM", "NO_COLOR", "TERM", "TERM_PROGRAM"];
const MAX_REMARKS_LEN: u64 = 64 << 10;

/// The arguments of `agentvm launch`.
pub struct LaunchOptions<'a> {
    pub agent: &'a str,
    pub arguments: &'a [String],
    pub engine: Option<EngineName>,
    pub image: Option<&'a str>,
    pub name: Option<&'a str>,
    /// The configuration file, and the profile in it that is to be added.
    pub config: Option<&'a Path>,
    pub profile: Option<&'a str>,
}

/// A launch that has been planned. Nothing has been written or started yet.
pub struct Launch {
    /// The one that the sandbox was made for, although a shell may be run in it.
    agent: Agent,
    account: Account,
    engine: Engine,
    folder: SandboxFolder,
    record: Record,
    profile: ProfileDraft,
    keys: Keys,
    current: PathBuf,
    command: Vec<String>,
    runs_agent: bool,
}

/// How a launch has ended.
pub struct Outcome {
    /// The agent's exit status.
    pub status: i32,
    /// False if another launch is still using the sandbox.
    pub is_stopped: bool,
}

fn remark(text: &str) {
    let _ = writeln!(io::stderr(), "agentvm: {}", printable(text));
}

fn account() -> Result<Account> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let name = nix::unistd::User::from_uid(uid.into()).ok().flatten().map(|user| user.name);
    let home = project::resolved(&paths::home()?).into_os_string().into_string().ok();
    let home =
        home.filter(|home| home.starts_with('/') && home.len() > 1 && !home.contains([':', '\n']));
    let home = home.context("$HOME cannot be a home in the sandbox; set it to your home folder")?;
    Ok(Account { name: name.unwrap_or_else(|| "user".into()), uid, gid, home })
}

/// The sandbox that an earlier launch with these options made.
fn find_earlier(
    options: &LaunchOptions<'_>,
    project: &Path,
) -> Result<Option<(SandboxFolder, Record)>> {
    let Some(name) = options.name else {
        let is_ours = |(folder, record): &(SandboxFolder, Record)| {
            record.project == project
                && record.agent == options.agent
                && options.engine.is_none_or(|engine| engine == record.engine)
                && options.image.is_none_or(|image| record.image.as_deref() == Some(image))
                && folder.name.starts_with(
                    &state::candidate_names(options.agent, project).next().unwrap_or_default(),
                )
        };
        return Ok(state::all()?.into_iter().find(is_ours));
    };
    let folder = SandboxFolder::named(name)?;
    let Some(record) = folder.record()? else { return Ok(None) };
    let difference = if record.project != project {
        format!("the project {}", record.project.display())
    } else if record.agent != options.agent && options.agent != SHELL {
        format!("the agent {}", record.agent)
    } else if options.engine.is_some_and(|engine| engine != record.engine) {
        format!("the engine {}", record.engine)
    } else if options.image.is_some_and(|image| record.image.as_deref() != Some(image)) {
        format!("the image {}", record.image.as_deref().unwrap_or("that agentvm builds"))
    } else {
        return Ok(Some((folder, record)));
    };
    bail!("the sandbox {name} was made for {difference}; choose another --name")
}

/// A folder for a new sandbox, under a name that neither it nor the engine has in use.
fn new_folder(
    options: &LaunchOptions<'_>,
    project: &Path,
    engine: Engine,
) -> Result<SandboxFolder> {
    if let Some(name) = options.name {
        return engine.client.check_name(name).and_then(|()| SandboxFolder::named(name));
    }
    for name in state::candidate_names(options.agent, project) {
        let folder = SandboxFolder::named(&name)?;
        if matches!(folder.record(), Ok(None)) && engine.inspect(&name)?.is_none() {
            return Ok(folder);
        }
    }
    bail!("every name is in use; choose a --name")
}

impl Launch {
    pub fn plan(options: &LaunchOptions<'_>) -> Result<Self> {
        let (account, config_dir) = (account()?, paths::user_config_dir()?.join("agentvm"));
        let home = Path::new(&account.home);
        let current = std::env::current_dir().context("the current folder has gone; leave it")?;
        let project = project::find(&current, home);
        let config = paths::find_config(options.config)?;
        project::check(&project, home, &[&config_dir, &state::root()?, &config])?;

        let asked_for = Agent::load(options.agent, &config_dir)?;
        let command = [&asked_for.command, options.arguments].concat();
        let earlier = find_earlier(options, &project)?;
        let agent = match &earlier {
            Some((_, record)) if record.agent != options.agent => {
                Agent::load(&record.agent, &config_dir)?
            }
            _ => asked_for,
        };
        let LaunchOptions { config, profile, .. } = *options;
        let sources = Sources { config_dir: &config_dir, project: &project, config, profile };
        let profile = ProfileDraft::compose(&agent, &sources)?;
        // Before any of the engine's commands, which would inherit them.
        let keys = Keys::take(&config_dir, &profile.secrets()?)?;
        let (engine, folder, record) = match earlier {
            Some((folder, record)) => (Engine::again(record.engine)?, folder, record),
            None => {
                let engine = Engine::choose(options.engine)?;
                let folder = new_folder(options, &project, engine)?;
                let (agent, image) = (agent.name.clone(), options.image.map(str::to_owned));
                (
                    engine,
                    folder,
                    Record { agent, project, engine: engine.name, image, container: None },
                )
            }
        };
        let account = match engine.makes_caller_root() {
            true => Account { name: "root".into(), uid: 0, gid: 0, ..account },
            false => account,
        };
        let runs_agent = record.agent == options.agent;
        Ok(Self {
            agent,
            account,
            engine,
            folder,
            record,
            profile,
            keys,
            current,
            command,
            runs_agent,
        })
    }

    pub fn name(&self) -> &str {
        &self.folder.name
    }

    /// Whether the engine is the caller's own, and not root's.
    pub fn is_rootless(&self) -> bool {
        self.engine.is_rootless
    }

    /// The engine's commands that make the sandbox and run the agent, and the sandbox's profile.
    pub fn describe(&self) -> Result<([Vec<String>; 2], Profile)> {
        let image = self.record.image.clone().unwrap_or_else(|| image::name(&self.agent));
        let whole = |arguments: Vec<String>| {
            let sudo = self.engine.client.uses_sudo().then_some("sudo");
            let program = sudo.into_iter().chain([self.engine.client.program]).map(str::to_owned);
            program.chain(arguments).collect()
        };
        Ok((
            [whole(self.run_arguments(&image)), whole(self.exec_arguments())],
            self.finish_profile()?,
        ))
    }

    pub fn run(self) -> Result<Outcome> {
        let secrets = self.profile.secrets()?;
        match self.keys.missing(&self.agent, &secrets).filter(|_| self.runs_agent) {
            Some(name) if io::stdin().is_terminal() && io::stderr().is_terminal() => {
                self.keys.ask(&self.agent, name)?;
            }
            Some(name) => remark(&format!("${name} is not set, so {} has no key", self.agent.name)),
            None => {}
        }
        let profile = self.finish_profile()?;

        let lock = self.folder.lock()?;
        let session = Session::begin(self.engine, &self.folder)?;
        let started = self.start(&profile);
        drop(lock);
        let status = started.and_then(|()| self.run_agent());
        let is_stopped = session.end();
        if status.is_err() && self.is_unused() {
            self.folder.remove();
        }
        Ok(Outcome { status: status?, is_stopped: is_stopped? })
    }

    fn finish_profile(&self) -> Result<Profile> {
        self.profile.finish(&self.agent, &self.keys, &self.record.project, &self.account.home)
    }

    /// Whether no container has ever run for this sandbox, and none is left of an attempt.
    fn is_unused(&self) -> bool {
        self.folder.record().is_ok_and(|record| record.is_none_or(|it| it.container.is_none()))
            && self.engine.inspect(self.name()).is_ok_and(|found| found.is_none())
    }

    /// Makes the container if there is none, and starts it unless it is running.
    fn start(&self, profile: &Profile) -> Result<()> {
        // Another launch may have got here first.
        let stored = self.folder.record()?;
        let mut record = stored.clone().unwrap_or_else(|| self.record.clone());
        ensure!(
            (&record.project, &record.agent) == (&self.record.project, &self.record.agent),
            "another launch has just taken the name {}; run this again",
            self.name()
        );
        let id = match self.engine.inspect(self.name())? {
            Some(found) if !self.is_ours(&found) => bail!(
                "{} has a container {} that `launch` did not make; remove it, or choose another --name",
                self.engine.name,
                self.name()
            ),
            Some(found) if found.is_running => found.id,
            Some(found) => {
                self.hand_over(&["start".into(), found.id.clone()], profile).map(|_| found.id)?
            }
            None => {
                if let Some(old) = &record.container {
                    remark(&format!(
                        "the container was removed, so this is a new one; if you had kept edits in \
                         the old one, run `agentvm review {old:.12}`"
                    ));
                }
                let image = record.image.clone();
                let image =
                    image.map_or_else(|| image::ensure(self.engine.client, &self.agent), Ok)?;
                self.folder.set_record(&record)?;
                self.create(&image, profile)?
            }
        };
        if record.container.as_ref() != Some(&id) {
            if self.account.uid != 0
                && let Err(error) =
                    self.engine.client.run(&commands::add_account(&id, &self.account))
            {
                remark(&format!("your user has no name in the sandbox: {error}"));
            }
            record.container = Some(id);
            self.folder.set_record(&record)?;
        }
        Ok(())
    }

    fn is_ours(&self, container: &Inspected) -> bool {
        container.mounts(&self.folder.handover())
    }

    /// Returns the new container's id. One that cannot start is not left behind.
    fn create(&self, image: &str, profile: &Profile) -> Result<String> {
        self.engine.pull_if_missing(image)?;
        let created = self.hand_over(&self.run_arguments(image), profile);
        if created.is_err()
            && let Ok(Some(failed)) = self.engine.inspect(self.name())
            && self.is_ours(&failed)
        {
            let _ = self.engine.client.remove(&failed.id.parse()?);
        }
        Ok(created?.trim().to_owned())
    }

    /// Runs a command that starts the container, and gives the runtime what it needs for that.
    /// Returns what the command prints.
    fn hand_over(&self, arguments: &[String], profile: &Profile) -> Result<String> {
        let secrets = &profile.policy.secrets;
        let placeholders: Vec<_> =
            secrets.iter().map(|it| (it.name.clone(), it.placeholder.clone())).collect();
        let (owner_home, sandbox_home) = (Path::new(&self.account.home), &self.folder.home());
        let project = &self.record.project;
        let (placeholders, keys) = (&placeholders[..], &self.keys.values(secrets)[..]);
        let options = HomeOptions { owner_home, sandbox_home, project, placeholders, keys };
        home::prepare(&self.agent, &options)?;

        let offer = Offer::new(&self.folder.handover(), profile)?;
        let key_file = self.folder.authority_key();
        let spawn = || crate::profile::spawn_secret_reader(secrets, &self.keys.given, &key_file);
        let reader = (!secrets.is_empty()).then(spawn).transpose()?;
        let mut command = self.engine.client.command();
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let client = command.spawn().with_context(|| format!("run {}", self.engine.name))?;
        let runtime = offer.serve(&Child::open(Pid::from_child(&client))?, reader);
        let output = self.engine.client.outcome(&client.wait_with_output()?);
        let (runtime, output) = (runtime?, output?);
        // A runtime that has not asked has applied no profile.
        let runtime = runtime.with_context(|| {
            format!(
                "{}'s runtime agentvm is not this program; run `agentvm setup`",
                self.engine.name
            )
        })?;
        let mut remarks = Vec::new();
        runtime.set_nonblocking(true)?;
        let _ = runtime.take(MAX_REMARKS_LEN).read_to_end(&mut remarks);
        String::from_utf8_lossy(&remarks).lines().for_each(remark);
        Ok(output)
    }

    fn run_agent(&self) -> Result<i32> {
        let status = self.engine.client.command().args(self.exec_arguments()).status();
        let status = status.with_context(|| format!("run {}", self.engine.name))?;
        Ok(status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1))
    }

    fn run_arguments(&self, image: &str) -> Vec<String> {
        commands::run(&ContainerSpec {
            engine: self.engine.name,
            is_rootless: self.engine.is_rootless,
            name: self.name(),
            image,
            account: &self.account,
            project: &self.record.project,
            home: &self.folder.home(),
            handover: &self.folder.handover(),
        })
    }

    fn exec_arguments(&self) -> Vec<String> {
        let has_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        let inherited = TERMINAL_VARIABLES.into_iter().filter(|_| has_terminal);
        let mut variables: BTreeMap<String, String> =
            inherited.filter_map(|name| Some((name.into(), std::env::var(name).ok()?))).collect();
        variables.insert("USER".into(), self.account.name.clone());
        if !project::is_owned_by(&self.record.project, rustix::process::geteuid().as_raw()) {
            // The guest's repository is its own copy, so git has no other user's settings to fear.
            let safe = [("COUNT", "1"), ("KEY_0", "safe.directory"), ("VALUE_0", "*")];
            variables.extend(safe.map(|(key, value)| (format!("GIT_CONFIG_{key}"), value.into())));
        }
        variables.extend(self.agent.env.clone());
        let (name, folder, command) = (self.name(), &self.current, &self.command);
        commands::exec(&ExecSpec { name, has_terminal, folder, variables: &variables, command })
    }
}
