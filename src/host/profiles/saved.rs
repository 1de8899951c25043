//! Reads and changes the rules that a user has saved, for one project or in a profile.
//!
//! A project's rules are in the user's own configuration folder, under the project's canonical
//! path. So neither the guest nor a cloned repository can write them.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use toml_edit::{Array, Item, TableLike, Value};

use super::layer::{Layer, VERSION};
use crate::host::edit::Edit;
use crate::host::toml::{self, TomlEditor};
use crate::host::{paths, text};
use crate::policy::{Effect, Rule, RuleChange};

const PROJECT_KEY: &str = "project";
const MAX_STEM_LEN: usize = 48;

/// The `allow` and `deny` lists of one table in a file, which need not exist yet.
#[derive(Clone, Debug)]
pub struct SavedRules {
    pub file: PathBuf,
    owner: Owner,
}

/// Whose rules they are.
#[derive(Clone, Debug)]
enum Owner {
    /// Its canonical path.
    Project(String),
    Profile(String),
}

/// The layer that `launch` adds for `project`. It is empty if nothing has been saved.
pub fn project_layer(project: &Path) -> Result<Layer> {
    let saved = SavedRules::of_project(project)?;
    Layer::from_file(&saved.read()?, &saved.file, &[PROJECT_KEY])
}

impl SavedRules {
    pub fn of_project(project: &Path) -> Result<Self> {
        Self::of_project_in(&paths::user_config_dir()?.join("agentvm/projects"), project)
    }

    fn of_project_in(folder: &Path, project: &Path) -> Result<Self> {
        // The rules of a project that is gone can still be listed and removed.
        let project = project.canonicalize().unwrap_or_else(|_| project.into());
        let path =
            project.to_str().with_context(|| format!("{project:?} is not UTF-8; rename it"))?;
        let name = path.rsplit('/').next().unwrap_or_default().chars();
        let stem: String = name.filter(char::is_ascii_alphanumeric).take(MAX_STEM_LEN).collect();
        let file = folder.join(format!("{stem}_{:.32x}.toml", Sha256::digest(path)));
        Ok(Self { file, owner: Owner::Project(path.into()) })
    }

    /// `file` is the configuration that has `[profiles.NAME]`.
    pub fn of_profile(file: &Path, name: &str) -> Self {
        Self { file: file.into(), owner: Owner::Profile(name.into()) }
    }

    pub fn list(&self) -> Result<Vec<RuleChange>> {
        let text = self.read()?;
        let list = || {
            let mut editor = TomlEditor::parse(&text)?;
            let table = self.table(&mut editor)?;
            let mut changes = Vec::new();
            for effect in [Effect::Allow, Effect::Deny] {
                for item in
                    table.get(&effect.to_string()).and_then(Item::as_array).into_iter().flatten()
                {
                    let rule = item.as_str().context("a rule must be in quotes")?.parse()?;
                    changes.push(RuleChange { effect, rule });
                }
            }
            anyhow::Ok(changes)
        };
        list().with_context(|| self.file.display().to_string())
    }

    /// Each takes the place of a saved rule that is the same but for its effect.
    pub fn add(&self, changes: &[RuleChange]) -> Result<()> {
        self.change(|table| changes.iter().try_for_each(|change| add(table, change)))
    }

    /// Takes them out of both lists.
    pub fn remove(&self, rules: &[Rule]) -> Result<()> {
        if self.list()?.iter().all(|saved| !rules.contains(&saved.rule)) {
            return Ok(());
        }
        self.change(|table| {
            for effect in [Effect::Allow, Effect::Deny] {
                rules.iter().for_each(|rule| remove(table, effect, rule));
            }
            Ok(())
        })
    }

    fn read(&self) -> Result<String> {
        Ok(text::read_trusted(&self.file)?.unwrap_or_else(|| self.new_text()))
    }

    fn new_text(&self) -> String {
        let Owner::Project(path) = &self.owner else { return String::new() };
        format!(
            "# What `agentvm launch` adds for one project. It takes the keys of a profile.\n\
             version = {VERSION}\n{PROJECT_KEY} = {}\n",
            Value::from(path)
        )
    }

    fn table<'a>(&self, editor: &'a mut TomlEditor) -> Result<&'a mut dyn TableLike> {
        match &self.owner {
            Owner::Project(_) => {
                let version = editor.root().get("version").map(Item::as_integer);
                ensure!(
                    version.is_none_or(|it| it == Some(VERSION)),
                    "this agentvm reads only `version = {VERSION}`"
                );
                Ok(editor.root())
            }
            Owner::Profile(name) => toml::get_table(editor.root(), &["profiles", name])
                .with_context(|| format!("there is no profile {name:?}")),
        }
    }

    fn change(&self, change: impl FnOnce(&mut dyn TableLike) -> Result<()>) -> Result<()> {
        let folder = self.file.parent().unwrap_or(&self.file);
        let lock = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            File::open(folder).and_then(|folder| folder.lock().map(|()| folder))
        };
        let _lock = lock().with_context(|| format!("make {}", folder.display()))?;
        // Only a file that we would trust is changed.
        text::read_trusted(&self.file)?;
        let edit = Edit::plan_without_backup(&self.file, |text| {
            let text = if text.is_empty() { self.new_text() } else { text.into() };
            let mut editor = TomlEditor::parse(&text)?;
            change(self.table(&mut editor)?)?;
            Ok(editor.text())
        })?;
        edit.map(Edit::apply).transpose().map(drop)
    }
}

