//! Matches rules by HTTP method and path.
//!
//! Servers differ in how they read a path. So `allow` takes the narrowest reading, and `deny` the
//! widest.

use anyhow::{Result, bail, ensure};
use percent_encoding::percent_decode_str;

use super::Effect;

const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY CONNECT PRI \
                       PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT";

/// An HTTP request's method and path, as rules compare them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    method: String,
    /// Decoded. `None` if a server might read it as a path somewhere else.
    path: Option<String>,
}

impl Request {
    /// `path` is as it was sent, without the query.
    pub fn new(method: &str, path: &str) -> Self {
        Self { method: method.to_ascii_uppercase(), path: decode(path) }
    }

    pub fn is_known_method(word: &str) -> bool {
        METHODS.split(' ').any(|method| method == word)
    }

    pub fn begins_known_method(start: &str) -> bool {
        METHODS.split(' ').any(|method| method.starts_with(start))
    }
}

fn decode(path: &str) -> Option<String> {
    let path = percent_decode_str(path).decode_utf8().ok()?;
    let lower = path.to_ascii_lowercase();
    let climbs = segments(&path).any(|segment| matches!(segment.trim(), "." | ".."));
    let is_encoded_twice = ["%2e", "%2f", "%5c", "%25"].iter().any(|code| lower.contains(code));
    let is_plain = path.starts_with('/') && !path.contains(char::is_control);
    (is_plain && !climbs && !is_encoded_twice).then(|| path.into_owned())
}

/// Without the parameters that some servers drop.
fn segments(path: &str) -> impl Iterator<Item = &str> {
    path.split(['/', '\\']).map(|segment| segment.split(';').next().unwrap_or_default())
}

/// The path as sent, and with more and more taken away that some server ignores. The last alone
/// will not do, since a `*` may stand for what it has lost.
fn readings(path: &str) -> [String; 3] {
    let kept = segments(path).filter(|segment| !segment.is_empty());
    let merged = kept.flat_map(|segment| ["/", segment]).collect();
    [path.into(), segments(path).collect::<Vec<_>>().join("/"), merged].map(|it| it.to_lowercase())
}

/// The part of a rule that matches HTTP requests by method and path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    /// Empty for all.
    methods: Vec<String>,
    path: Option<String>,
}

impl Filter {
    /// `None` if it would match every request.
    pub fn new(methods: &[&str], path: &str) -> Result<Option<Self>> {
        let methods: Vec<_> = methods.iter().map(|method| method.to_ascii_uppercase()).collect();
        if let Some(word) = methods.iter().find(|word| !Request::is_known_method(word)) {
            bail!("{word:?} is no HTTP method; give each host a string of its own");
        }
        ensure!(!path.contains(['?', '#']), "a rule cannot match a query; end it before the ?");
        let path = match path {
            "" | "/" | "/*" | "/**" => None,
            path => match decode(path) {
                None => bail!("write the path without . or .. in it"),
                decoded => decoded,
            },
        };
        Ok((!methods.is_empty() || path.is_some()).then_some(Self { methods, path }))
    }

    /// One request that it is about.
    pub fn example(&self) -> Request {
        let method = self.methods.first().map_or("GET", String::as_str).into();
        Request { method, path: Some(self.path.clone().unwrap_or_else(|| "/".into())) }
    }

    pub fn matches(&self, request: &Request, effect: Effect) -> bool {
        let is_path = match (&self.path, &request.path, effect) {
            (None, ..) | (_, None, Effect::Deny) => true,
            (_, None, Effect::Allow) => false,
            (Some(pattern), Some(path), Effect::Allow) => covers(pattern, path),
            (Some(pattern), Some(path), Effect::Deny) => {
                let mut loose = readings(pattern).into_iter().zip(readings(path));
                covers(pattern, path)
                    || loose.any(|(it, path)| covers(&it, &path) || covers(&it, &(path + "/")))
            }
        };
        is_path && (self.methods.is_empty() || self.methods.contains(&request.method))
    }
}

/// A `*` stands for any text. A pattern without one covers itself and what is below it.
fn covers(pattern: &str, path: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(rest) = pieces.next().and_then(|start| path.strip_prefix(start)) else { return false };
    let Some(end) = pieces.next_back() else {
        return rest.is_empty() || rest.starts_with('/') || pattern.ends_with('/');
    };
    let rest = pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1));
    rest.is_some_and(|rest| rest.ends_with(end))
}
