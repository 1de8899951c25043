//! Writes the drop-in that gives Podman our runtimes, and adds or removes them in a whole
//! `containers.conf`. Podman 6 reads only the first of those that it finds, so we edit one only if
//! `$CONTAINERS_CONF` names it.

use anyhow::{Context, Result};
use toml_edit::{Array, Item, RawString, Value, value};

use super::drop_in::{HEADING, Layer, Runtimes};
use super::runtime_name::{RUNTIME, is_ours};
use crate::host::toml::{self, TomlEditor};

pub const DEFAULT: [&str; 2] = ["engine", "runtime"];
pub const RUNTIMES: [&str; 2] = ["engine", "runtimes"];
pub const PLATFORMS: [&str; 2] = ["engine", "platform_to_oci_runtime"];
/// Podman runs an image that claims one of these under crun-wasm, whatever `--runtime` says.
pub const WASM_PLATFORMS: [&str; 3] = ["wasi/wasm", "wasi/wasm32", "wasi/wasm64"];
/// No runtime has this name, so Podman refuses such an image. Our own name would lose the profile
/// that was asked for, and with an empty one a later `podman start` would use the default runtime.
const NO_RUNTIME: &str = "refused-by-agentvm-setup";

/// The lists that we belong on, with Podman's built-in members: a list in a file replaces those.
const LISTS: [(&str, &[&str]); 2] = [
    ("runtime_supports_json", &["crun", "runc", "kata", "runsc", "youki", "krun", "ocijail"]),
    ("runtime_supports_nocgroup", &["crun", "krun"]),
];

/// Our runtimes in one file.
pub fn runtimes_in(layer: &Layer) -> Runtimes {
    let ours = layer.entries(&RUNTIMES).filter(|(name, _)| is_ours(name));
    let default = layer.get(&DEFAULT).and_then(Item::as_str).filter(|name| is_ours(name));
    Runtimes {
        programs: ours
            .filter_map(|(name, it)| Some((name.into(), first_path(it)?.into())))
            .collect(),
        default: default.map(str::to_owned),
    }
}

/// `lower_layers` are the files that this one overrides, the weakest first, here and below.
pub fn drop_in(runtimes: &Runtimes, lower_layers: &[Layer]) -> Result<String> {
    let mut editor = TomlEditor::parse(HEADING)?;
    let engine = toml::table(editor.root(), &["engine"])?;
    for (key, built_in) in LISTS {
        let mut list = inherited(key, built_in, lower_layers);
        list.retain(|name| !runtimes.programs.contains_key(name));
        toml::set(engine, key, Array::from_iter(list));
    }
    let add =
        |text: String, (name, program): (&String, &String)| register(&text, name, program, &[]);
    let text = runtimes.programs.iter().try_fold(editor.text(), add)?;
    runtimes.default.iter().try_fold(text, |text, name| make_default(&text, name))
}

/// What a list holds where the file does not set it.
fn inherited(key: &str, built_in: &[&str], lower_layers: &[Layer]) -> Vec<String> {
    let mut all: Vec<_> = built_in.iter().map(|&name| name.to_owned()).collect();
    for list in lower_layers.iter().filter_map(|layer| layer.get(&["engine", key])?.as_array()) {
        let appends = |item: &Value| item.as_inline_table()?.get("append")?.as_bool();
        if list.iter().find_map(appends) != Some(true) {
            all.clear();
        }
        all.extend(names(list));
    }
    all
}

fn names(list: &Array) -> Vec<String> {
    list.iter().filter_map(Value::as_str).map(str::to_owned).collect()
}

pub fn register(
    text: &str,
    runtime: &str,
    program: &str,
    lower_layers: &[Layer],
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
    let platforms = toml::table(editor.root(), &PLATFORMS)?;
    for platform in WASM_PLATFORMS {
        platforms.entry(platform).or_insert(value(NO_RUNTIME));
    }
    Ok(editor.text())
}

