//! Reads and writes the snapshot file: a header that the command writes, and then the machine's
//! [`Image`].
//!
//! ```text
//! | "agentvm snapshot" | version, u32 | manifest, as JSON | spaces, up to 4096 | image |
//! ```

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::arch;
use crate::arch::host::CounterMeter;
use crate::jail::caller;
use crate::machine::{self, BootSource, Image};
use crate::plan::{BackendKind, Settings, Shape};

const MAGIC: &[u8; 16] = b"agentvm snapshot";
/// Raised with any change to the manifest, the image, a backend's state or the guest's devices.
const VERSION: u32 = 1;
const IMAGE_AT: u64 = Image::HEADER_LEN as u64;
/// The counter's rate is measured to one part in this many, and may differ by a few times as much.
const RATE_PRECISION: u32 = 2000;

/// What a saved guest depends on: its host's backend, protocol version, CPU features and clock rate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    backend: BackendKind,
    protocol: u32,
    cpu_features: Vec<u32>,
    #[serde(rename = "tsc_khz")]
    counter_khz: u32,
    /// The size and time of QEMU's program. Another build gets a template of its own, and judges for
    /// itself whether it can load any other guest.
    qemu: Option<(u64, i64)>,
}

/// The header of a snapshot file, which says where the guest can run and lets damage be detected.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Manifest {
    host: Host,
    shape: Shape,
    /// Of the whole file.
    size: u64,
    /// The CRC-32 of the image.
    checksum: u32,
}

impl Host {
    pub fn this(settings: &Settings) -> Result<Self> {
        let meter = CounterMeter::start();
        let qemu = match settings.backend {
            BackendKind::Kvm => None,
            BackendKind::Emulator => Some(fs::metadata(machine::locate_qemu(&settings.qemu)?)?),
        };
        Ok(Self {
            backend: settings.backend,
            protocol: agentvm_protocol::VERSION,
            cpu_features: arch::host::cpu_features(),
            qemu: qemu.map(|program| (program.size(), program.mtime())),
            counter_khz: meter.khz(RATE_PRECISION.into()),
        })
    }

    /// Whether a guest that was saved on this host can go on on `this` one.
    pub fn check(&self, this: &Self) -> Result<()> {
        ensure!(self.backend == this.backend, "the saved guest needs the {} backend", self.backend);
        ensure!(self.protocol == this.protocol, "another version of agentvm saved the guest");
        // The emulator's CPU is its own.
        if self.backend == BackendKind::Kvm {
            arch::compatibility::check_cpu(&self.cpu_features, &this.cpu_features)?;
        }
        let is_same_rate =
            self.counter_khz.abs_diff(this.counter_khz) <= this.counter_khz / RATE_PRECISION * 4;
        ensure!(is_same_rate, "the guest was saved on a CPU whose clock has another rate");
        Ok(())
    }

    /// All that can be compared exactly.
    pub fn identity(&self) -> Self {
        Self { counter_khz: 0, ..self.clone() }
    }
}

/// An open snapshot file whose owner, mode, version and size have been checked.
#[derive(Debug)]
pub struct SavedGuest {
    file: File,
    manifest: Manifest,
}

impl SavedGuest {
    /// `None` if there is no such file.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let Some(file) = caller::open_trusted(path)? else { return Ok(None) };
        let mut header = [0; Image::HEADER_LEN];
        file.read_exact_at(&mut header, 0).ok().context("the file is cut off")?;
        let manifest = parse_header(&header)?;
        ensure!(file.metadata()?.size() == manifest.size, "the file is cut off, or has grown");
        Ok(Some(Self { file, manifest }))
    }

    pub fn shape(&self) -> Shape {
        self.manifest.shape
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn check_host(&self, this: &Host) -> Result<()> {
        self.manifest.host.check(this)
    }

    /// Reads all of the file, which is too slow for a template's every use.
    pub fn check_content(&self) -> Result<()> {
        ensure!(checksum(&self.file, IMAGE_AT)? == self.manifest.checksum, "the file is damaged");
        Ok(())
    }

    pub fn into_origin(self) -> Result<BootSource> {
        Image::open(self.file, self.manifest.shape).map(BootSource::Snapshot)
    }
}

