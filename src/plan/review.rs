//! Decides which mounts a profile puts under review.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::{Profile, View, ViewMount, ViewSource};

/// What engines mount from their own folder for a container.
pub const ENGINE_FILES: [&str; 7] = [
    "/dev/shm",
    "/dev/termination-log",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    "/run/.containerenv",
    "/run/secrets",
];

/// What is at a bind mount's source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceKind {
    Folder,
    File,
    /// A socket, a FIFO or a device, which holds nothing that could be lost.
    Special,
}

/// A mount that a profile puts under review.
#[derive(Debug, PartialEq, Eq)]
pub struct Reviewed {
    /// Its place among the view's mounts.
    pub index: usize,
    pub source: PathBuf,
    /// Whether an entry of `review` covers it.
    pub is_named: bool,
}

impl Profile {
    pub fn reviews(&self) -> bool {
        !self.review.is_empty()
    }

    /// Every mount through which the guest could write the host's files, unless `direct` covers
    /// it. One that cannot be reviewed is an error.
    pub fn reviewed_mounts(
        &self,
        view: &View,
        kind_of: impl Fn(&Path) -> SourceKind,
    ) -> Result<Vec<Reviewed>> {
        let mut reviewed = Vec::new();
        for (index, ViewMount { destination, source }) in
            view.mounts.iter().enumerate().filter(|_| self.reviews())
        {
            let (at, path) = (
                destination.display(),
                match source {
                    ViewSource::Bind { read_only: false, path, .. } => Some(path),
                    ViewSource::New { read_only: false, .. } => None,
                    _ => continue,
                },
            );
            if path.is_some_and(|path| {
                kind_of(path) == SourceKind::Special || is_engines(path, destination)
            }) {
                continue;
            }
            let nearest = |entries: &[String]| {
                entries
                    .iter()
                    .filter(|it| destination.starts_with(it))
                    .map(|it| Path::new(it).iter().count())
                    .max()
            };
            let is_part = |entry: &&String| {
                let around = view
                    .mounts
                    .iter()
                    .rposition(|it| Path::new(entry).starts_with(&it.destination));
                around == Some(index) && Path::new(entry) != destination
            };
            let is_direct = nearest(&self.direct) > nearest(&self.review);
            if let Some(part) =
                if is_direct { &self.review } else { &self.direct }.iter().find(is_part)
            {
                bail!("the profile names {part}, which is only part of a mount; name {at} instead");
            }
            match (path, source) {
                _ if is_direct => {}
                (Some(path), ViewSource::Bind { id_maps: None, .. })
                    if kind_of(path) == SourceKind::Folder =>
                {
                    let is_named = nearest(&self.review) > Some(1);
                    reviewed.push(Reviewed { index, source: path.clone(), is_named });
                }
                _ => bail!(
                    "cannot review {at}, which is not a folder without id mapping; mount it \
                     read-only, or add it to `direct` in the profile"
                ),
            }
        }
        Ok(reviewed)
    }
}

/// Engines keep such files in a folder that is named for a container's or a pod's id.
fn is_engines(source: &Path, destination: &Path) -> bool {
    let is_id = |name: &std::ffi::OsStr| {
        let digits = name.as_encoded_bytes().iter().filter(|byte| **byte != b'-');
        digits.clone().count() >= 32 && digits.into_iter().all(u8::is_ascii_hexdigit)
    };
    let is_nerdctls = source.iter().any(|name| name == "nerdctl");
    ENGINE_FILES.iter().any(|it| destination == Path::new(it))
        && (is_nerdctls || source.iter().any(is_id))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The destinations under review. Each mount is `SOURCE:DESTINATION`, and a file has a dot.
    fn reviewed(review: &[&str], direct: &[&str], mounts: &[&str]) -> Result<String, String> {
        let mount = |text: &&str| {
            let (path, destination) = text.split_once(':').unwrap();
            let read_only = destination == "/ro";
            let (recursive, read_only_below, follows_host) = Default::default();
            let source = ViewSource::Bind {
                path: path.into(),
                read_only,
                id_maps: None,
                recursive,
                read_only_below,
                follows_host,
            };
            ViewMount { destination: destination.into(), source }
        };
        let mounts = mounts.iter().map(mount).collect();
        let view =
            View { root: "/".into(), read_only: false, mounts, working_directory: "/".into() };
        let [review, direct] =
            [review, direct].map(|it| it.iter().map(ToString::to_string).collect());
        let kind_of = |path: &Path| match path.extension() {
            None => SourceKind::Folder,
            Some(it) if it == "sock" => SourceKind::Special,
            Some(_) => SourceKind::File,
        };
        let chosen =
            Profile { review, direct, ..Profile::default() }.reviewed_mounts(&view, kind_of);
        let name = |it: &Reviewed| view.mounts[it.index].destination.display().to_string();
        Ok(chosen.map_err(|it| it.to_string())?.iter().map(name).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_mount_that_no_entry_covers_is_reviewed_too() {
        let mounts = ["/p:/app", "/c:/cache", "/r:/ro", "/a.sock:/run/a.sock"];
        assert_eq!(reviewed(&["/workspace"], &[], &mounts).unwrap(), "/app /cache");
        assert_eq!(reviewed(&["/"], &["/cache/"], &mounts).unwrap(), "/app");
        assert_eq!(reviewed(&[], &[], &mounts).unwrap(), "");
    }

    #[test]
    fn the_nearest_entry_counts_and_review_wins_a_tie() {
        let mounts = ["/p:/w", "/c:/w/cache", "/s:/w/cache/src"];
        assert_eq!(
            reviewed(&["/w", "/w/cache/src"], &["/w/cache"], &mounts).unwrap(),
            "/w /w/cache/src"
        );
        assert_eq!(reviewed(&["/w"], &["/w"], &mounts[..1]).unwrap(), "/w");
    }

    #[test]
    fn what_cannot_be_reviewed_is_refused_by_name() {
        let engines = format!("/docker/{}/resolv.conf:/etc/resolv.conf", "a".repeat(64));
        assert_eq!(reviewed(&["/"], &["/n"], &[&engines, "/n.txt:/n"]).unwrap(), "");
        for (direct, mount, start) in [
            ("/x", "/etc/resolv.conf:/etc/resolv.conf", "cannot review /etc/resolv.conf"),
            ("/w/cache", "/p:/w", "the profile names /w/cache, which is only part"),
        ] {
            let error = reviewed(&["/"], &[direct], &[mount]).unwrap_err();
            assert!(error.starts_with(start), "{error}");
        }
    }
}
