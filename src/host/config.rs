//! Reads the configuration file, which `docs/configuration.md` describes.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::entry::Entry;
use super::profiles::{Profiles, duration, socket_path};
use super::{installation, paths, text, toml};
use crate::jail::caller;
use crate::plan::{BackendKind, Settings};

pub const VERSION: i64 = 1;
const SYSTEM_CACHE: &str = "/var/cache/agentvm";
const SYSTEM_DATA: &str = "/var/lib/agentvm";
const DEFAULT_SNAPSHOT_LIMIT_MIB: u32 = 32 << 10;
const DEFAULT_MAX_VCPUS: u8 = 8;
const DEFAULT_PAGE_CACHE_TIMEOUT: Duration = Duration::from_secs(300);
const MOST_VCPUS: u8 = 64;
const MEMORY_MIB: RangeInclusive<u32> = 64..=1 << 20;
const KEYS: &str = "version, backend, kernel, qemu, cache_dir, data_dir, snapshot_limit, \
    templates, max_vcpus, default_memory, page_cache_timeout, separate_network_stacks, sockets \
    and profiles";

/// What a file says. A key that it leaves out is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub backend: Option<BackendKind>,
    pub kernel: Option<PathBuf>,
    pub qemu: Option<PathBuf>,
    pub cache_dir: Option<PathBuf>,
    pub data_dir: Option<PathBuf>,
    pub snapshot_limit_mib: Option<u32>,
    pub templates: Option<bool>,
    pub max_vcpus: Option<u8>,
    pub default_memory_mib: Option<u32>,
    pub page_cache_timeout: Option<Duration>,
    pub separate_network_stacks: Option<bool>,
    pub sockets: Vec<PathBuf>,
    pub profiles: Profiles,
}

/// The settings for a new sandbox. `explicit` is the value of `--config`.
pub fn load(explicit: Option<&Path>) -> Result<Settings> {
    load_with_profile(explicit, None)
}

pub fn load_with_profile(explicit: Option<&Path>, profile: Option<&str>) -> Result<Settings> {
    let path = paths::find_config(explicit)?;
    let name = path.display();
    let config = Config::read(&path)?
        .with_context(|| format!("the configuration {name} is missing; run `agentvm setup`"))?;
    let backend =
        config.backend.with_context(|| format!("{name} names no backend; run `agentvm setup`"))?;
    let profile = profile.map(|profile| config.profiles.get(profile)).transpose();
    Ok(Settings {
        profile: profile.with_context(|| name.to_string())?,
        ..config.settings(backend)?
    })
}

