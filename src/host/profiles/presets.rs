//! The built-in profiles, which are the files in `presets/`.

use anyhow::{Context, Result};

use super::layer::Layer;

macro_rules! embed {
    ($($name:literal),*) => {
        &[$(Preset { name: $name, text: include_str!(concat!("../../../presets/", $name, ".toml")) }),*]
    };
}

pub const PRESETS: &[Preset] = embed![
    "claude",
    "codex",
    "codex-login",
    "crates-io",
    "debian",
    "gemini",
    "gemini-login",
    "github",
    "gitlab",
    "go",
    "gradle",
    "maven",
    "npm",
    "pypi",
    "ubuntu"
];

/// A built-in profile that others can extend.
#[derive(Clone, Copy, Debug)]
pub struct Preset {
    pub name: &'static str,
    pub text: &'static str,
}

impl Preset {
    pub fn find(name: &str) -> Option<&'static Self> {
        PRESETS.iter().find(|preset| preset.name == name)
    }

    /// The comment on its first line.
    pub fn description(&self) -> &'static str {
        self.text.lines().next().unwrap_or_default().trim_start_matches("# ")
    }

    pub(super) fn layer(&self) -> Result<Layer> {
        let layer = Layer::from_standalone(self.text);
        let mut layer = layer.with_context(|| format!("the preset {}", self.name))?;
        layer.secrets.iter_mut().for_each(|secret| secret.is_optional = true);
        Ok(layer)
    }
}
