//! Adds and removes our runtimes in Podman's `containers.conf`.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toml_edit::{Array, DocumentMut, Item, RawString, Value, value};

use super::runtime_name::{RUNTIME, is_ours};
use crate::host::toml::{self, TomlEditor};
use crate::host::{edit, paths};
use crate::jail::caller;

const SYSTEM_FILE: &str = "/etc/containers/containers.conf";
const VENDOR_FILE: &str = "/usr/share/containers/containers.conf";

/// The lists that we belong on, with Podman's built-in members: a list in a file replaces those.
const LISTS: [(&str, &[&str]); 2] = [
    ("runtime_supports_json", &["crun", "runc", "kata", "runsc", "youki", "krun", "ocijail"]),
    ("runtime_supports_nocgroup", &["crun", "krun"]),
];

fn sole_file() -> Option<PathBuf> {
    env::var_os("CONTAINERS_CONF").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The program, and the file that this user's settings go in.
pub fn locate() -> Result<(&'static str, PathBuf)> {
    let file = match sole_file() {
        Some(file) => file,
        None if caller::is_real_root() => SYSTEM_FILE.into(),
        None => paths::user_config_dir()?.join("containers/containers.conf"),
    };
    Ok(("podman", file))
}

/// The files whose keys `file` overrides, the strongest first.
pub fn lower_layers(file: &Path) -> Vec<DocumentMut> {
    let read = |path: &Path| Some(toml::parse(&edit::read_text(path).ok()?).ok()?.into_mut());
    let paths = [SYSTEM_FILE, VENDOR_FILE].map(Path::new).into_iter();
    paths.filter(|&path| path != file && sole_file().is_none()).filter_map(read).collect()
}

/// What a list holds where the file does not set it.
fn inherited(key: &str, built_in: &[&str], lower_layers: &[DocumentMut]) -> Vec<String> {
    match lower_layers.iter().find_map(|file| file.get("engine")?.get(key)?.as_array()) {
        Some(list) => names(list),
        None => built_in.iter().map(|&name| name.to_owned()).collect(),
    }
}

fn names(list: &Array) -> Vec<String> {
    list.iter().filter_map(Value::as_str).map(str::to_owned).collect()
}

pub fn register(
    text: &str,
    runtime: &str,
    program: &str,
    lower_layers: &[DocumentMut],
) -> Result<String> {
    let mut editor = TomlEditor::parse(text)?;
    let engine = toml::table(editor.root(), &["engine"])?;
    for (key, built_in) in LISTS {
        let new = || value(Array::from_iter(inherited(key, built_in, lower_layers)));
        let list = engine.entry(key).or_insert_with(new).as_array_mut();
        let list =
            list.with_context(|| format!("engine.{key} must be a list; correct the file first"))?;
        if !list.iter().any(|name| name.as_str() == Some(runtime)) {
            append(list, runtime);
        }
    }
    let runtimes = toml::table(engine, &["runtimes"])?;
    if runtimes.get(runtime).and_then(first_path) != Some(program) {
        toml::set(runtimes, runtime, Array::from_iter([program]));
    }
    Ok(editor.text())
}

pub fn make_default(text: &str, runtime: &str) -> Result<String> {
    let mut editor = TomlEditor::parse(text)?;
    toml::set(toml::table(editor.root(), &["engine"])?, "runtime", runtime);
    Ok(editor.text())
}

pub fn unregister(text: &str, before_text: &str, lower_layers: &[DocumentMut]) -> Result<String> {
    let (mut editor, before) = (TomlEditor::parse(text)?, toml::parse(before_text)?.into_mut());
    let Some(engine) = toml::get_table(editor.root(), &["engine"]) else {
        return Ok(text.to_owned());
    };
    for (key, built_in) in LISTS {
        let Some(list) = engine.get_mut(key).and_then(Item::as_array_mut) else { continue };
        let mut original = inherited(key, built_in, lower_layers);
        original.retain(|name| !is_ours(name));
        let was_absent = toml::get(before.as_table(), &["engine", key]).is_none();
        if remove_ours(list) && was_absent && names(list) == original {
            engine.remove(key);
        }
    }
    if let Some(runtimes) = toml::get_table(engine, &["runtimes"]) {
        toml::remove_keys(runtimes, is_ours);
    }
    toml::restore_value(editor.root(), before.as_table(), &["engine", "runtime"], is_ours);
    if editor.text() == text {
        return Ok(text.to_owned());
    }
    toml::prune(editor.root(), before.as_table(), &["engine", "runtimes"]);
    editor.keep_heading_of(before_text);
    Ok(editor.text())
}

pub fn registered(text: &str, lower_layers: &[DocumentMut]) -> Result<Option<String>> {
    let own = toml::parse(text)?.into_mut();
    let path = |file: &DocumentMut| {
        first_path(file.get("engine")?.get("runtimes")?.get(RUNTIME)?).map(str::to_owned)
    };
    Ok([&own].into_iter().chain(lower_layers).find_map(path))
}

fn first_path(paths: &Item) -> Option<&str> {
    paths.as_array()?.get(0)?.as_str()
}

/// In a list of one name to a line, the new name gets a line too, below any remark on the last.
fn append(list: &mut Array, name: &str) {
    let before_last = list.iter().last().and_then(|last| last.decor().prefix()?.as_str());
    let indentation = before_last.and_then(|space| Some(space.rsplit_once('\n')?.1));
    let remark = list.trailing().as_str().and_then(|space| space.rsplit_once('\n'));
    match indentation.zip(remark) {
        Some((indentation, (remark, end))) => {
            let (prefix, end) = (format!("{remark}\n{indentation}"), format!("\n{end}"));
            list.push_formatted(Value::from(name).decorated(prefix, ""));
            list.set_trailing(end);
        }
        None => list.push(name),
    }
}

/// The inverse of [`append`], for all our names. Returns whether there were any.
fn remove_ours(list: &mut Array) -> bool {
    let len = list.len();
    for index in (0..len).rev() {
        if !list.get(index).and_then(Value::as_str).is_some_and(is_ours) {
            continue;
        }
        let removed = list.remove(index);
        let space = removed.decor().prefix().and_then(RawString::as_str).unwrap_or_default();
        let Some((remark, _)) = space.rsplit_once('\n') else { continue };
        let after_remark = |rest: Option<&str>| format!("{remark}{}", rest.unwrap_or("\n"));
        match list.get_mut(index).map(Value::decor_mut) {
            Some(next) => next.set_prefix(after_remark(next.prefix().and_then(RawString::as_str))),
            None => list.set_trailing(after_remark(list.trailing().as_str())),
        }
    }
    list.len() < len
}

#[cfg(test)]
mod tests {
    use super::*;

    fn register(text: &str, program: &str, lower_layers: &[DocumentMut]) -> Result<String> {
        super::register(text, RUNTIME, program, lower_layers)
    }

    #[test]
    fn undoing_gives_the_text_back() {
        for old in [
            "",
            "# Only a remark.\n",
            "[containers]\nx = 1\n",
            "[engine]\nruntime = 'crun' # fast\n\n[engine.runtimes]\n",
            "engine.runtime = 'crun'\n",
            "[engine]\nruntime_supports_json = [\n  'crun', # fast\n]\n",
        ] {
            let new = register(old, "/a", &[]).unwrap();
            let new = super::register(&new, "agentvm-ci", "/l", &[]).unwrap();
            let new = make_default(&new, "agentvm-ci").unwrap();
            assert_eq!(unregister(&new, old, &[]).unwrap(), old);
        }
    }

    #[test]
    fn undoing_keeps_what_the_owner_has_changed_since() {
        let new = make_default(&register("", "/a", &[]).unwrap(), RUNTIME).unwrap();
        let edited = new.replace("runtime = \"agentvm\"", "runtime = \"crun\"");
        let undone = unregister(&edited.replace("\"kata\"", "\"mine\""), "", &[]).unwrap();
        assert!(undone.contains("runtime = \"crun\"") && !undone.contains(RUNTIME), "{undone}");
        assert!(list(&undone, "runtime_supports_json").contains(&"mine".to_owned()));
    }

    fn list(text: &str, key: &str) -> Vec<String> {
        let document = toml::parse(text).unwrap();
        let names = document["engine"][key].as_array().unwrap().iter();
        names.map(|name| name.as_str().unwrap().to_owned()).collect()
    }

    #[test]
    fn comments_and_foreign_keys_stay_where_they_are() {
        let old = r#"# Ours.
[engine] # tuned
runtime_supports_json = [
  "crun", # fast
]
runtime_supports_nocgroup = ["crun"]

[engine.runtimes]
# Moved in May.
agentvm = ["/old"] # here
runsc = ["/r"]

[network]
# The end.
"#;
        let expected = (old.replace("fast\n", "fast\n  \"agentvm\",\n").replace("/old", "/new"))
            .replace(r#"["crun"]"#, r#"["crun", "agentvm"]"#);
        assert_eq!(register(old, "/new", &[]).unwrap(), expected);
    }

    #[test]
    fn every_spelling_of_a_table_is_registered_once() {
        for old in [
            "",
            "# Only a remark.",
            "[containers]\nx = 1",
            "[engine.runtimes]\nrunsc = ['/r']\n",
            "engine.runtime = 'crun'\n",
            "engine = { runtime = 'crun' }\n",
            "[engine]\nruntimes.runsc = ['/r']\n",
        ] {
            let new = register(old, "/a", &[]).unwrap();
            assert_eq!(registered(&new, &[]).unwrap().as_deref(), Some("/a"), "{new}");
            assert_eq!(list(&new, "runtime_supports_nocgroup"), ["crun", "krun", "agentvm"]);
            assert_eq!(register(&new, "/a", &[]).unwrap(), new);
        }
    }

    #[test]
    fn a_new_list_begins_as_the_one_that_it_hides() {
        let lower = "[engine]\nruntime_supports_json = ['mine']".parse().unwrap();
        let new = register("", "/a", &[lower]).unwrap();
        assert_eq!(list(&new, "runtime_supports_json"), ["mine", "agentvm"]);
    }

    #[test]
    fn a_broken_file_is_named_as_such() {
        for (old, reason) in [("\n[engine", "line 2"), ("engine = 1", "engine must be a table")] {
            assert!(register(old, "/a", &[]).unwrap_err().to_string().contains(reason));
        }
    }
}
