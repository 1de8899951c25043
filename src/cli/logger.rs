//! The program's logger. It writes a command's own records in runc's formats, one to a line, and
//! passes those of a [`Topic`] to the sandbox's debug log.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use agentvm_sys::errors::printable;
use anyhow::{Context, Result};
use log::{Level, LevelFilter, Metadata, Record};

use super::globals::{Globals, LogFormat};
use crate::debug_log::{self, Topic};

static LOGGER: OnceLock<Logger> = OnceLock::new();

/// Where and how the `log` macros' records are written.
struct Logger {
    file: Option<File>,
    format: LogFormat,
    /// For the command's own records. The debug log may raise the `log` crate's level above it.
    level: LevelFilter,
    began: SystemTime,
    /// A forked child closes the file, whose number may then come to mean another.
    owner: u32,
}

pub fn install(globals: &Globals) -> Result<()> {
    let open = |path| {
        let file = File::options().append(true).create(true).mode(0o644).open(path);
        file.with_context(|| format!("open the log {path:?}"))
    };
    let file = globals.log.as_ref().map(open).transpose()?;
    let level = if globals.debug { LevelFilter::Debug } else { LevelFilter::Info };
    let logger = Logger {
        level,
        file,
        format: globals.log_format,
        began: SystemTime::now(),
        owner: std::process::id(),
    };
    log::set_logger(LOGGER.get_or_init(|| logger))?;
    log::set_max_level(level);
    Ok(())
}

/// Logs the error that ends the command. With a log file, stderr gets it too, as plain text.
pub fn fatal(line: &str) {
    log::error!("{line}");
    if LOGGER.get().is_none_or(|logger| logger.file.is_some()) {
        let _ = writeln!(io::stderr(), "{line}");
    }
}

impl Logger {
    /// A step begins with its time in microseconds since the Unix epoch, unless it is now.
    fn timeline(&self, step: &str, now: SystemTime) -> String {
        let stamped = step.split_once(' ').and_then(|(at, step)| Some((at.parse().ok()?, step)));
        let (at, step) = stamped.map_or((now, step), |(at, step)| {
            (SystemTime::UNIX_EPOCH + Duration::from_micros(at), step)
        });
        format!(
            "timeline {:8.2} ms  {step}",
            at.duration_since(self.began).unwrap_or_default().as_secs_f64() * 1e3
        )
    }
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let (target, level) = (metadata.target(), metadata.level());
        match Topic::named(target) {
            Some(topic) => debug_log::is_enabled(topic, level),
            // Our dependencies' errors are not the command's.
            None => level <= self.level && (target == "timeline" || target.starts_with("agentvm")),
        }
    }

    fn log(&self, record: &Record<'_>) {
        if let Some(topic) = Topic::named(record.target()) {
            return debug_log::write(topic, record.level(), record.args());
        }
        if !self.enabled(record.metadata()) || std::process::id() != self.owner {
            return;
        }
        let (now, message) = (SystemTime::now(), record.args().to_string());
        let message =
            if record.target() == "timeline" { self.timeline(&message, now) } else { message };
        let line = format_record(self.format, record.level(), &message, now);
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => io::stderr().write_all(line.as_bytes()),
        };
    }

    fn flush(&self) {}
}

fn format_record(format: LogFormat, level: Level, message: &str, time: SystemTime) -> String {
    let level = match level {
        Level::Error => "error",
        Level::Warn => "warning",
        Level::Info => "info",
        Level::Debug | Level::Trace => "debug",
    };
    let (message, time) =
        (serde_json::Value::from(printable(message)), humantime::format_rfc3339_seconds(time));
    match format {
        LogFormat::Json => {
            format!("{{\"level\":\"{level}\",\"msg\":{message},\"time\":\"{time}\"}}\n")
        }
        LogFormat::Text => format!("time=\"{time}\" level={level} msg={message}\n"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_cannot_forge_another_record() {
        let record = |format| format_record(format, Level::Warn, "a\"}\n{", SystemTime::UNIX_EPOCH);
        assert_eq!(
            record(LogFormat::Json),
            concat!(r#"{"level":"warning","msg":"a\"}\\n{","time":"1970-01-01T00:00:00Z"}"#, "\n")
        );
        assert_eq!(
            record(LogFormat::Text),
            concat!(r#"time="1970-01-01T00:00:00Z" level=warning msg="a\"}\\n{""#, "\n")
        );
    }
}
