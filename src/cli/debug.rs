//! `agentvm debug`: prints one sandbox's log.

use std::io::Write;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use serde_json::json;

use super::globals::Globals;
use super::output::{emit_json, emit_line};
use super::sudo::Subject;
use crate::debug_log::{Filter, Level, Topic};
use crate::host::debug::DebugSession;

/// The arguments of `agentvm debug`.
#[derive(Debug, Args)]
#[command(override_usage = "agentvm debug [OPTIONS] NAME [TOPIC]...\n       \
                            agentvm debug [OPTIONS] --next [TOPIC]...")]
pub struct DebugArgs {
    /// Wait for the next sandbox that is created, and log it from its start
    #[arg(long)]
    next: bool,
    /// How much to log
    #[arg(long, default_value = "debug")]
    level: Level,
    /// Print JSON, one object to a line
    #[arg(long)]
    json: bool,
    /// The container's name, or the start of its id
    #[arg(required_unless_present = "next")]
    name: Option<String>,
    /// files, network, devices, monitor or kernel [default: all of them]
    #[arg(value_name = "TOPIC")]
    topics: Vec<String>,
}

impl DebugArgs {
    pub fn subject(&self) -> Subject<'_> {
        self.name.as_deref().filter(|_| !self.next).map_or(Subject::Next, Subject::Named)
    }

    pub fn run(mut self, globals: &Globals) -> Result<()> {
        if self.next {
            self.topics.extend(self.name.take());
        }
        let filter = Filter { level: self.level, topics: parse_topics(&self.topics)? };
        let tell = |text: &str| drop(writeln!(std::io::stderr(), "{text} Press Ctrl-C to stop."));
        let session = match &self.name {
            Some(name) => {
                let session = DebugSession::attach(globals.find(name)?, filter);
                let session = session.with_context(|| format!("cannot log {name:?}"))?;
                tell("The log is on.");
                Some(session)
            }
            None => DebugSession::await_next(filter, || tell("Waiting for the next sandbox."))?,
        };
        session.map_or(Ok(()), |session| {
            session.follow(|topic, text| {
                let now = humantime::format_rfc3339_millis(SystemTime::now());
                if self.json {
                    let line =
                        json!({"time": now.to_string(), "topic": topic.name(), "text": text});
                    return emit_json(&line.to_string());
                }
                emit_line(&format!("{now} {:<7} {text}", topic.name()))
            })
        })
    }
}

fn parse_topics(names: &[String]) -> Result<Vec<Topic>> {
    let parse = |name: &String| {
        let all = Topic::ALL.map(Topic::name).join(", ");
        Topic::named(name).ok_or_else(|| anyhow!("{name:?} is not a topic; the topics are {all}"))
    };
    if names.is_empty() { Ok(Topic::ALL.into()) } else { names.iter().map(parse).collect() }
}