fn position(list: &Array, rule: &Rule) -> Option<usize> {
    list.iter().position(|item| item.as_str().and_then(|it| it.parse().ok()).as_ref() == Some(rule))
}

fn add(table: &mut dyn TableLike, RuleChange { effect, rule }: &RuleChange) -> Result<()> {
    remove(table, if *effect == Effect::Allow { Effect::Deny } else { Effect::Allow }, rule);
    let key = effect.to_string();
    let list = table.entry(&key).or_insert(toml_edit::value(Array::new())).as_array_mut();
    let list = list.with_context(|| format!("{key} must be a list; correct the file first"))?;
    if position(list, rule).is_none() {
        toml::push(list, &rule.to_string());
    }
    Ok(())
}

fn remove(table: &mut dyn TableLike, effect: Effect, rule: &Rule) {
    let Some(list) = table.get_mut(&effect.to_string()).and_then(Item::as_array_mut) else {
        return;
    };
    while let Some(index) = position(list, rule) {
        toml::remove_item(list, index);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    fn change(effect: Effect, rule: &str) -> RuleChange {
        RuleChange { effect, rule: rule.parse().unwrap() }
    }

    #[test]
    fn a_project_has_its_own_private_rules_by_whatever_path() {
        let root = tempfile::tempdir().unwrap();
        let [folder, project, link, other] =
            ["rules", "a\n\"pp", "link", "b/a\n\"pp"].map(|name| root.path().join(name));
        fs::create_dir(&project).unwrap();
        symlink(&project, &link).unwrap();
        let rules = |project: &Path| SavedRules::of_project_in(&folder, project).unwrap();
        assert_eq!((rules(&project).list().unwrap(), folder.exists()), (vec![], false));

        let (allow, deny) = (change(Effect::Allow, "a.test"), change(Effect::Deny, "B.test"));
        rules(&link).add(&[allow.clone(), change(Effect::Allow, "b.test"), allow.clone()]).unwrap();
        rules(&link).add(std::slice::from_ref(&deny)).unwrap();
        let saved = rules(&project);
        assert_eq!(saved.list().unwrap(), [allow.clone(), deny.clone()]);
        assert_eq!(rules(&other).list().unwrap(), []);
        assert_eq!(folder.metadata().unwrap().mode() & 0o777, 0o700);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

        saved.remove(&[allow.rule]).unwrap();
        let layer = Layer::from_file(&saved.read().unwrap(), &saved.file, &[PROJECT_KEY]).unwrap();
        assert_eq!((layer.allow, layer.deny), (vec![], vec![deny.rule]));
    }

    #[test]
    fn a_profile_keeps_its_comments_and_its_layout() {
        let folder = tempfile::tempdir().unwrap();
        let saved = SavedRules::of_profile(&folder.path().join("config.toml"), "p");
        let new = change(Effect::Allow, "new");
        for (before, after) in [
            ("allow = ['a'] # why", "allow = ['a', \"new\"] # why"),
            ("allow = [\n  'a', # why\n]", "allow = [\n  'a', # why\n  \"new\",\n]"),
            ("allow = [\n\t# why\n\t'a' # so\n]", "allow = [\n\t# why\n\t'a', # so\n\t\"new\",\n]"),
            ("allow = [ # none\n]", "allow = [ # none\n    \"new\",\n]"),
            ("# why\nmode = 'ask'", "# why\nmode = 'ask'\nallow = [\"new\"]"),
            ("allow = ['NEW.']\ndeny = ['new', 'b']", "allow = ['NEW.']\ndeny = ['b']"),
            (
                "allow = ['new']\ndeny = [\n  'a', # why\n  'new',\n  'b',\n]",
                "allow = ['new']\ndeny = [\n  'a', # why\n  'b',\n]",
            ),
            (
                "allow = ['new']\ndeny = [\n  'a', # why\n  'new',\n]",
                "allow = ['new']\ndeny = [\n  'a', # why\n]",
            ),
        ] {
            let whole = |keys| {
                format!("# top\n[profiles.p]\n{keys}\n\n[profiles.p.secrets.A]\n")
                    .replace('\n', "\r\n")
            };
            fs::write(&saved.file, whole(before)).unwrap();
            saved.add(std::slice::from_ref(&new)).unwrap();
            assert_eq!(fs::read_to_string(&saved.file).unwrap(), whole(after));
        }
        SavedRules::of_profile(&saved.file, "other").add(&[new]).unwrap_err();
    }
}