fn parse_header(header: &[u8]) -> Result<Manifest> {
    let rest = header.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
    let (version, manifest) = rest.context("the file is not a snapshot")?;
    crate::stored::check_version(u32::from_le_bytes(*version), VERSION)?;
    serde_json::from_slice(manifest).context("the file's manifest is malformed")
}

fn header(manifest: &Manifest) -> Result<Vec<u8>> {
    let mut header = [&MAGIC[..], &VERSION.to_le_bytes(), &serde_json::to_vec(manifest)?].concat();
    header.resize(Image::HEADER_LEN, b' ');
    Ok(header)
}

/// The CRC-32 of a file from `offset` on.
pub fn checksum(file: &File, mut offset: u64) -> Result<u32> {
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 256 << 10]);
    loop {
        match file.read_at(&mut buffer, offset)? {
            0 => return Ok(hasher.finalize()),
            len => {
                hasher.update(&buffer[..len]);
                offset += len as u64;
            }
        }
    }
}

/// A snapshot being written. It gets its name only when it is whole, and is removed otherwise.
#[derive(Debug)]
pub struct Draft {
    file: File,
    path: PathBuf,
    destination: PathBuf,
}

impl Draft {
    pub const EXTENSION: &str = "draft";

    pub fn create(destination: PathBuf) -> Result<Self> {
        let path = destination.with_extension(Self::EXTENSION);
        // One that a killed command left.
        let _ = fs::remove_file(&path);
        let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
        Ok(Self { file: file?, path, destination })
    }

    /// Where the machine writes its image.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Checks the image, writes the header, and syncs the file.
    pub(super) fn finish(&self, host: Host, shape: Shape) -> Result<()> {
        Image::open(self.file.try_clone()?, shape).context("the machine wrote no sound image")?;
        let (size, checksum) = (self.file.metadata()?.size(), checksum(&self.file, IMAGE_AT)?);
        self.file.write_all_at(&header(&Manifest { host, shape, size, checksum })?, 0)?;
        Ok(self.file.sync_data()?)
    }

    /// Removes the snapshot that this one is to replace, if there is one.
    pub fn remove_older(&self) -> Result<()> {
        if self.destination.try_exists()? {
            fs::remove_file(&self.destination)?;
            crate::atomic_file::sync_name(&self.destination)?;
        }
        Ok(())
    }

    /// Gives a finished draft its name.
    pub fn publish(self) -> Result<()> {
        fs::rename(&self.path, &self.destination)?;
        Ok(crate::atomic_file::sync_name(&self.destination)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // There is nothing by this name once it has been published.
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host() -> Host {
        let (backend, cpu_features) = (BackendKind::Kvm, vec![1, 2, 3, 0x10]);
        Host { backend, protocol: 1, cpu_features, counter_khz: 3_000_000, qemu: None }
    }

    fn manifest() -> Manifest {
        Manifest { host: host(), shape: Shape::fixed(64, 1), size: 0, checksum: 0 }
    }

    #[test]
    fn another_version_is_refused_by_number() {
        let mut header = header(&manifest()).unwrap();
        assert_eq!(parse_header(&header).unwrap().host, host());
        header[MAGIC.len()] = 9;
        assert!(parse_header(&header).unwrap_err().to_string().contains("version 9"));
    }

    #[test]
    fn an_emulated_guest_outlives_its_qemu_and_its_cpu() {
        let saved = Host { backend: BackendKind::Emulator, qemu: Some((1, 1)), ..host() };
        saved.check(&Host { qemu: Some((2, 2)), cpu_features: vec![9], ..saved.clone() }).unwrap();
    }

    #[test]
    fn each_difference_between_hosts_is_named() {
        let snapshot = SavedGuest { file: tempfile::tempfile().unwrap(), manifest: manifest() };
        snapshot.check_host(&Host { counter_khz: 3_001_000, ..host() }).unwrap();
        for (other, reason) in [
            (Host { backend: BackendKind::Emulator, ..host() }, "kvm backend"),
            (Host { protocol: 2, ..host() }, "version of agentvm"),
            (Host { cpu_features: vec![0x10, 2, 3, 0x20], ..host() }, "kind of CPU"),
            (Host { counter_khz: 2_900_000, ..host() }, "another rate"),
        ] {
            let error = snapshot.check_host(&other).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
