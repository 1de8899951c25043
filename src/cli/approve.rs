//! `agentvm approve`: shows the requests that wait in ask mode, and takes the owner's answers.

use std::io::{IsTerminal, Write, stdin, stdout};
use std::time::Duration;

use agentvm_sys::errors::{one_line, printable};
use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::termios::{QueueSelector, tcflush};
use serde::Serialize;

use super::output::print_value;
use super::sudo::Subject;
use super::{Globals, print, print_lines, table};
use crate::container::{Id, Store};
use crate::policy::Question;
use crate::profile::{self, Answer};
use crate::sandboxes::{self, Sandbox};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The arguments of `agentvm approve`.
#[derive(Debug, Args)]
pub struct Approve {
    /// Print JSON: the open questions, or the one that was answered
    #[arg(long)]
    json: bool,
    /// Let through the requests that wait for this question
    #[arg(long, value_name = "QUESTION", group = "answer")]
    once: Option<String>,
    /// Allow this question's host and port from now on
    #[arg(long, value_name = "QUESTION", group = "answer")]
    always: Option<String>,
    /// Deny this question's host and port from now on
    #[arg(long, value_name = "QUESTION", group = "answer")]
    never: Option<String>,
    /// Only the sandbox with this name, or whose id begins so
    name: Option<String>,
}

/// An open question, with the sandbox that asks it.
struct Pending<'a> {
    sandbox: &'a Sandbox,
    question: Question,
}

/// One question in the JSON output.
#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    question: &'a Question,
    sandbox: &'a str,
    sandbox_id: &'a Id,
}

impl Approve {
    /// On a terminal it also waits for sandboxes that have yet to start.
    pub fn subject(&self) -> Subject<'_> {
        let waits = !self.json && self.answer().is_none() && stdin().is_terminal();
        match &self.name {
            Some(name) => Subject::Named(name),
            None if waits => Subject::Next,
            None => Subject::All,
        }
    }

    pub fn run(self, globals: &Globals) -> Result<()> {
        let sandboxes = self.sandboxes(globals)?;
        let all = pending(&sandboxes);
        if let Some((id, answer)) = self.answer() {
            let pending = all.iter().find(|it| it.question.id == id).with_context(|| {
                format!("the question {id:?} is not open; `agentvm approve` shows those that are")
            })?;
            let outcome = pending.answer(answer)?;
            return match self.json {
                true => print_value(&pending.row()),
                false => print(outcome),
            };
        }
        if self.json {
            let rows: Vec<_> = all.iter().map(Pending::row).collect();
            return print_value(&rows);
        }
        if stdin().is_terminal() && stdout().is_terminal() {
            return self.converse(globals, &sandboxes);
        }
        print_lines(table::render(["QUESTION", "SANDBOX", "HOST"], all.iter().map(Pending::cells)))
    }

    fn answer(&self) -> Option<(&str, Answer)> {
        [(&self.once, Answer::Once), (&self.always, Answer::Always), (&self.never, Answer::Never)]
            .into_iter()
            .find_map(|(id, answer)| Some((id.as_deref()?, answer)))
    }

    /// The sandbox that was named, or else all that are in ask mode.
    fn sandboxes(&self, globals: &Globals) -> Result<Vec<Sandbox>> {
        let Some(name) = &self.name else { return asking(globals) };
        let sandbox = sandboxes::find(globals.sandboxes()?, name)?;
        ensure!(
            profile::asks(&sandbox.container),
            "{name} asks no questions; start it under a profile that has mode = \"ask\""
        );
        Ok(vec![sandbox])
    }

    /// Asks each question as it comes, until the input ends or the named sandbox stops.
    fn converse(&self, globals: &Globals, named: &[Sandbox]) -> Result<()> {
        print("Waiting for requests that no rule covers. Press Ctrl-C to stop.")?;
        let mut skipped: Vec<Question> = Vec::new();
        loop {
            let mut sandboxes = asking(globals)?;
            if let (Some(name), [named]) = (&self.name, named) {
                sandboxes.retain(|it| it.container.record.id == named.container.record.id);
                if sandboxes.is_empty() {
                    return print(format_args!("{name} has stopped."));
                }
            }
            let all = pending(&sandboxes);
            skipped.retain(|question| all.iter().any(|it| it.question == *question));
            let Some(pending) = all.iter().find(|it| !skipped.contains(&it.question)) else {
                std::thread::sleep(POLL_INTERVAL);
                continue;
            };
            let Some(line) = prompt(pending)? else { return print("") };
            let answer = match line.trim().to_lowercase().as_str() {
                "o" | "once" => Answer::Once,
                "a" | "always" => Answer::Always,
                "n" | "never" => Answer::Never,
                "s" | "skip" => {
                    skipped.push(pending.question.clone());
                    continue;
                }
                _ => continue,
            };
            print(pending.answer(answer).unwrap_or_else(|error| one_line(&error)))?;
        }
    }
}

impl Pending<'_> {
    /// Returns a sentence that says what was done.
    fn answer(&self, answer: Answer) -> Result<String> {
        let Self { sandbox: Sandbox { container, name, root, .. }, question } = self;
        profile::answer(&Store::new(root.clone()).lock(&container.record.id)?, question, answer)?;
        Ok(match answer {
            Answer::Once => format!("{name} may reach {question} this once."),
            Answer::Always => format!("{name} may reach {question} from now on."),
            Answer::Never => format!("{name} may not reach {question}."),
        })
    }

    fn row(&self) -> Row<'_> {
        let Self { sandbox, question } = self;
        Row { question, sandbox: &sandbox.name, sandbox_id: &sandbox.container.record.id }
    }

    fn cells(&self) -> [String; 3] {
        [self.question.id.clone(), self.sandbox.name.clone(), self.question.to_string()]
    }
}

fn asking(globals: &Globals) -> Result<Vec<Sandbox>> {
    Ok(globals.sandboxes()?.into_iter().filter(|it| profile::asks(&it.container)).collect())
}

fn pending(sandboxes: &[Sandbox]) -> Vec<Pending<'_>> {
    let mut all = Vec::new();
    for sandbox in sandboxes {
        match profile::open_questions(&sandbox.container) {
            Ok(open) => all.extend(open.into_iter().map(|question| Pending { sandbox, question })),
            // A broker that has gone has no questions, and its sandbox is about to stop.
            Err(error) => log::debug!("ask {} for questions: {}", sandbox.name, one_line(&error)),
        }
    }
    all
}

/// Shows one question and reads a line, or `None` at the end of the input.
///
/// A guest must not get an answer that was meant for another question. So whatever was typed before
/// is dropped, and the question stays on the screen even after it has expired.
fn prompt(Pending { sandbox, question }: &Pending<'_>) -> Result<Option<String>> {
    tcflush(stdin(), QueueSelector::IFlush).context("clear the terminal's input")?;
    let text =
        format!("{} wants {question}. Allow (o)nce, (a)lways, (n)ever, or (s)kip? ", sandbox.name);
    write!(stdout(), "{}", printable(&text)).and_then(|()| stdout().flush())?;
    let mut line = String::new();
    let len = stdin().read_line(&mut line).context("read the answer")?;
    Ok((len > 0).then_some(line))
}
