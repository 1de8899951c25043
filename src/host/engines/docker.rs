//! Adds and removes our runtimes in Docker's `daemon.json`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};
use serde_json::{Map, Value, json};

use super::runtime_name::{RUNTIME, RuntimeName, is_ours};
use crate::host::paths;
use crate::jail::caller;

const DEFAULT: &str = "default-runtime";

/// The daemon that this user can run, and its file.
pub fn locate() -> Result<(&'static str, PathBuf)> {
    if caller::is_real_root() {
        return Ok(("dockerd", "/etc/docker/daemon.json".into()));
    }
    Ok(("dockerd-rootless.sh", paths::user_config_dir()?.join("docker/daemon.json")))
}

pub fn register(
    text: &str,
    runtime: RuntimeName<'_>,
    program: &str,
    config: Option<&Path>,
) -> Result<String> {
    let name = runtime.to_string();
    let mut new = parse(text)?;
    let entry = object(&mut new, "the whole file")?.entry("runtimes").or_insert(Value::Null);
    let entry = object(entry, "runtimes")?.entry(&name).or_insert(Value::Null);
    let entry = object(entry, &format!("runtimes.{name}"))?;
    // Docker refuses these beside a path.
    entry.retain(|key, _| key != "runtimeType" && key != "options");
    entry.insert("path".into(), program.into());
    let mut arguments = Vec::new();
    if let Some(config) = config {
        let plain = |c: char| c.is_alphanumeric() || "/._-+@".contains(c);
        let config = config.to_str().filter(|path| path.chars().all(plain)).with_context(|| {
            format!("Docker would pass {config:?} through a shell unquoted; choose a plainer path")
        })?;
        arguments.extend(["--config", config]);
    }
    arguments.extend(runtime.0.into_iter().flat_map(|profile| ["--profile", profile]));
    if !arguments.is_empty() {
        entry.insert("runtimeArgs".into(), json!(arguments));
    }
    rewrite(text, &new)
}

pub fn make_default(text: &str, runtime: &str) -> Result<String> {
    let mut new = parse(text)?;
    object(&mut new, "the whole file")?.insert(DEFAULT.into(), runtime.into());
    rewrite(text, &new)
}

pub fn unregister(text: &str, before_text: &str) -> Result<String> {
    let (mut new, before) = (parse(text)?, parse(before_text)?);
    let Some(file) = new.as_object_mut() else { return Ok(text.to_owned()) };
    let is_our_name = |name: &Value| name.as_str().is_some_and(is_ours);
    if file.get(DEFAULT).is_some_and(is_our_name) {
        match before.get(DEFAULT).filter(|old| !is_our_name(old)) {
            Some(old) => file.insert(DEFAULT.into(), old.clone()),
            None => file.shift_remove(DEFAULT),
        };
    }
    if let Some(runtimes) = file.get_mut("runtimes").and_then(Value::as_object_mut)
        && runtimes.keys().any(|name| is_ours(name))
    {
        runtimes.retain(|name, _| !is_ours(name));
        if runtimes.is_empty() && !before["runtimes"].is_object() {
            file.shift_remove("runtimes");
        }
    }
    let is_as_before = file.is_empty() && before.is_null() || new == before;
    if is_as_before && new != parse(text)? {
        Ok(before_text.to_owned())
    } else {
        rewrite(text, &new)
    }
}

/// `new`, laid out like `text`. That stays as it was typed if it says the same.
fn rewrite(text: &str, new: &Value) -> Result<String> {
    if *new == parse(text)? {
        return Ok(text.to_owned());
    }
    let mut bytes = Vec::new();
    let formatter = PrettyFormatter::with_indent(indentation(text).as_bytes());
    new.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))?;
    Ok(String::from_utf8(bytes)? + "\n")
}

pub fn registered(text: &str) -> Result<Option<String>> {
    Ok(parse(text)?["runtimes"][RUNTIME]["path"].as_str().map(str::to_owned))
}

pub fn is_default(settings: &Value) -> bool {
    settings[DEFAULT].as_str().is_some_and(is_ours)
}