impl Config {
    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let Some(text) = text::read_trusted(path)? else { return Ok(None) };
        let folder = path.parent().unwrap_or(path);
        let mut config = Self::parse(&text, folder).with_context(|| path.display().to_string())?;
        if path == Path::new(paths::SYSTEM_FILE) && !caller::is_real_root() {
            // Those folders are root's, and what they hold is never shared between users.
            (config.cache_dir, config.data_dir) = (None, None);
        }
        Ok(Some(config))
    }

    /// Where root keeps its data under this file, as far as the caller can tell.
    pub(super) fn roots_data_dir(path: &Path) -> PathBuf {
        let named = || Self::parse(&text::read_trusted(path).ok()??, path.parent()?).ok()?.data_dir;
        named().unwrap_or_else(|| SYSTEM_DATA.into())
    }

    /// Relative paths start at `folder`.
    pub(super) fn parse(text: &str, folder: &Path) -> Result<Self> {
        let document = match toml::parse(text) {
            Ok(document) => document,
            Err(mistake) => return Self::parse_settings_alone(text, folder, mistake),
        };
        let mut config = Self::default();
        let mut entries: Vec<_> = Entry::all_in(document.as_table(), text).collect();
        // A newer file is better explained by its version than by its first unknown key.
        entries.sort_by_key(|entry| entry.key.get() != "version");
        entries.iter().try_for_each(|entry| config.set(entry, folder))?;
        Ok(config)
    }

    /// For text that is not TOML. The settings come before the first table, so they still hold if
    /// the `mistake` lies among the profiles.
    fn parse_settings_alone(text: &str, folder: &Path, mistake: anyhow::Error) -> Result<Self> {
        let lines = text.split_inclusive('\n');
        let settings: String =
            lines.take_while(|it| !it.trim_start().starts_with("[profiles")).collect();
        if toml::parse(&settings).is_err() {
            return Err(mistake);
        }
        Ok(Self { profiles: Profiles::unreadable(&mistake), ..Self::parse(&settings, folder)? })
    }

    fn set(&mut self, entry: &Entry<'_>, folder: &Path) -> Result<()> {
        match entry.key.get() {
            "version" => entry.check_version(VERSION)?,
            "backend" => {
                let backend = entry.item.as_str().and_then(parse_backend);
                self.backend =
                    Some(backend.ok_or_else(|| entry.must_be(r#""kvm" or "emulator""#))?);
            }
            "kernel" => self.kernel = Some(path(entry, folder)?),
            "qemu" => self.qemu = Some(path(entry, folder)?),
            "cache_dir" => self.cache_dir = Some(path(entry, folder)?),
            "data_dir" => self.data_dir = Some(path(entry, folder)?),
            "snapshot_limit" => self.snapshot_limit_mib = Some(size_mib(entry)?),
            "templates" => self.templates = Some(entry.flag()?),
            "max_vcpus" => self.max_vcpus = Some(vcpus(entry)?),
            "default_memory" => self.default_memory_mib = Some(size_mib(entry)?),
            "page_cache_timeout" => self.page_cache_timeout = Some(entry.string(duration)?),
            "separate_network_stacks" => self.separate_network_stacks = Some(entry.flag()?),
            "sockets" => self.sockets = entry.list(|it| socket_path(it, Some(folder)))?,
            "profiles" => self.profiles = Profiles::parse(entry, folder)?,
            key => return Err(entry.error(format!("unknown key {key:?}; the keys are {KEYS}"))),
        }
        Ok(())
    }

    /// Fills in the defaults.
    pub fn settings(&self, backend: BackendKind) -> Result<Settings> {
        Ok(Settings {
            backend,
            kernel: self.kernel.clone().unwrap_or_else(installation::kernel),
            qemu: self
                .qemu
                .clone()
                .unwrap_or_else(|| Path::new("/usr/bin").join(crate::arch::qemu::PROGRAM)),
            cache_dir: self.cache_dir()?,
            data_dir: self.data_dir()?,
            snapshot_limit_mib: self.snapshot_limit_mib.unwrap_or(DEFAULT_SNAPSHOT_LIMIT_MIB),
            templates: self.templates.unwrap_or(true),
            max_vcpus: self.max_vcpus.unwrap_or(DEFAULT_MAX_VCPUS),
            default_memory_mib: self.default_memory_mib,
            page_cache_timeout: self.page_cache_timeout.unwrap_or(DEFAULT_PAGE_CACHE_TIMEOUT),
            separate_network_stacks: self.separate_network_stacks.unwrap_or_default(),
            sockets: self.sockets.clone(),
            profile: None,
        })
    }

    pub fn data_dir(&self) -> Result<PathBuf> {
        match &self.data_dir {
            Some(path) => Ok(path.clone()),
            None if caller::is_real_root() => Ok(SYSTEM_DATA.into()),
            None => Ok(paths::user_dir("XDG_STATE_HOME", ".local/state")?.join("agentvm")),
        }
    }

    pub fn cache_dir(&self) -> Result<PathBuf> {
        match &self.cache_dir {
            Some(path) => Ok(path.clone()),
            None if caller::is_real_root() => Ok(SYSTEM_CACHE.into()),
            None => Ok(paths::user_dir("XDG_CACHE_HOME", ".cache")?.join("agentvm")),
        }
    }
}

fn path(entry: &Entry<'_>, folder: &Path) -> Result<PathBuf> {
    let text = entry.item.as_str().map(str::trim).filter(|text| !text.is_empty());
    let text = text.ok_or_else(|| entry.must_be("a path in quotes"))?;
    paths::resolve(text, folder).map_err(|error| entry.error(error))
}

fn size_mib(entry: &Entry<'_>) -> Result<u32> {
    let mib = entry.item.as_str().and_then(parse_mib).filter(|mib| MEMORY_MIB.contains(mib));
    mib.ok_or_else(|| entry.must_be(r#"a size from "64m" to "1t", such as "512m" or "1.5g""#))
}

fn vcpus(entry: &Entry<'_>) -> Result<u8> {
    let count = entry.item.as_integer().and_then(|count| u8::try_from(count).ok());
    let count = count.filter(|count| (1..=MOST_VCPUS).contains(count));
    count.ok_or_else(|| entry.must_be(&format!("a number from 1 to {MOST_VCPUS}, unquoted")))
}

pub fn parse_backend(name: &str) -> Option<BackendKind> {
    match name.trim().to_ascii_lowercase().as_str() {
        "kvm" => Some(BackendKind::Kvm),
        "emulator" => Some(BackendKind::Emulator),
        _ => None,
    }
}

/// A bare number is refused, since it could be meant as bytes or as MiB.
fn parse_mib(size: &str) -> Option<u32> {
    let bytes = parse_size(size).filter(|_| size.contains(char::is_alphabetic))?;
    (bytes >> 20).try_into().ok()
}

/// Bytes. As in Docker, `g`, `GB` and `GiB` all mean 1024 MiB.
pub fn parse_size(size: &str) -> Option<u64> {
    let size = size.trim().to_ascii_lowercase();
    let (number, unit) = size.split_at(size.find(char::is_alphabetic).unwrap_or(size.len()));
    let bytes_in_unit: u64 = match unit {
        "" | "b" => 1,
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "m" | "mb" | "mi" | "mib" => 1 << 20,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        "t" | "tb" | "ti" | "tib" => 1 << 40,
        _ => return None,
    };
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10u64.checked_pow(fraction.len().try_into().ok()?)?;
    Some(digits.checked_mul(bytes_in_unit)? / scale)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::host::text::Text;

    fn parse(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
        Text::decode(bytes.as_ref())
            .and_then(|text| Config::parse(&text.body, Path::new("/conf")))
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn every_key_is_read() {
        let text = "\u{feff}version = 1\r\nbackend = 'KVM' # why\r\nkernel = 'vmlinux'\r\n\
                    qemu = '/q'\r\ncache_dir = '/c'\r\ntemplates = false\r\nmax_vcpus = 3\r\n\
                    default_memory = '1.5 GiB'\r\npage_cache_timeout = '2m'";
        let expected = Config {
            backend: Some(BackendKind::Kvm),
            kernel: Some("/conf/vmlinux".into()),
            qemu: Some("/q".into()),
            cache_dir: Some("/c".into()),
            templates: Some(false),
            max_vcpus: Some(3),
            default_memory_mib: Some(1536),
            page_cache_timeout: Some(Duration::from_secs(120)),
            ..Config::default()
        };
        assert_eq!(parse(text), Ok(expected));
        assert_eq!(parse(""), Ok(Config::default()));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, start) in [
            ("version = 1\n\nkernal = '/k'", "line 3: unknown key \"kernal\""),
            ("# a\n[engine]\nx = 1", "line 2: unknown key \"engine\""),
            ("future = 1\nversion = 2", "line 2: this agentvm reads only `version = 1`"),
            ("\nbackend = kvm", "line 2: the file is not TOML"),
            ("version = '1'", "line 1: version must be a number"),
            (
                "backend\u{a0}= 'kvm'",
                "line 1: the file is not TOML: the line has the invisible character U+00A0",
            ),
            ("backend = 'xen'", "line 1: backend must be"),
            ("max_vcpus = 0", "line 1: max_vcpus must be"),
            ("default_memory = 2048", "line 1: default_memory must be"),
            ("default_memory = '1,5g'", "line 1: default_memory must be"),
            ("page_cache_timeout = '300'", "line 1: page_cache_timeout: write a time"),
            ("kernel = ''", "line 1: kernel must be"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.starts_with(start), "{text:?} gave {error:?}");
        }
    }

    #[test]
    fn without_a_backend_the_mend_is_setup() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for path in [file.path(), &file.path().join("absent")] {
            assert!(load(Some(path)).unwrap_err().to_string().ends_with("run `agentvm setup`"));
        }
    }

    const NEAR_MISSES: &str =
        "((default_memory|max_vcpus|kernel|.{0,4}) ?= ?['\"]?[-0-9.gé\n]{0,24}['\"]?\n){0,3}";

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_error_is_one_line(text in NEAR_MISSES) {
            prop_assert!(!parse(text).err().unwrap_or_default().contains('\n'));
        }
    }
}
