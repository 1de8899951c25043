//! Works out which mounts are left in sight once all of the spec's are made in order.
//!
//! runc makes each mount in the rootfs before it looks up the next one's source, so a source inside
//! the rootfs may lead into an earlier mount. Such a mount is rewritten here as a mount of what it
//! leads to, so that review and profiles see the host's real path.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use oci_spec::runtime as oci;

use super::mount_options::Options;
use super::normal_part;

const MAX_MOUNTS: usize = 4096;

/// One of the spec's mounts, or a copy of one, with its place in the container.
#[derive(Clone, Debug)]
pub struct Placed {
    pub mount: oci::Mount,
    pub destination: PathBuf,
    /// The container's path to bind, if the source is in a file system that has no path on the host.
    pub alias_of: Option<PathBuf>,
}

impl Placed {
    fn options(&self) -> Options {
        Options::parse(self.mount.options().as_deref().unwrap_or_default())
    }

    fn is_bind(&self) -> bool {
        self.options().bind.is_some() || self.mount.typ().as_deref() == Some("bind")
    }

    /// Leads this mount to `path` in the container, which lies in `around`.
    fn lead_into(&mut self, around: &Self, path: &Path) {
        if around.alias_of.is_some() || !around.is_bind() {
            self.alias_of = Some(path.to_owned());
            return;
        }
        let mut source = around.mount.source().clone().unwrap_or_default();
        source.extend(path.iter().skip(around.destination.iter().count()));
        self.mount.set_source(Some(source));
    }

    /// A bind mount has the flags and id mappings of its source, unless it names its own.
    fn inherit(&mut self, around: &Self) {
        let own = self.options();
        let is_inherited = |option: &&String| {
            let parsed = Options::parse(std::slice::from_ref(option));
            parsed.names_flags() && !own.names_flags() || parsed.id_map.is_some()
        };
        let inherited = around.mount.options().iter().flatten().filter(is_inherited);
        let options = inherited.chain(self.mount.options().iter().flatten()).cloned().collect();
        self.mount.set_options(Some(options));
        if self.mount.uid_mappings().is_none() {
            self.mount.set_uid_mappings(around.mount.uid_mappings().clone());
            self.mount.set_gid_mappings(around.mount.gid_mappings().clone());
        }
    }
}

/// `roots` are the paths by which the spec may know the rootfs.
pub fn arrange(mounts: &[oci::Mount], bundle: &Path, roots: &[&Path]) -> Result<Vec<Placed>> {
    let in_container = |path: &Path| Path::new("/").join(normal_part(path));
    let inside = |path: &Path| {
        let path = in_container(path);
        let mut roots = roots.iter().filter(|root| root.parent().is_some());
        roots.find_map(|root| path.strip_prefix(root).ok()).map(in_container)
    };
    let too_many =
        || format!("config.json has over {MAX_MOUNTS} mounts; mount their parent instead");
    ensure!(mounts.len() <= MAX_MOUNTS, too_many());
    let mut visible = Vec::<Placed>::new();
    for mount in mounts {
        let destination =
            inside(mount.destination()).unwrap_or_else(|| in_container(mount.destination()));
        ensure!(destination != Path::new("/"), "a mount's destination cannot be /; use root.path");
        let top = Placed { mount: mount.clone(), destination: destination.clone(), alias_of: None };
        let source = mount.source().as_ref().and_then(|source| inside(&bundle.join(source)));
        let made = match source.filter(|_| top.is_bind()) {
            Some(source) => bind_from_container(top, &source, &visible),
            None => vec![top],
        };
        visible.retain(|earlier| !earlier.destination.starts_with(&destination));
        visible.extend(made);
        let is_lost = |it: &&PathBuf| it.starts_with(&destination);
        if let Some(lost) = visible.iter().filter_map(|it| it.alias_of.as_ref()).find(is_lost) {
            anyhow::bail!(
                "the mount at {destination:?} hides {lost:?}, which is another mount's source in \
                 the guest; give one of them another place"
            );
        }
        ensure!(visible.len() <= MAX_MOUNTS, too_many());
    }
    Ok(visible)
}