pub fn parse(text: &str) -> Result<Value> {
    if text.trim().is_empty() {
        return Ok(Value::Null);
    }
    serde_json::from_str(text).map_err(|error| {
        anyhow!("the file is not JSON, so Docker cannot read it either; correct it first: {error}")
    })
}

fn object<'a>(value: &'a mut Value, name: &str) -> Result<&'a mut Map<String, Value>> {
    if value.is_null() {
        *value = json!({});
    }
    value
        .as_object_mut()
        .with_context(|| format!("{name} must be a JSON object; correct the file first"))
}

fn indentation(text: &str) -> &str {
    let leading = text.lines().filter_map(|line| Some(line.split_once('"')?.0));
    leading.into_iter().find(|start| !start.is_empty() && start.trim().is_empty()).unwrap_or("  ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn register(text: &str, program: &str, config: Option<&Path>) -> Result<String> {
        super::register(text, RuntimeName(None), program, config)
    }

    #[test]
    fn undoing_gives_the_text_back_but_for_later_edits() {
        for old in ["", "{}", r#"{"default-runtime":"crun","runtimes":{"crun":{}},"a":"\u00e9"}"#] {
            let new = make_default(&register(old, "/a", None).unwrap(), RUNTIME).unwrap();
            assert_eq!(parse(&new).unwrap()[DEFAULT], RUNTIME);
            assert_eq!(unregister(&new, old).unwrap(), old);

            let undone = unregister(&new.replacen('{', r#"{"debug": true,"#, 1), old).unwrap();
            assert!(undone.contains("debug") && !undone.contains(RUNTIME), "{undone}");
            assert_eq!(parse(&undone).unwrap()[DEFAULT], parse(old).unwrap()[DEFAULT]);
        }
    }

    #[test]
    fn foreign_keys_keep_their_order_and_indentation() {
        let old = "{\n\t\"z\": 1,\n\t\"runtimes\": {\n\t\t\"runsc\": {}\n\t},\n\t\"a\": \"é\"\n}";
        let new = register(old, "/bin/agentvm", None).unwrap();
        let ours = "{},\n\t\t\"agentvm\": {\n\t\t\t\"path\": \"/bin/agentvm\"\n\t\t}";
        assert_eq!(new, old.replace("{}", ours) + "\n");
    }

    #[test]
    fn a_registration_that_is_there_is_left_as_it_was_typed() {
        let old = r#"{"runtimes":{"agentvm":{"runtimeArgs":["--debug"],"path":"/a"}}}"#;
        assert_eq!(register(old, "/a", None).unwrap(), old);
        assert!(register(old, "/b", None).unwrap().contains("--debug"));
    }

    #[test]
    fn a_profile_is_a_runtime_of_its_own() {
        let new =
            super::register("", RuntimeName(Some("coding")), "/a", Some(Path::new("/c.toml")))
                .unwrap();
        let expected =
            json!({"path": "/a", "runtimeArgs": ["--config", "/c.toml", "--profile", "coding"]});
        assert_eq!(parse(&new).unwrap()["runtimes"], json!({"agentvm-coding": expected}));
    }

    #[test]
    fn an_empty_file_is_filled() {
        for old in ["", " \n", "{}", "null", r#"{"runtimes": null}"#] {
            let new = register(old, "/a", None).unwrap();
            assert_eq!(registered(&new).unwrap().as_deref(), Some("/a"), "{old:?}");
        }
    }

    #[test]
    fn a_broken_file_is_named_as_such() {
        for (old, reason) in [
            ("{\n// why\n}", "line 2"),
            ("[]", "the whole file must be"),
            (r#"{"runtimes": []}"#, "runtimes must be"),
        ] {
            let error = register(old, "/a", None).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }

    #[test]
    fn a_configuration_elsewhere_is_passed_if_a_shell_can_take_it() {
        let new = register("", "/a", Some(Path::new("/opt/c.toml"))).unwrap();
        let arguments = &parse(&new).unwrap()["runtimes"][RUNTIME]["runtimeArgs"];
        assert_eq!(*arguments, json!(["--config", "/opt/c.toml"]));
        assert!(register("", "/a", Some(Path::new("/my files/c.toml"))).is_err());
    }
}
