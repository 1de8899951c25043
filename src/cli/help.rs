//! Lists the commands in `agentvm --help` by task, which clap cannot do by itself.

use clap::Command;

/// Each heading with its commands, in the order of use. A test fails if a command is missing here.
const GROUPS: [(&str, &[&str]); 8] = [
    ("Run a coding agent", &["launch"]),
    ("Set up this host", &["setup", "doctor", "completions"]),
    ("Inspect sandboxes", &["ls", "top", "usage", "debug"]),
    ("Control what a sandbox reaches", &["policy", "audit", "approve", "allow", "deny", "rules"]),
    ("Review a container's edits", &["review", "diff", "accept", "discard", "refresh"]),
    ("Go back, copy and suspend", &["snapshot", "snapshots", "undo", "rewind", "fork", "suspend"]),
    ("Free disk space", &["prune"]),
    ("runc's commands, which container engines call", RUNC_COMMANDS),
];

const RUNC_COMMANDS: &[&str] = &[
    "create",
    "start",
    "run",
    "exec",
    "kill",
    "delete",
    "pause",
    "resume",
    "update",
    "checkpoint",
    "restore",
    "state",
    "list",
    "ps",
    "events",
    "features",
    "spec",
];

/// Gives the top-level command a help text with its subcommands under headings.
pub fn group_commands(command: Command) -> Command {
    let names = GROUPS.iter().flat_map(|(_, names)| *names);
    let width = names.map(|name| name.len()).max().unwrap_or_default();
    let mut template = String::from("{about}\n\n{usage-heading} {usage}\n");
    for (heading, names) in GROUPS {
        template += &format!("\n{heading}:\n");
        for name in names {
            let about = command.find_subcommand(name).and_then(Command::get_about);
            template += &format!("  {name:width$}  {}\n", about.cloned().unwrap_or_default());
        }
    }
    template += "\nOptions:\n{options}\n\nRun `agentvm help COMMAND` for a command's arguments.";
    command.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::super::Cli;
    use super::*;

    #[test]
    fn each_command_is_in_exactly_one_group() {
        let command = Cli::command();
        let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
        let mut shown: Vec<_> = shown.map(Command::get_name).collect();
        let mut grouped: Vec<_> = GROUPS.iter().flat_map(|(_, names)| *names).copied().collect();
        shown.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, shown);
    }

    /// The paths of the commands at or below this one that can be run and have no `--json`.
    fn lacking_json(command: &Command) -> Vec<String> {
        let below: Vec<_> =
            command.get_subcommands().filter(|it| it.get_name() != "help").collect();
        let has_json = command.get_arguments().any(|it| it.get_long() == Some("json"));
        match (below.is_empty(), has_json) {
            (true, true) => Vec::new(),
            (true, false) => vec![command.get_name().into()],
            (false, _) => (below.into_iter().flat_map(lacking_json))
                .map(|path| format!("{} {path}", command.get_name()))
                .collect(),
        }
    }

    #[test]
    fn every_command_of_ours_has_json_and_none_of_runcs() {
        let mut command = Cli::command();
        // This hands each global flag down to the subcommands.
        command.build();
        // The first two only write files for other programs.
        let exempt = ["completions", "man-pages"].iter().chain(RUNC_COMMANDS);
        let mut exempt: Vec<_> = exempt.map(|name| format!("agentvm {name}")).collect();
        let mut lacking = lacking_json(&command);
        exempt.sort();
        lacking.sort();
        assert_eq!(lacking, exempt);
    }

    #[test]
    fn commands_for_people_come_before_those_of_runc() {
        let help = group_commands(Cli::command()).render_help().to_string();
        let (ours, rest) = help.split_once("runc's commands").unwrap();
        let (runcs, options) = rest.split_once("Options:").unwrap();
        assert!(ours.starts_with("An OCI runtime"), "{help}");
        assert!(ours.contains("Inspect sandboxes:\n  ls           List the sandboxes"), "{help}");
        assert!(runcs.contains("\n  create       Create a container"), "{help}");
        assert!(!ours.contains("\n  create ") && options.contains("--root"), "{help}");
    }
}
