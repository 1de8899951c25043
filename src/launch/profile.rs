//! Puts together a launch's profile, from presets and the caller's own files.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::agent::Agent;
use super::keys::Keys;
use super::project::resolved;
use crate::host::config::Config;
use crate::host::paths;
use crate::host::profiles::{self, Layer, Stack};
use crate::plan::Profile;
use crate::policy::{Secret, SecretSource};

pub const NAME: &str = "launch";
const DEFAULTS: &str = r#"
extends = ["npm", "pypi", "crates-io", "go", "maven", "gradle", "debian", "ubuntu"]
review = true
snapshots = "turns"
"#;

/// A launch's profile, but for which of its secrets have keys.
pub struct ProfileDraft(Stack);

/// Where the layers of the profile are, besides the agent's file.
pub struct Sources<'a> {
    /// The caller's own folder of settings.
    pub config_dir: &'a Path,
    pub project: &'a Path,
    /// The values of `--config` and `--profile`.
    pub config: Option<&'a Path>,
    pub profile: Option<&'a str>,
}

impl ProfileDraft {
    pub fn compose(agent: &Agent, sources: &Sources<'_>) -> Result<Self> {
        let mut stack = Stack::default();
        // A profile of the configuration may have a preset's name, and is not meant here.
        let defaults = Layer::from_file(DEFAULTS, Path::new("/"), &[])?;
        for layer in [Layer::extending(&agent.extends), defaults, agent.profile.clone()] {
            stack.push(layer, &Default::default())?;
        }
        let config = Config::read(&paths::find_config(sources.config)?);
        // Root's file may be closed to this user, who needs it only to name a profile.
        let config = if sources.profile.is_some() { config? } else { config.unwrap_or_default() };
        let named = config.unwrap_or_default().profiles;
        stack.push(Layer::read(&sources.config_dir.join("launch.toml"))?, &named)?;
        stack.push(Layer::extending(sources.profile), &named)?;
        stack.push(profiles::project_layer(sources.project)?, &named)?;
        Ok(Self(stack))
    }

    /// Every secret that the profile could have.
    pub fn secrets(&self) -> Result<Vec<Secret>> {
        Ok(self.0.clone().finish(NAME, |_| true)?.policy.secrets)
    }

    /// The project is under review whatever the layers say, and the guest's `home` is not.
    pub fn finish(
        &self,
        agent: &Agent,
        keys: &Keys,
        project: &Path,
        home: &str,
    ) -> Result<Profile> {
        let with_presets = |presets: &[String]| {
            let mut stack = self.0.clone();
            stack.push(Layer::extending(presets), &Default::default())?;
            let mut profile = stack.finish(NAME, |variable| keys.has(variable))?;
            keys.apply(agent, &mut profile.policy.secrets).map(|()| profile)
        };
        let mut profile = with_presets(&[])?;
        if !profile.policy.secrets.iter().any(|secret| agent.keys.contains(&secret.name)) {
            profile = with_presets(&agent.login_extends)?;
        }
        for Secret { name, source, .. } in &profile.policy.secrets {
            if let SecretSource::File(file) = source
                && resolved(file).starts_with(project)
            {
                bail!(
                    "the agent could read the secret {name} in {}; move the file",
                    file.display()
                );
            }
        }
        for path in ["/".into(), project.to_string_lossy().into_owned()] {
            profile.review.retain(|other| *other != path);
            profile.review.push(path);
        }
        profile.direct.push(home.into());
        Ok(profile)
    }
}

/// The profile as the runtime gets it, which names no file and no command.
pub fn for_runtime(profile: &Profile) -> Result<String> {
    let mut profile = profile.clone();
    profile.policy.ca_file = None;
    for secret in &mut profile.policy.secrets {
        secret.source = SecretSource::Env(secret.name.clone());
    }
    let text = profiles::to_toml(&profile)?;
    // A path that came back changed could leave the project out of the review.
    let again = profiles::from_toml(NAME, &text)?;
    ensure!(
        (again.review, again.direct) == (profile.review, profile.direct),
        "a profile cannot name this project's path or $HOME; rename the folder"
    );
    Ok(text)
}
