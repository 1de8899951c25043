//! The refs of a repository, as plain data.

use std::collections::BTreeMap;

use anyhow::Result;
use gix_hash::ObjectId;
use gix_ref::Target;
use serde::{Deserialize, Serialize};

const SYMBOLIC: &str = "ref: ";
/// As many as git follows.
const MAX_DEPTH: usize = 5;

/// Each ref by its full name, `HEAD` too, with the text of its file: an id, or `ref: NAME`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refs(pub BTreeMap<String, String>);

impl Refs {
    pub const HEAD: &str = "HEAD";
    pub const STASH: &str = "refs/stash";
    pub const BRANCHES: &str = "refs/heads/";

    /// A ref that is broken is left out, as git leaves it out.
    pub(super) fn read(store: &gix_ref::file::Store) -> Result<Self> {
        let (all, head) = (store.iter()?, store.try_find(Self::HEAD).ok().flatten());
        let text = |target| match target {
            Target::Object(id) => id.to_string(),
            Target::Symbolic(name) => format!("{SYMBOLIC}{name}"),
        };
        let refs = all.all()?.flatten().chain(head);
        Ok(Self(refs.map(|it| (it.name.to_string(), text(it.target))).collect()))
    }

    /// The ref that `name` stands for, if it is symbolic.
    pub fn follow(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.strip_prefix(SYMBOLIC)
    }

    pub fn resolve(&self, name: &str) -> Option<ObjectId> {
        let names = std::iter::successors(Some(name), |name| self.follow(name));
        ObjectId::from_hex(self.0.get(names.take(MAX_DEPTH).last()?)?.as_bytes()).ok()
    }

    /// The refs that can hold a person's own commits, `HEAD` first.
    pub fn tips(&self) -> impl Iterator<Item = (&str, ObjectId)> {
        let is_own = |name: &&str| name.starts_with(Self::BRANCHES) || *name == Self::STASH;
        let names =
            [Self::HEAD].into_iter().chain(self.0.keys().map(String::as_str).filter(is_own));
        names.filter_map(|name| Some((name, self.resolve(name)?)))
    }

    /// Whether it has a stash, or a tag that `base` lacks. No branch need hold their commits.
    pub fn has_stash_or_new_tag(&self, base: &Self) -> bool {
        let is_new_tag = |(name, id): (&String, &String)| {
            name.starts_with("refs/tags/") && base.0.get(name) != Some(id)
        };
        self.0.contains_key(Self::STASH) || self.0.iter().any(is_new_tag)
    }

    /// Whether both have the same branches and stash, and the same one checked out.
    pub fn has_same_tips(&self, other: &Self) -> bool {
        self.tips().eq(other.tips()) && self.follow(Self::HEAD) == other.follow(Self::HEAD)
    }
}
