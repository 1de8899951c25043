//! The command line: runc's commands, and our own.

mod approve;
mod arguments;
mod audit;
mod checkpoint;
mod create;
mod debug;
mod doctor;
mod events;
mod exec;
mod features;
mod figures;
mod globals;
mod help;
mod kill;
mod launch;
mod list;
mod logger;
mod ls;
mod manual;
mod output;
mod pager;
mod policy;
mod prune;
mod ps;
mod report;
mod rules;
mod setup;
mod spec;
mod sudo;
mod table;
mod top;
mod undo;
mod update;
mod usage;

use std::io::Write;

use agentvm_sys::errors::{for_engine, one_line};
use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Parser, Subcommand};

use self::globals::Globals;
use self::output::{print, print_json, print_lines};
use self::sudo::Subject;
use crate::container::{Container, Id, Locked, NotFound};
use crate::policy::Effect;
use crate::runtime;

/// Docker takes any line with the word "version" in it for the runtime's name.
const VERSION: &str = concat!("version ", env!("CARGO_PKG_VERSION"));

/// An OCI runtime that gives each container a light VM with its own kernel.
#[derive(Debug, Parser)]
#[command(name = "agentvm", args_override_self = true, disable_version_flag = true)]
struct Cli {
    #[command(flatten)]
    globals: Globals,
    /// Print the release, the runtime spec that it implements, and the guest's Linux version
    #[arg(short, long)]
    version: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

/// Every command, with its arguments. The comment on a variant is its line in `--help`.
#[derive(Debug, Subcommand)]
enum Command {
    /// Let a running container reach more than its profile allows
    Allow(rules::ChangeRules),
    /// Answer the requests that wait under a profile in ask mode
    Approve(approve::Approve),
    /// List what a container under a profile tried to reach, and each decision
    Audit(audit::Audit),
    /// Save a running container's memory and processes
    Checkpoint(checkpoint::Checkpoint),
    /// Print the script with which a shell completes these commands
    Completions(manual::Completions),
    /// Create a container, and leave its process waiting
    Create(create::Create),
    /// Print what one sandbox's file server, network, devices and kernel are doing
    Debug(debug::DebugArgs),
    /// Remove a container and all that it holds
    Delete {
        /// Kill it first if it is running
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Keep a running container from something that its profile allows
    Deny(rules::ChangeRules),
    /// Check this host, and say how to fix what is wrong
    Doctor(doctor::Doctor),
    /// Print a container's figures, and its kills for lack of memory, as JSON
    Events(events::Events),
    /// Run another process in a container
    Exec(exec::Exec),
    /// Print what this runtime supports, as JSON
    Features,
    /// Send a signal to a container's first process
    Kill(kill::Kill),
    /// Run a coding agent on this project, in a sandbox
    Launch(launch::LaunchArgs),
    /// List the containers in the state root
    List(list::List),
    /// List the sandboxes of all engines
    Ls(ls::Ls),
    /// Write a man page for each command
    #[command(hide = true)]
    ManPages(manual::ManPages),
    /// Stop a container's CPUs
    Pause(Target),
    /// Check and print the profiles and the built-in presets
    Policy(policy::Policy),
    /// Remove what is kept of containers that have stopped
    Prune(prune::Prune),
    /// Show the host's processes that stand for a container's
    Ps(ps::Ps),
    /// Make a running container from a checkpoint
    Restore(checkpoint::Restore),
    /// Let a paused container go on
    Resume(Target),
    /// List or remove the rules that were added to a sandbox or saved for a project
    Rules(rules::Rules),
    /// Create and start a container
    Run(create::Run),
    /// Get a guest kernel, choose a backend, and register with the engines
    Setup(setup::Setup),
    /// Write a sample config.json
    Spec(spec::Spec),
    /// Start a created container's process
    Start(Target),
    /// Print a container's state as JSON
    State(Target),
    /// List the processes that run inside a container
    Top(top::Top),
    /// Change a container's limits
    Update(Box<update::Update>),
    #[command(flatten)]
    Undo(undo::Command),
    /// Print a container's CPU time, peak memory and bytes by host
    Usage(usage::Usage),
}

impl Command {
    /// Engines choose a container's exit code by the words in these commands' errors.
    fn starts_process(&self) -> bool {
        matches!(
            self,
            Self::Create(_) | Self::Exec(_) | Self::Restore(_) | Self::Run(_) | Self::Start(_)
        )
    }

    /// The sandboxes that it is about. If those are root's, it is run again under sudo.
    fn subject(&self) -> Option<Subject<'_>> {
        Some(match self {
            Self::Approve(it) => it.subject(),
            Self::Audit(it) => Subject::Named(&it.name),
            Self::Debug(it) => it.subject(),
            Self::Events(it) => Subject::Named(&it.name),
            Self::Ls(it) => Subject::named_or_all(it.name.as_deref()),
            Self::Pause(it) | Self::Resume(it) | Self::State(it) => Subject::Named(&it.name),
            Self::Prune(it) => Subject::named_or_all(it.name.as_deref()),
            Self::Ps(it) => Subject::Named(it.name()?),
            Self::Top(it) => Subject::Named(&it.name),
            Self::Undo(it) => Subject::named_or_all(it.verb_and_name().1),
            Self::Usage(it) => Subject::Named(&it.name),
            _ => return None,
        })
    }

