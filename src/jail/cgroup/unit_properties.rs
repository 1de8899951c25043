//! Turns the annotations `org.systemd.property.NAME` into properties of a sandbox's scope.
//!
//! An image can set annotations under some engines, and a property such as `ExecStartPre` runs a
//! program on the host. So only those that say how and when the scope stops are taken.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::bus::Value;

const PREFIX: &str = "org.systemd.property.";

/// Those of the annotations that are meant for systemd, by the property's name.
pub fn select(annotations: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let property =
        |(key, text): (&String, &String)| Some((key.strip_prefix(PREFIX)?.into(), text.clone()));
    annotations.iter().filter_map(property).collect()
}

/// The property's name on the bus, and its value. `text` is in GVariant's notation, as for runc.
pub fn parse<'a>(name: &'a str, text: &str) -> Result<(&'a str, Value)> {
    let text = text.trim();
    let (on_bus, value) = match name {
        "After" | "Before" => (name, strings(text)),
        "CollectMode" => (name, string(text)),
        "DefaultDependencies" => (name, text.parse().ok().map(Value::Bool)),
        "KillSignal" => (name, number(text).map(Value::I32)),
        "TimeoutStopUSec" => (name, number(text).map(Value::U64)),
        "TimeoutStopSec" => {
            let microseconds = number(text).and_then(|seconds: u64| seconds.checked_mul(1_000_000));
            ("TimeoutStopUSec", microseconds.map(Value::U64))
        }
        _ => bail!("the annotation {:?} is not supported; remove it", format!("{PREFIX}{name}")),
    };
    let problem = || format!("the annotation {PREFIX}{name} cannot be {text:?}; correct its value");
    Ok((on_bus, value.with_context(problem)?))
}

fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    let types = ["int32 ", "int64 ", "uint32 ", "uint64 "];
    types.iter().find_map(|name| text.strip_prefix(name)).unwrap_or(text).trim().parse().ok()
}

/// No value that is taken needs an escape.
fn string(text: &str) -> Option<Value> {
    let inside = |quote| text.trim().strip_prefix(quote)?.strip_suffix(quote);
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:@".contains(c);
    inside('\'').or(inside('"')).filter(|it| it.chars().all(is_plain)).map(Value::text)
}

fn strings(text: &str) -> Option<Value> {
    let items = text.strip_prefix('[')?.strip_suffix(']')?.split(',');
    Some(Value::Array("s", items.map(string).collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_podman_and_crio_send_is_passed_on() {
        let units = Value::Array("s", vec![Value::text("crio.service"), Value::text("a.mount")]);
        for (name, text, value) in [
            ("KillSignal", "15", Value::I32(15)),
            ("TimeoutStopUSec", "uint64 30000000", Value::U64(30_000_000)),
            ("DefaultDependencies", "true", Value::Bool(true)),
            ("CollectMode", "'inactive-or-failed'", Value::text("inactive-or-failed")),
            ("After", "['crio.service', \"a.mount\"]", units),
        ] {
            assert_eq!(parse(name, text).unwrap(), (name, value));
        }
        let seconds = parse("TimeoutStopSec", "2").unwrap();
        assert_eq!(seconds, ("TimeoutStopUSec", Value::U64(2_000_000)));
    }

    #[test]
    fn any_other_property_and_a_bad_value_are_refused_by_name() {
        for (name, text) in [
            ("ExecStartPre", "[('/bin/true', ['true'], false)]"),
            ("Wants", "['a.service']"),
            ("Delegate", "false"),
            ("After", "['a\0b']"),
            ("CollectMode", "'"),
            ("TimeoutStopSec", "18446744073709551615"),
        ] {
            let error = parse(name, text).unwrap_err().to_string();
            assert!(error.contains(&format!("{PREFIX}{name}")), "{error}");
        }
    }
}
