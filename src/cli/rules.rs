//! `allow`, `deny` and `rules`: change one sandbox's network rules, save them, and list them.
//!
//! A project's rules are the caller's own, and the sandbox may be root's. So each command deals
//! with the project first, and only then runs again under sudo, if it must.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};

use super::output::{print_value, remark};
use super::sudo::{self, Subject};
use super::{Globals, print, print_lines, table};
use crate::container::{Container, ContainerData, Status};
use crate::host::paths;
use crate::host::profiles::SavedRules;
use crate::policy::{Effect, Rule, RuleChange};
use crate::{launch, profile};

/// The arguments of `agentvm allow` and `agentvm deny`.
#[derive(Debug, Args)]
pub struct ChangeRules {
    /// Keep the rules for later sandboxes too: for the project under launch, or else in the profile
    #[arg(long)]
    save: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    before_sudo: BeforeSudo,
    /// The container's name, or the start of its id
    name: String,
    /// As in a profile
    #[arg(value_name = "RULE", required = true)]
    rules: Vec<String>,
}

impl ChangeRules {
    pub fn run(self, effect: Effect, globals: &Globals) -> Result<()> {
        let rules = parse(&self.rules)?;
        let changes: Vec<_> =
            rules.iter().map(|rule| RuleChange { effect, rule: rule.clone() }).collect();
        let save = |saved: &SavedRules| {
            saved.add(&changes).map(|()| remark(format_args!("saved in {}", saved.file.display())))
        };
        let (file, is_applied) = if self.save {
            let project = self.before_sudo.run(&self.name, globals, save)?;
            let (container, data) = find(&self.name, project.is_some(), globals)?;
            let file = match project {
                Some(project) => project.file,
                None => {
                    let saved = of_profile(container.as_ref(), globals)?.with_context(|| {
                        format!("{:?} is not running under a profile of the configuration, and your `agentvm launch` did not make it", self.name)
                    })?;
                    save(&saved).map(|()| saved.file)?
                }
            };
            let is_running = container.is_some();
            match (container, data) {
                (Some(container), _) => profile::change_rules(&container.lock()?, changes)
                    .context("the rules are saved, but the running sandbox cannot take them")?,
                // What was added earlier must not overrule them at the next start.
                (None, Some(data)) => profile::forget_rules(None, &data, &rules)?,
                (None, None) => {}
            }
            (Some(file), is_running)
        } else {
            sudo::run_as_root_if_needed(Subject::Named(&self.name), globals)?;
            let advice = "start it first, or add --save if `agentvm launch` made it";
            profile::change_rules(&globals.find_running(&self.name, advice)?.lock()?, changes)?;
            (None, true)
        };
        let report = serde_json::json!({"effect": effect, "rules": rules, "applied": is_applied, "file": file});
        if self.json { print_value(&report) } else { Ok(()) }
    }
}

/// The arguments of `agentvm rules`.
#[derive(Debug, Args)]
pub struct Rules {
    /// Remove this rule, from the sandbox and from the project
    #[arg(long, value_name = "RULE")]
    remove: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    before_sudo: BeforeSudo,
    /// The container's name, or the start of its id [default: only this project's rules]
    name: Option<String>,
}

/// One line of `agentvm rules`.
#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    change: RuleChange,
    /// `project` or `sandbox`.
    scope: &'static str,
}