    /// No engine runs these, so their errors need not be in runc's format.
    fn is_for_people(&self) -> bool {
        matches!(
            self,
            Self::Allow(_)
                | Self::Approve(_)
                | Self::Audit(_)
                | Self::Completions(_)
                | Self::Deny(_)
                | Self::Debug(_)
                | Self::Doctor(_)
                | Self::Launch(_)
                | Self::Ls(_)
                | Self::ManPages(_)
                | Self::Policy(_)
                | Self::Prune(_)
                | Self::Rules(_)
                | Self::Setup(_)
                | Self::Top(_)
                | Self::Undo(_)
                | Self::Usage(_)
        )
    }
}

/// The operand by which runc's commands name a container.
#[derive(Debug, Args)]
struct Target {
    /// The container's name
    #[arg(value_name = "ID")]
    name: String,
}

impl Target {
    fn id(&self) -> Result<Id> {
        self.name.parse()
    }

    fn open(&self, globals: &Globals) -> Result<Container> {
        globals.store()?.open(&self.id()?)
    }

    /// Only for a command that can be taken back, since a name could mean another container than
    /// a script expects.
    fn find(&self, globals: &Globals) -> Result<Container> {
        globals.open_by_id_or_name(&self.name)
    }

    fn lock(&self, globals: &Globals) -> Result<Locked<Container>> {
        globals.store()?.lock(&self.id()?)
    }
}

/// Runs the command line, and returns the exit code.
pub fn main() -> i32 {
    let cli: Cli = match arguments::parse(std::env::args_os().collect()) {
        Ok(cli) => cli,
        Err(code) => return code,
    };
    let failure = if matches!(cli.command, Some(Command::Exec(_))) { 255 } else { 1 };
    let is_for_people = cli.command.as_ref().is_some_and(Command::is_for_people);
    let starts_process = cli.command.as_ref().is_some_and(Command::starts_process);
    logger::install(&cli.globals).and_then(|()| run(cli)).unwrap_or_else(|error| {
        if is_for_people {
            let _ = writeln!(std::io::stderr(), "agentvm: {}", one_line(&error));
        } else {
            logger::fatal(&if starts_process { for_engine(&error) } else { one_line(&error) });
        }
        failure
    })
}

fn run(Cli { globals, version, command }: Cli) -> Result<i32> {
    let globals = &globals;
    // conmon leaves descriptors open that no hook or helper should get.
    agentvm_sys::fd::close_on_exec_from(3)?;
    crate::jail::labels::apparmor::leave_named_profile();
    match command.filter(|_| !version) {
        None if version => {
            let kernel = crate::host::guest_kernel_version(globals.config.as_deref());
            let (spec, kernel) = (crate::plan::OCI_VERSION, kernel.as_deref().unwrap_or("unknown"));
            print_lines(format_args!("agentvm {VERSION}\nspec: {spec}\nkernel: {kernel}"))
        }
        None => print_lines(help::group_commands(Cli::command()).render_help()),
        Some(command) => return dispatch(command, globals),
    }
    .map(|()| 0)
}

fn dispatch(mut command: Command, globals: &Globals) -> Result<i32> {
    // Root would not find this user's sandboxes by their folder, so it is given the name.
    let implied_name = match &mut command {
        Command::Undo(command) => command.imply_name()?,
        _ => None,
    };
    if let Some(subject) = command.subject() {
        sudo::run_as_root_with_argument(subject, implied_name.as_deref(), globals)?;
    }
    match command {
        Command::Doctor(doctor) => return doctor.run(globals),
        Command::Exec(exec) => return exec.run(globals).context("exec failed"),
        Command::Launch(launch) => return launch.run(globals),
        Command::Restore(restore) => return restore.run(globals),
        Command::Run(run) => return run.run(globals).context("agentvm run failed"),
        Command::Allow(rules) => rules.run(Effect::Allow, globals),
        Command::Approve(approve) => approve.run(globals),
        Command::Audit(audit) => audit.run(globals),
        Command::Checkpoint(checkpoint) => checkpoint.run(globals),
        Command::Completions(completions) => completions.run(Cli::command()),
        Command::Create(create) => create.run(globals).context("agentvm create failed"),
        Command::Debug(debug) => debug.run(globals),
        Command::Delete { force, target } => delete(&target, force, globals),
        Command::Deny(rules) => rules.run(Effect::Deny, globals),
        Command::Events(events) => events.run(globals),
        Command::Features => features::run(),
        Command::Kill(kill) => kill.run(globals),
        Command::List(list) => list.run(globals),
        Command::Ls(ls) => ls.run(globals),
        Command::ManPages(pages) => pages.run(Cli::command()),
        Command::Pause(target) => target.find(globals)?.lock()?.pause(),
        Command::Policy(policy) => policy.run(globals),
        Command::Prune(prune) => prune.run(globals),
        Command::Ps(ps) => ps.run(globals),
        Command::Resume(target) => target.find(globals)?.lock()?.resume(),
        Command::Rules(rules) => rules.run(globals),
        Command::Setup(setup) => setup.run(globals),
        Command::Spec(spec) => spec.run(),
        Command::Start(target) => create::start(&target, globals),
        Command::State(target) => {
            print_json(&serde_json::to_string_pretty(&target.find(globals)?.state())?)
        }
        Command::Top(top) => top.run(globals),
        Command::Undo(command) => command.run(globals),
        Command::Update(update) => update.run(globals),
        Command::Usage(usage) => usage.run(globals),
    }
    .map(|()| 0)
}

fn delete(target: &Target, force: bool, globals: &Globals) -> Result<()> {
    // A command that is waiting for the container holds the lock until the container ends.
    if force && let Ok(container) = target.open(globals) {
        container.end()?;
    }
    match target.lock(globals) {
        Err(error) if force && error.is::<NotFound>() => {
            globals.store()?.remove_remnant(&target.id()?);
            Ok(())
        }
        container => runtime::delete(container?, force),
    }
}
