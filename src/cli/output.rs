//! Standard output. Text from a guest, an image or a user cannot steer a terminal through it.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use agentvm_sys::errors::{printable, steers};
use anyhow::{Context, Result};
use serde::Serialize;

/// Prints one line, whatever the text holds.
pub fn print(line: impl Display) -> Result<()> {
    emit(&printable(&line.to_string())).map(drop)
}

/// Prints text whose line ends are all ours.
pub fn print_lines(text: impl Display) -> Result<()> {
    let lines: Vec<_> = text.to_string().split('\n').map(printable).collect();
    emit(&lines.join("\n")).map(drop)
}

pub fn print_json(json: &str) -> Result<()> {
    emit_json(json).map(drop)
}

/// Prints all of a command's output under `--json`.
pub fn print_value(value: &impl Serialize) -> Result<()> {
    print_json(&serde_json::to_string_pretty(value)?)
}

/// Tells the user something that is no part of the command's output.
pub fn remark(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", printable(&text.to_string()));
}

/// Like [`print`], and returns whether anyone still reads.
pub fn emit_line(line: &str) -> Result<bool> {
    emit(&printable(line))
}

/// Like [`print_json`], and returns whether anyone still reads.
pub fn emit_json(json: &str) -> Result<bool> {
    emit(&inert_json(json))
}

/// JSON that means the same. serde_json escapes only the controls below a space, and a terminal
/// obeys more than those.
pub fn inert_json(json: &str) -> String {
    let mut inert = String::with_capacity(json.len());
    for c in json.chars() {
        if c > ' ' && steers(c) {
            inert += &format!("\\u{:04x}", u32::from(c));
        } else {
            inert.push(c);
        }
    }
    inert
}

/// Unlike `println!`, this does not panic if the reader has gone.
fn emit(text: &str) -> Result<bool> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("write to standard output"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_every_character_and_steers_with_none() {
        let all = serde_json::json!({"text": ('\0'..=char::MAX).collect::<String>()});
        let inert = inert_json(&format!("{all:#}"));
        assert_eq!(inert.matches(steers).collect::<String>(), "\n\n");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&inert).unwrap(), all);
    }
}
