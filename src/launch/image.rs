//! Builds an agent's image with the user's engine, from a recipe that is part of this program.

use std::io::{self, Write};
use std::process::Stdio;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::agent::Agent;
use crate::engine::Client;

const BASE: &str = include_str!("../../agents/Dockerfile");
/// Differs in each build, so that the engine's cache gives the shared layers but not an old agent.
const BUILD_TIME: &str = "AGENTVM_BUILD_TIME";

/// Changes with the recipe, so that an image is built once for each.
pub fn name(agent: &Agent) -> String {
    let hash = format!("{:x}", Sha256::digest(recipe(agent)));
    format!("localhost/agentvm-{}:{}", agent.name, &hash[..12])
}

/// Builds the image unless the engine has it, and returns its name.
pub fn ensure(client: Client, agent: &Agent) -> Result<String> {
    let name = name(agent);
    if !client.has_image(&name)? {
        build(client, agent, &name)?;
    }
    Ok(name)
}

fn recipe(agent: &Agent) -> String {
    let mut recipe = BASE.to_owned();
    if !agent.install.is_empty() {
        recipe += &format!("ARG {BUILD_TIME}\n");
    }
    for command in &agent.install {
        // As JSON, a command may have several lines.
        recipe += &format!("RUN {}\n", serde_json::json!(["/bin/sh", "-ec", command]));
    }
    recipe
}

fn build(client: Client, agent: &Agent, name: &str) -> Result<()> {
    let program = client.program;
    let context = tempfile::tempdir().context("make a folder to build the image in")?;
    std::fs::write(context.path().join("Dockerfile"), recipe(agent)).context("write the recipe")?;
    let mut command = client.command();
    command.args(["build", "--force-rm", "--tag", name]);
    if !agent.install.is_empty() {
        let now = humantime::format_rfc3339_seconds(SystemTime::now());
        command.arg(format!("--build-arg={BUILD_TIME}={now}"));
    }
    let _ = writeln!(io::stderr(), "Building {name}. This happens once, and takes a few minutes.");
    let status = command.arg(context.path()).stdin(Stdio::null()).stdout(io::stderr()).status();
    ensure!(
        status.with_context(|| format!("run {program}"))?.success(),
        "{program} could not build {name}; fix the cause above and try again, or choose an image with --image"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agent(text: &str) -> Agent {
        Agent::parse("mine", &format!("version = 1\n{text}")).unwrap()
    }

    #[test]
    fn the_name_changes_only_with_the_recipe() {
        let plain = name(&agent(""));
        assert!(plain.starts_with("localhost/agentvm-mine:"), "{plain}");
        assert_eq!(plain, name(&agent("command = ['x']\nenv.A = 'b'")));
        assert_ne!(plain, name(&agent("install = ['true']")));
    }

    #[test]
    fn a_command_of_several_lines_is_one_step_after_the_shared_ones() {
        let recipe = recipe(&agent(r#"install = ["a \"b\"\nFROM c"]"#));
        let own: Vec<_> = recipe.strip_prefix(BASE).unwrap().lines().collect();
        assert_eq!(own, ["ARG AGENTVM_BUILD_TIME", r#"RUN ["/bin/sh","-ec","a \"b\"\nFROM c"]"#]);
    }
}