pub fn make_default(text: &str, runtime: &str) -> Result<String> {
    let mut editor = TomlEditor::parse(text)?;
    toml::set(toml::table(editor.root(), &["engine"])?, "runtime", runtime);
    Ok(editor.text())
}

pub fn unregister(text: &str, before_text: &str, lower_layers: &[Layer]) -> Result<String> {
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
    toml::restore_value(editor.root(), before.as_table(), &DEFAULT, is_ours);
    if editor.text() == text {
        return Ok(text.to_owned());
    }
    if let Some(platforms) = toml::get_table(editor.root(), &PLATFORMS) {
        for platform in WASM_PLATFORMS {
            let was_absent =
                toml::get(before.as_table(), &[PLATFORMS[0], PLATFORMS[1], platform]).is_none();
            if was_absent && platforms.get(platform).and_then(Item::as_str) == Some(NO_RUNTIME) {
                platforms.remove(platform);
            }
        }
    }
    toml::prune(editor.root(), before.as_table(), &PLATFORMS);
    toml::prune(editor.root(), before.as_table(), &RUNTIMES);
    editor.keep_heading_of(before_text);
    Ok(editor.text())
}

/// The program that the strongest of the files names for us.
pub fn registered(layers: &[Layer]) -> Option<String> {
    layers.iter().rev().find_map(|layer| runtimes_in(layer).programs.remove(RUNTIME))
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

    fn register(text: &str, program: &str, lower_layers: &[Layer]) -> Result<String> {
        super::register(text, RUNTIME, program, lower_layers)
    }

    const NO_WASM: &str = r#"[engine.platform_to_oci_runtime]
"wasi/wasm" = "refused-by-agentvm-setup"
"wasi/wasm32" = "refused-by-agentvm-setup"
"wasi/wasm64" = "refused-by-agentvm-setup"
"#;

    /// What agentvm 0.1.0 wrote into a new file for `--profile ci setup --default`.
    const FROM_RELEASE: &str = r#"[engine]
runtime_supports_json = ["crun", "runc", "kata", "runsc", "youki", "krun", "ocijail", "agentvm", "agentvm-ci"]
runtime_supports_nocgroup = ["crun", "krun", "agentvm", "agentvm-ci"]
runtime = "agentvm-ci"

[engine.runtimes]
agentvm = ["/a"]
agentvm-ci = ["/l"]
"#;

    #[test]
    fn what_the_last_release_wrote_moves_whole_into_the_drop_in() {
        let old = Layer::of("containers.conf", FROM_RELEASE);
        let runtimes = runtimes_in(&old);
        let text = drop_in(&runtimes, &[old]).unwrap();
        assert_eq!(text, format!("{HEADING}{FROM_RELEASE}\n{NO_WASM}"));
        assert_eq!(drop_in(&runtimes_in(&Layer::of("", &text)), &[]).unwrap(), text);
        assert_eq!(unregister(FROM_RELEASE, "", &[]).unwrap(), "");
    }

    #[test]
    fn a_list_that_appends_keeps_those_below_it() {
        let lower = Layer::of("", "engine.runtime_supports_nocgroup = ['mine', {append = true}]");
        let new = register("", "/a", &[lower]).unwrap();
        assert_eq!(list(&new, "runtime_supports_nocgroup"), ["crun", "krun", "mine", "agentvm"]);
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
            .replace(r#"["crun"]"#, r#"["crun", "agentvm"]"#)
            .replace("[network]", &format!("{NO_WASM}\n[network]"));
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
            assert_eq!(registered(&[Layer::of("", &new)]).as_deref(), Some("/a"), "{new}");
            assert_eq!(list(&new, "runtime_supports_nocgroup"), ["crun", "krun", "agentvm"]);
            assert_eq!(register(&new, "/a", &[]).unwrap(), new);
        }
    }

    #[test]
    fn a_new_list_begins_as_the_one_that_it_hides() {
        let lower = Layer::of("", "[engine]\nruntime_supports_json = ['mine']");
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
