//! The six kinds of hook.

use agentvm_sys::hook::Hook;
use anyhow::{Context, Result};
use oci_spec::runtime as oci;
use serde::{Deserialize, Serialize};

/// The spec's hooks, by the step of the lifecycle at which they run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hooks {
    pub prestart: Vec<Hook>,
    pub create_runtime: Vec<Hook>,
    pub create_container: Vec<Hook>,
    pub start_container: Vec<Hook>,
    pub poststart: Vec<Hook>,
    pub poststop: Vec<Hook>,
}

impl Hooks {
    pub(super) fn translate(hooks: Option<&oci::Hooks>) -> Result<Self> {
        let Some(hooks) = hooks else { return Ok(Self::default()) };
        let list = |hooks: &Option<Vec<oci::Hook>>| {
            hooks.iter().flatten().map(translate).collect::<Result<_>>()
        };
        Ok(Self {
            prestart: list(hooks.prestart())?,
            create_runtime: list(hooks.create_runtime())?,
            create_container: list(hooks.create_container())?,
            start_container: list(hooks.start_container())?,
            poststart: list(hooks.poststart())?,
            poststop: list(hooks.poststop())?,
        })
    }
}

fn translate(hook: &oci::Hook) -> Result<Hook> {
    let timeout = hook.timeout().map(u64::try_from).transpose().ok();
    Ok(Hook {
        path: hook.path().clone(),
        args: hook.args().clone().unwrap_or_default(),
        env: hook.env().clone(),
        timeout_seconds: timeout
            .with_context(|| format!("the timeout of hook {:?} must be above zero", hook.path()))?,
    })
}