/// The mounts that a bind of the container's own `source` comes to.
fn bind_from_container(mut top: Placed, source: &Path, visible: &[Placed]) -> Vec<Placed> {
    if let Some(around) = visible.iter().rfind(|it| source.starts_with(&it.destination)) {
        top.lead_into(around, source);
        top.inherit(around);
    }
    let options = top.options();
    let copy = |below: &Placed| {
        let rest = below.destination.strip_prefix(source).ok();
        let rest = rest.filter(|rest| rest.file_name().is_some() && options.bind == Some(true))?;
        let mut copy = Placed { destination: top.destination.join(rest), ..below.clone() };
        copy.lead_into(below, &below.destination);
        let is_recursive =
            |option: &&String| Options::parse(std::slice::from_ref(option)).recursive_mask != 0;
        let recursive = top.mount.options().iter().flatten().filter(is_recursive);
        let all = below.mount.options().iter().flatten().chain(recursive).cloned().collect();
        copy.mount.set_options(Some(all));
        Some(copy)
    };
    let copies: Vec<_> = visible.iter().filter_map(copy).collect();
    [vec![top], copies].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each mount is `SOURCE:DESTINATION:OPTIONS`, and the rootfs is `/r`.
    fn arranged(mounts: &[&str]) -> Result<Vec<String>> {
        let parse = |text: &&str| {
            let [source, destination, options] = text.split(':').collect::<Vec<_>>()[..] else {
                panic!("{text}")
            };
            let options: Vec<_> = options.split(',').collect();
            let mount = serde_json::json!({"source": source, "destination": destination, "options": options});
            serde_json::from_value(mount).unwrap()
        };
        let describe = |it: Placed| {
            let source = match &it.alias_of {
                Some(path) => format!("guest {}", path.display()),
                None => it.mount.source().as_ref().unwrap().display().to_string(),
            };
            let options = it.mount.options().as_ref().unwrap().join(",");
            format!("{source}:{}:{options}", it.destination.display())
        };
        let mounts: Vec<_> = mounts.iter().map(parse).collect();
        Ok(arrange(&mounts, Path::new("/"), &[Path::new("/r")])?
            .into_iter()
            .map(describe)
            .collect())
    }

    #[test]
    fn a_source_in_an_earlier_mount_is_that_mounts_source() {
        let mounts =
            ["/a:/mnt:bind,ro", "/b:/mnt/x/y:bind", "r/mnt/x:/r/one:rbind", "/r/mnt:/two:bind,rw"];
        let expected = ["/a/x:/one:ro,rbind", "/b:/one/y:bind", "/a:/two:bind,rw"];
        assert_eq!(arranged(&mounts).unwrap()[2..], expected);
    }

    #[test]
    fn a_copy_outlasts_the_mount_that_it_hides() {
        let mounts = ["/a:/mnt:bind", "/b:/mnt/x/y:bind", "/r/mnt/x:/mnt:rbind,rro"];
        assert_eq!(arranged(&mounts).unwrap(), ["/a/x:/mnt:rbind,rro", "/b:/mnt/y:bind,rro"]);
    }

    #[test]
    fn a_source_in_a_guests_file_system_is_bound_there_and_must_stay_in_sight() {
        let mounts = ["tmpfs:/tmp:nodev", "/r/tmp:/again:bind", "/a:/tmp:bind"];
        assert_eq!(arranged(&mounts[..2]).unwrap()[1], "guest /tmp:/again:nodev,bind");
        assert!(arranged(&mounts).unwrap_err().to_string().contains("hides"));
    }

    #[test]
    fn copies_of_copies_have_a_limit() {
        let mounts: Vec<_> = (0..40).map(|n| format!("/r:/{n}:rbind")).collect();
        let mounts: Vec<_> = mounts.iter().map(String::as_str).collect();
        assert!(arranged(&mounts).unwrap_err().to_string().contains("over 4096"));
    }
}