impl Rules {
    pub fn run(self, globals: &Globals) -> Result<()> {
        let doomed = parse(&self.remove)?;
        let remove = |saved: &SavedRules| saved.remove(&doomed);
        let (project, (container, data)) = match &self.name {
            Some(name) => {
                let project = self.before_sudo.run(name, globals, remove)?;
                let found = find(name, project.is_some(), globals)?;
                (project, found)
            }
            None => (Some(ProjectRules::visit(&launch::current_project()?, remove)?), (None, None)),
        };
        let added = data.as_ref().map(profile::added_rules).transpose()?.unwrap_or_default();
        let saved = project.iter().flat_map(|it| &it.rules).cloned();
        let mut rows: Vec<_> = saved.map(|change| Row { change, scope: "project" }).collect();
        for change in added {
            if rows.iter().all(|row| row.change != change) {
                rows.push(Row { change, scope: "sandbox" });
            }
        }
        if !doomed.is_empty() {
            rows.retain(|row| doomed.contains(&row.change.rule));
            if let Some(data) = &data {
                let container = container.map(Container::lock).transpose()?;
                profile::forget_rules(container.as_ref(), data, &doomed)?;
            }
            if rows.iter().any(|row| row.scope == "project") {
                remark("A sandbox that started with a saved rule keeps it until it starts again.");
            }
            if let Some(rule) =
                doomed.iter().find(|it| rows.iter().all(|row| row.change.rule != **it))
            {
                bail!(
                    "\"{rule}\" is not among the rules that were added or saved; `agentvm rules` lists those"
                );
            }
        }
        let file = project.map(|it| it.file);
        if self.json {
            return print_value(&serde_json::json!({"rules": rows, "file": file}));
        }
        if !doomed.is_empty() {
            return Ok(());
        }
        if rows.is_empty() {
            return print("No rule has been added.");
        }
        let cells = |Row { change, scope }: &Row| {
            [change.effect.to_string(), change.rule.to_string(), (*scope).into()]
        };
        print_lines(table::render(["EFFECT", "RULE", "SCOPE"], rows.iter().map(cells)))
    }
}

/// A project's file, with the rules that it had when the command began.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct ProjectRules {
    file: PathBuf,
    rules: Vec<RuleChange>,
}

impl ProjectRules {
    fn visit(project: &Path, change: impl FnOnce(&SavedRules) -> Result<()>) -> Result<Self> {
        let saved = SavedRules::of_project(project)?;
        let rules = saved.list()?;
        change(&saved).map(|()| Self { file: saved.file, rules })
    }
}

/// Tells the command that runs under sudo what the caller's own has found. Root only prints it.
#[derive(Debug, Args)]
struct BeforeSudo {
    #[arg(long, hide = true, value_parser = |json: &str| serde_json::from_str::<ProjectRules>(json))]
    project_rules: Option<ProjectRules>,
}

impl BeforeSudo {
    /// Makes the `change` if `name` has a project, and then becomes root if the sandbox is root's.
    fn run(
        &self,
        name: &str,
        globals: &Globals,
        change: impl FnOnce(&SavedRules) -> Result<()>,
    ) -> Result<Option<ProjectRules>> {
        if self.project_rules.is_some() {
            return Ok(self.project_rules.clone());
        }
        let project = launch::state::project_of(name)?;
        let project = project.map(|it| ProjectRules::visit(&it, change)).transpose()?;
        let json = project.as_ref().map(serde_json::to_string).transpose()?;
        let flag = json.map(|json| format!("--project-rules={json}"));
        sudo::run_as_root_with_argument(Subject::Named(name), flag.as_deref(), globals)?;
        Ok(project)
    }
}

fn parse(rules: &[String]) -> Result<Vec<Rule>> {
    rules.iter().map(|rule| rule.parse()).collect()
}

/// The container if it is running, and its data. One that `has_project` need not have either.
fn find(
    name: &str,
    has_project: bool,
    globals: &Globals,
) -> Result<(Option<Container>, Option<ContainerData>)> {
    let (container, data) = globals.try_find_even_if_gone(name)?.unzip();
    ensure!(has_project || data.is_some(), "{name:?} is not in `agentvm ls --all`");
    Ok((container.flatten().filter(|it| it.status() != Status::Stopped), data))
}

/// `None` unless the container is under a profile of the configuration.
fn of_profile(container: Option<&Container>, globals: &Globals) -> Result<Option<SavedRules>> {
    let file = paths::find_config(globals.config.as_deref())?;
    let profile = container.and_then(|it| it.record.settings.profile.as_ref());
    let profile = profile.filter(|profile| profile.name != launch::PROFILE_NAME);
    Ok(profile.map(|profile| SavedRules::of_profile(&file, &profile.name)))
}
