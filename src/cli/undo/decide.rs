//! `review`, which shows what a container changed and what was blocked, and asks what to do.

use std::io::{self, BufRead, IsTerminal, Write};

use agentvm_sys::errors::one_line;
use anyhow::Result;
use clap::Args;
use rustix::termios::{QueueSelector, tcflush};

use super::diff::{remark_on, to_json, write_commits, write_stat};
use super::remark;
use super::review::{Accept, Discard};
use super::selection::find;
use crate::audit::denied_hosts;
use crate::cli::audit::denied_table;
use crate::cli::figures::counted;
use crate::cli::pager::Pager;
use crate::cli::{Globals, print, print_json, print_lines};
use crate::undo::commands::review::{Diff, FileSummary};

/// A guest can try any number of names.
const MAX_HOSTS_SHOWN: usize = 10;

/// The arguments of `agentvm review`.
#[derive(Debug, Args)]
pub struct Review {
    /// Print the changes and the blocked hosts as one JSON object, and ask nothing
    #[arg(long)]
    json: bool,
    /// The container's name or id
    pub name: String,
}

/// What the owner can do with the edits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Decision {
    Accept,
    ReviewEach,
    Discard,
    Keep,
}

impl Decision {
    fn parse(answer: &str) -> Option<Self> {
        match answer.trim().to_lowercase().as_str() {
            "a" | "accept" => Some(Self::Accept),
            "r" | "review" => Some(Self::ReviewEach),
            "d" | "discard" => Some(Self::Discard),
            "k" | "keep" => Some(Self::Keep),
            _ => None,
        }
    }

    /// The end of the input, or an error in reading it, keeps the edits.
    fn ask() -> Result<Self> {
        // Keys that were meant for the agent decide nothing.
        tcflush(io::stdin(), QueueSelector::IFlush)?;
        loop {
            write!(io::stderr(), "[a]ccept, [r]eview file by file, [d]iscard, [k]eep for later? ")?;
            let Some(Ok(answer)) = io::stdin().lock().split(b'\n').next() else {
                return Ok(writeln!(io::stderr()).map(|()| Self::Keep)?);
            };
            if let Some(decision) = Self::parse(&String::from_utf8_lossy(&answer)) {
                return Ok(decision);
            }
        }
    }
}

impl Review {
    pub fn run(&self, globals: &Globals) -> Result<()> {
        let name = &self.name;
        if !self.show(globals)? || self.json {
            return Ok(());
        }
        let has_terminal = io::stdin().is_terminal() && io::stderr().is_terminal();
        loop {
            let decision = if has_terminal { Decision::ask()? } else { Decision::Keep };
            let (command, outcome) = match decision {
                Decision::Accept => ("accept", Accept::of(name, false).apply(globals)),
                Decision::ReviewEach => ("accept", Accept::of(name, true).apply(globals)),
                Decision::Discard => ("discard", Discard::of(name).run(globals).map(|()| true)),
                Decision::Keep => {
                    return print(format_args!(
                        "kept in the sandbox; to decide later, run: agentvm review {name}"
                    ));
                }
            };
            match outcome {
                // An undo would take back an earlier accept.
                Ok(false) => return Ok(()),
                Ok(true) => {
                    return print(format_args!(
                        "to take this back, run: agentvm {command} --undo {name}"
                    ));
                }
                Err(error) => remark(format_args!("agentvm: {}", one_line(&error))),
            }
        }
    }

    /// Returns whether there is anything to decide.
    fn show(&self, globals: &Globals) -> Result<bool> {
        let (name, named) = (&self.name, find(globals, &self.name)?);
        let last_start = humantime::parse_rfc3339(&named.info.created).ok();
        let blocked = denied_hosts(&named.data.audit_folder(), last_start)?;
        let mut diff = Diff::open(named, &[], false)?;
        let (commits, ignored, mut files) = (diff.commits(), diff.ignored(), Vec::new());
        diff.for_each_file(|file| FileSummary::of(file).map(|it| files.push(it)).map(|()| true))?;
        let has_changes = !files.is_empty() || !commits.is_empty();

        if self.json {
            let mut all = to_json(&files, &commits, ignored);
            all["blocked"] = serde_json::to_value(&blocked)?;
            print_json(&all.to_string())?;
        } else {
            if !blocked.is_empty() {
                print(format_args!("{name} was kept from {}:", counted(blocked.len(), "host")))?;
                print_lines(denied_table(&blocked[..blocked.len().min(MAX_HOSTS_SHOWN)]))?;
                if blocked.len() > MAX_HOSTS_SHOWN {
                    print(format_args!("to list all, run: agentvm audit --denied {name}"))?;
                }
                if blocked.iter().any(|host| !host.suggestions.is_empty()) {
                    print(format_args!("to allow one, run: agentvm allow --save {name} RULE"))?;
                }
            }
            print(format_args!(
                "{name} has changed{}",
                if has_changes { ":" } else { " nothing" }
            ))?;
            let mut out = Pager::open(false);
            write_commits(&commits, name, &mut out).and_then(|()| write_stat(&files, &mut out))?;
            out.finish()?;
            if let untracked @ [first, others @ ..] = &diff.removed_untracked()[..] {
                let more = if others.is_empty() { "" } else { ", ..." };
                let files = counted(untracked.len(), "file");
                print(format_args!(
                    "WARNING: removes {files} that git has no copy of: {first}{more}"
                ))?;
            }
            if ignored > 0 {
                let files = counted(ignored, "file");
                print(format_args!("left in the sandbox: changes to {files} that git ignores"))?;
            }
        }
        remark_on(&diff.left_out());
        diff.finish().map(|()| has_changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_answer_decides() {
        assert_eq!(Decision::parse(" A\r"), Some(Decision::Accept));
        assert_eq!(Decision::parse("discard"), Some(Decision::Discard));
        for unclear in ["", "y", "done", "add a test", "/exit"] {
            assert_eq!(Decision::parse(unclear), None);
        }
    }
}
