//! Holds the direction of dependencies, which the compiler does not do inside a crate.
//!
//! The sources are read as tokens. Each path is followed through `use` lines to the file that
//! defines the item, so a re-export hides nothing. Tests are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// The segments of a path. That of the crate's root module has none.
type Segments = Vec<String>;
/// For each file, as its module's path, the files that it uses.
type Graph = BTreeMap<Segments, BTreeSet<Segments>>;

/// What one file mentions.
#[derive(Default)]
struct Module {
    paths: Vec<Segments>,
    /// What each name from a `use` line stands for.
    imports: BTreeMap<String, Segments>,
}

impl Module {
    fn parse(source: &str) -> Self {
        let mut module = Self::default();
        module.read(source.parse().unwrap(), &[], false);
        module
    }

    /// `prefix` is the path before the braces that hold `tokens`, in a `use` line.
    fn read(&mut self, tokens: TokenStream, prefix: &[String], mut is_use: bool) {
        let mut path = prefix.to_vec();
        let (mut colons, mut is_for_tests) = (0, false);
        let mut tokens = tokens.into_iter();
        while let Some(token) = tokens.next() {
            let continues = colons == 2;
            match &token {
                TokenTree::Punct(it) if it.as_char() == ':' => {
                    colons += 1;
                    continue;
                }
                TokenTree::Ident(it) if it == "use" => is_use = true,
                TokenTree::Ident(it) if is_use && it == "as" => {
                    self.imports.insert(tokens.next().unwrap().to_string(), path.clone());
                }
                TokenTree::Ident(it) if it == "mod" && is_for_tests => drop(tokens.nth(1)),
                TokenTree::Ident(it) => {
                    if !continues {
                        self.note(std::mem::replace(&mut path, prefix.to_vec()), prefix, false);
                    }
                    if it != "self" || path.is_empty() {
                        path.push(it.to_string());
                    } else {
                        self.note(path.clone(), &[], true);
                    }
                }
                TokenTree::Group(it) if is_use && continues => {
                    self.read(it.stream(), &std::mem::replace(&mut path, prefix.to_vec()), true);
                }
                TokenTree::Group(it) => self.read(it.stream(), &[], false),
                _ => {
                    self.note(std::mem::replace(&mut path, prefix.to_vec()), prefix, is_use);
                    is_use &= token.to_string() != ";";
                }
            }
            colons = 0;
            if let TokenTree::Group(it) = &token {
                is_for_tests = it.stream().to_string().replace(' ', "") == "cfg(test)";
            }
        }
        self.note(path, prefix, is_use);
    }

    fn note(&mut self, path: Segments, prefix: &[String], is_import: bool) {
        if path.len() > prefix.len().max(1) {
            if is_import {
                self.imports.insert(path[path.len() - 1].clone(), path.clone());
            }
            self.paths.push(path);
        }
    }
}

fn read_folder(folder: &Path, parent: &[String], modules: &mut BTreeMap<Segments, Module>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = match name {
            "tests" => continue,
            "lib" | "main" | "mod" => parent.to_vec(),
            _ => [parent, &[name.to_owned()]].concat(),
        };
        if path.is_dir() {
            read_folder(&path, &module, modules);
        } else if path.extension().is_some_and(|it| it == "rs") {
            modules.insert(module, Module::parse(&fs::read_to_string(&path).unwrap()));
        }
    }
}

/// The file that defines what `path` means in the file `from`. `None` for another crate's items.
fn resolve(
    modules: &BTreeMap<Segments, Module>,
    from: &[String],
    path: &[String],
) -> Option<Segments> {
    let mut at = from.to_vec();
    for (index, name) in path.iter().enumerate() {
        let child = [&at[..], std::slice::from_ref(name)].concat();
        match name.as_str() {
            "crate" => at.clear(),
            "self" => {}
            "super" => drop(at.pop()),
            _ if modules.contains_key(&child) => at = child,
            _ => {
                // `use anyhow::anyhow` must not lead back to itself.
                let import = modules.get(&at)?.imports.get(name).filter(|it| it[0] != *name);
                return match import {
                    Some(import) => resolve(modules, &at, &[import, &path[index + 1..]].concat()),
                    None => (index > 0).then_some(at),
                };
            }
        }
    }
    Some(at)
}

