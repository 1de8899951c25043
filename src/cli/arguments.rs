//! Lets clap take what Go's flag package takes, and reports bad usage in one line.

use std::ffi::OsString;
use std::io::Write;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgAction, Command, Parser};

use super::help;

/// Parses the command line, or prints help or an error and returns the exit code.
pub fn parse<T: Parser>(arguments: Vec<OsString>) -> Result<T, i32> {
    let mut command = help::group_commands(T::command());
    let arguments = from_go_style(&command, arguments);
    let parsed = command
        .try_get_matches_from_mut(arguments)
        .and_then(|matches| T::from_arg_matches(&matches));
    parsed.map_err(|error| {
        if error.kind() == ErrorKind::DisplayHelp {
            let _ = error.print();
            return 0;
        }
        let _ = writeln!(std::io::stderr(), "{}; see `agentvm --help`", describe(&error));
        1
    })
}

fn describe(error: &clap::Error) -> String {
    let lacks_value =
        error.get(ContextKind::InvalidValue) == Some(&ContextValue::String(String::new()));
    let text = match error.get(ContextKind::InvalidArg) {
        // Podman looks for these words, to learn whether a flag exists.
        Some(flag) if lacks_value => format!("flag needs an argument: {flag}"),
        _ => {
            let rendered = error.to_string();
            let complaint =
                rendered.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            complaint.split_whitespace().collect::<Vec<_>>().join(" ")
        }
    };
    let near = [ContextKind::SuggestedSubcommand, ContextKind::SuggestedArg]
        .into_iter()
        .find_map(|kind| error.get(kind))
        .map(|names| format!(" (did you mean {names}?)"));
    agentvm_sys::errors::printable(&(text + &near.unwrap_or_default()))
}

/// Rewrites `-name` as `--name`, and `--switch=true` or `=false` as the switch or nothing. Where
/// a command ends in another's arguments, what follows its first operand is left alone.
fn from_go_style(mut command: &Command, arguments: Vec<OsString>) -> Vec<OsString> {
    let mut rest = arguments.into_iter();
    let mut rewritten: Vec<OsString> = rest.next().into_iter().collect();
    while let Some(argument) = rest.next() {
        let text = argument.to_str().unwrap_or_default();
        let word =
            text.strip_prefix("--").or(text.strip_prefix('-')).filter(|word| !word.is_empty());
        let Some(word) = word else {
            let subcommand = command.find_subcommand(text);
            let is_last = text == "--" || command.get_positionals().any(takes_the_rest);
            rewritten.push(argument);
            match subcommand {
                Some(subcommand) => command = subcommand,
                None if is_last => break,
                None => {}
            }
            continue;
        };
        let (name, value) =
            word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let is_named = |flag: &&Arg| {
            flag.get_long() == Some(name)
                || flag.get_short().is_some_and(|short| name == short.to_string())
        };
        let flag = command.get_arguments().find(is_named);
        let Some((flag, long)) = flag.zip(flag.and_then(Arg::get_long)) else {
            rewritten.push(argument);
            continue;
        };
        let value = match (flag.get_action().takes_values(), value) {
            (false, Some("false")) => continue,
            (false, Some("true")) => None,
            (true, None) if !flag.is_require_equals_set() => rest.next(),
            (_, value) => value.map(OsString::from),
        };
        let mut joined = OsString::from(format!("--{long}"));
        match value {
            Some(value) if value.is_empty() && empty_means_absent(command, flag) => continue,
            // Joined, so that a value may begin with a dash.
            Some(value) => joined.extend(["=".into(), value]),
            None => {}
        }
        rewritten.push(joined);
    }
    rewritten.extend(rest);
    rewritten
}

fn takes_the_rest(operand: &Arg) -> bool {
    operand.is_trailing_var_arg_set() || operand.is_allow_hyphen_values_set()
}

/// runc cannot tell an empty value from none. Our own flags can: an unset variable in
/// `--profile="$NAME"` must not start a container with no policy.
fn empty_means_absent(command: &Command, flag: &Arg) -> bool {
    const RUNC_COMMANDS: [&str; 7] =
        ["checkpoint", "create", "exec", "restore", "run", "spec", "update"];
    let is_runcs = RUNC_COMMANDS.contains(&command.get_name()) || flag.get_id() == "log";
    is_runcs && matches!(flag.get_action(), ArgAction::Set)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::super::Cli;
    use super::*;

    fn rewritten(line: &str) -> String {
        let arguments =
            from_go_style(&Cli::command(), line.split(' ').map(OsString::from).collect());
        Cli::try_parse_from(&arguments).unwrap();
        arguments.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn go_style_flags_are_accepted() {
        assert_eq!(
            rewritten("x -root run --debug=false restore -no-subreaper --detach=true -b dir id"),
            "x --root=run restore --no-subreaper --detach --bundle=dir id"
        );
        assert_eq!(rewritten("x update --memory -1 id"), "x update --memory=-1 id");
        assert_eq!(rewritten("x update id --cpu-quota -1"), "x update id --cpu-quota=-1");
    }

    #[test]
    fn an_empty_value_is_none_only_where_it_is_for_runc() {
        assert_eq!(rewritten("x --log= run --pid-file= --bundle  id"), "x run id");
        assert_eq!(rewritten("x update --memory= id"), "x update id");
        assert_eq!(
            rewritten("x --profile= exec --cwd= -u= -e= id ls"),
            "x --profile= exec --env= id ls"
        );
    }

    #[test]
    fn what_follows_the_id_belongs_to_the_container() {
        assert_eq!(rewritten("x exec -t id ls -tty --cwd"), "x exec --tty id ls -tty --cwd");
        assert_eq!(rewritten("x ps id -ef"), "x ps id -ef");
    }

    #[test]
    fn a_mistyped_command_or_flag_gets_a_suggestion() {
        let complaint = |line: &str| describe(&Cli::try_parse_from(line.split(' ')).unwrap_err());
        assert!(complaint("x docter").ends_with("(did you mean doctor?)"));
        assert!(complaint("x ls --jsn").ends_with("(did you mean --json?)"));
    }

    #[test]
    fn a_missing_value_is_reported_in_the_words_that_podman_knows() {
        let error = Cli::try_parse_from(["x", "restore", "--lsm-mount-context"]).unwrap_err();
        assert!(describe(&error).starts_with("flag needs an argument"));
    }
}