/// A file's use of the modules that contain it is left out: a parent and its children are one part.
fn graph(modules: &BTreeMap<Segments, Module>) -> Graph {
    let uses = |from: &Segments, module: &Module| {
        let files = module.paths.iter().filter_map(|path| resolve(modules, from, path));
        files.filter(|to| !from.starts_with(to)).collect()
    };
    modules.iter().map(|(from, module)| (from.clone(), uses(from, module))).collect()
}

fn graph_of(folder: &str) -> Graph {
    let mut modules = BTreeMap::new();
    read_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &[], &mut modules);
    graph(&modules)
}

/// One line for each circle that a depth-first search closes.
fn circles(graph: &Graph) -> Vec<String> {
    fn visit<'a>(
        graph: &'a Graph,
        trail: &[&'a Segments],
        seen: &mut BTreeSet<&'a Segments>,
    ) -> Vec<String> {
        let (file, before) = trail.split_last().unwrap();
        if let Some(start) = before.iter().position(|it| it == file) {
            let names: Vec<_> = trail[start..].iter().map(|it| it.join("/")).collect();
            return vec![names.join(" -> ")];
        }
        let next = graph.get(*file).filter(|_| seen.insert(file)).into_iter().flatten();
        next.flat_map(|next| visit(graph, &[trail, &[next]].concat(), seen)).collect()
    }
    let mut seen = BTreeSet::new();
    graph.keys().flat_map(|file| visit(graph, &[file], &mut seen)).collect()
}

#[test]
fn each_layer_uses_only_those_that_lib_rs_lists_after_it() {
    let declared = |line: &'static str| line.strip_suffix(';')?.split_once("mod ").map(|it| it.1);
    let layers: Vec<_> = include_str!("../src/lib.rs").lines().filter_map(declared).collect();
    let rank = |file: &Segments| layers.iter().position(|it| *it == file[0]).unwrap();
    let graph = graph_of("src");
    let uses = graph.iter().flat_map(|(from, all)| all.iter().map(move |to| (from, to)));
    let uses: Vec<_> = uses.filter(|(from, _)| !from.is_empty()).collect();
    assert!(uses.iter().any(|(from, to)| from[0] == "cli" && to[0] == "container"));
    let upward = uses.iter().filter(|(from, to)| rank(to) < rank(from));
    let upward: Vec<_> =
        upward.map(|(from, to)| format!("{} uses {}", from.join("/"), to.join("/"))).collect();
    assert!(upward.is_empty(), "these use a layer above them:\n{}", upward.join("\n"));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut found = Vec::new();
    for folder in ["src", "fuzz/src", "guest-init/src", "protocol/src", "sys/src"] {
        found.extend(circles(&graph_of(folder)).iter().map(|it| format!("{folder}: {it}")));
    }
    assert!(found.is_empty(), "move what these share to a file below them:\n{}", found.join("\n"));
}

#[test]
fn a_circle_is_found_behind_a_re_export_but_not_in_a_test_or_a_comment() {
    let circles_with = |second: &str| {
        let files = [
            ("part", "mod one; mod two; pub use one::{One, Other}; pub struct Shared;"),
            ("part/one", "use super::{Shared, two::{self}}; fn f() { two::g() }"),
            ("part/two", second),
        ];
        let parse = |(path, source): (&str, &str)| {
            (path.split('/').map(String::from).collect(), Module::parse(source))
        };
        let mut modules = BTreeMap::from(files.map(parse));
        modules.insert(Vec::new(), Module::default());
        circles(&graph(&modules))
    };
    for second in ["use crate::part::One;", "use super::Other as O;", "fn g(_: super::One) {}"] {
        assert_eq!(circles_with(second), ["part/one -> part/two -> part/one"], "{second}");
    }
    for second in ["use super::Shared;", "// super::One", "#[cfg(test)] mod t { use super::One; }"]
    {
        assert_eq!(circles_with(second), [""; 0], "{second}");
    }
}
