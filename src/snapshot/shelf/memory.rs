//! Stores a guest so that it shares with an earlier snapshot the memory that has not changed.
//!
//! The machine writes a whole image to a nameless draft, which seldom reaches the disk. The guest
//! then goes on while the command compares. So a machine never holds another snapshot for writing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Pending, Point, Shelf};
use crate::machine::{Image, Piece};
use crate::plan::{Settings, Shape};
use crate::progress::Progress;
use crate::snapshot::format::Host;
use crate::snapshot::template;

/// Then the version and a CRC-32 of the rest, each a u32, and then the [`Index`].
const MAGIC: &[u8; 16] = b"agentvm  rewind ";
const VERSION: u32 = 1;
const MAX_INDEX_LEN: u64 = 1 << 30;
/// Memory is compared, and shared, in chunks of this size.
const CHUNK: usize = 16 << 10;
/// And read in windows of this size, of which RAM has a whole number.
const WINDOW: usize = 1 << 20;
/// The most files that one snapshot takes pages from.
const MAX_LENDERS: usize = 32;

#[derive(Serialize, Deserialize)]
struct Index {
    host: Host,
    shape: Shape,
    /// Their files are indexes into [`Point::uses`].
    pieces: Vec<Piece>,
    state: Vec<u8>,
}

/// A `.pages` file as it was written.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seal {
    size: u64,
    checksum: u32,
    /// While its ctime is the same nothing has written to it, and a rewind need not read it all.
    changed: (i64, i64),
}

impl Seal {
    fn check(&self, file: &File) -> Result<()> {
        let status = file.metadata()?;
        ensure!(status.len() == self.size, "it is cut off, or has grown");
        if (status.ctime(), status.ctime_nsec()) != self.changed {
            ensure!(crate::snapshot::format::checksum(file, 0)? == self.checksum, "it is damaged");
        }
        Ok(())
    }
}

impl Shelf {
    /// An empty file for the machine's image, which goes when it is closed.
    pub fn draft(&self) -> Result<File> {
        let path = self.path(0, "draft");
        let file = self.create(&path)?;
        fs::remove_file(path)?;
        Ok(file)
    }

    /// Opens a snapshot's guest, if it is whole and this host can run it.
    pub fn load(&self, point: &Point, settings: &Settings) -> Result<(Shape, Image)> {
        let load = || -> Result<_> {
            let Index { host, shape, pieces, state } = self.read_index(point)?;
            let this_host = Host::this(settings)?;
            host.check(&this_host)?;
            let open = |&number: &u32| {
                let file = self.open_file(number, "pages")?;
                self.catalogue.pages.get(&number).context("it is damaged")?.check(&file)?;
                Ok(file)
            };
            let files = point.uses.iter().map(open).collect::<Result<_>>()?;
            let mut image = Image::assemble(files, pieces, state, shape)?;
            // A guest wakes through much the same code and data as a template's clone does.
            if let Some(template) = template::existing(settings, &this_host, shape) {
                image.take_working_set_of(template);
            }
            Ok((shape, image))
        };
        load().with_context(|| format!("cannot use the snapshot {:?}", point.label))
    }

    fn read_index(&self, point: &Point) -> Result<Index> {
        let mut bytes = Vec::new();
        self.open_file(point.number, "index")?.take(MAX_INDEX_LEN).read_to_end(&mut bytes)?;
        let (magic, rest) = bytes.split_first_chunk().context("it is cut off")?;
        let (version, rest) = rest.split_first_chunk().context("it is cut off")?;
        let (checksum, rest) = rest.split_first_chunk().context("it is cut off")?;
        let [version, checksum] = [*version, *checksum].map(u32::from_le_bytes);
        ensure!(magic == MAGIC, "it is not a snapshot");
        crate::stored::check_version(version, VERSION)?;
        ensure!(crc32fast::hash(rest) == checksum, "it is cut off or damaged");
        postcard::from_bytes(rest).context("it is malformed")
    }

    /// Stores the guest in `draft` as a snapshot, in place of any with the same label.
    pub fn add(
        &mut self,
        mut point: Point,
        pending: Option<Pending>,
        (draft, shape): (File, Shape),
        settings: &Settings,
    ) -> Result<Point> {
        let image = Image::open(draft, shape).context("the machine wrote no sound image")?;
        point.number = self.next_number()?;
        // The guest's changes are refused once there is no room left to log them.
        let room = self.room(settings) / if point.is_automatic { 2 } else { 1 };
        let pages = self.create(&self.path(point.number, "pages"))?;
        let mut packer = Packer::new(&pages, point.number, room);
        packer.pack(&image, self.lender(settings, shape).as_ref())?;
        let Packer { mut out, pieces, uses, size, hasher, .. } = packer;
        out.flush().and_then(|()| pages.sync_data()).context("write the guest's memory")?;
        let status = pages.metadata()?;
        let changed = (status.ctime(), status.ctime_nsec());

        let state = image.raw_state().to_vec();
        let index = Index { host: Host::this(settings)?, shape, pieces, state };
        let body = postcard::to_extend(&index, Vec::new())?;
        let [version, checksum] = [VERSION, crc32fast::hash(&body)].map(u32::to_le_bytes);
        let bytes = [&MAGIC[..], &version, &checksum, &body].concat();
        let file = self.create(&self.path(point.number, "index"))?;
        file.write_all_at(&bytes, 0).and_then(|()| file.sync_data()).context("write the index")?;

        (point.uses, point.size) = (uses, size + bytes.len() as u64);
        let catalogue = &mut self.catalogue;
        catalogue.pages.insert(point.number, Seal { size, checksum: hasher.finalize(), changed });
        catalogue.points.retain(|other| other.label != point.label);
        catalogue.points.push(point.clone());
        catalogue.nearest = point.number;
        self.set_pending(pending).map(|()| point)
    }

    /// The snapshot to share memory with, if there is a sound one.
    fn lender(&self, settings: &Settings, shape: Shape) -> Option<Lender> {
        let nearest = self.points().iter().find(|point| point.number == self.catalogue.nearest);
        let point = nearest.or(self.points().iter().rfind(|point| point.has_memory()))?;
        let (_, image) = self.load(point, settings).ok().filter(|loaded| loaded.0 == shape)?;
        let mut in_use = BTreeMap::<u32, u64>::new();
        for piece in image.pieces() {
            *in_use.entry(point.uses[piece.file]).or_default() += piece.extent.len() as u64;
        }
        // A file that is mostly dead is left out, so that it can go with its last snapshot.
        let is_worth =
            |&(number, bytes): &(u32, u64)| bytes >= self.catalogue.pages[&number].size / 4;
        let mut worth: Vec<_> = in_use.into_iter().filter(is_worth).collect();
        worth.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
        let offered = worth.into_iter().take(MAX_LENDERS - 1).map(|(number, _)| number).collect();
        Some(Lender { image, uses: point.uses.clone(), offered })
    }
}

struct Lender {
    image: Image,
    uses: Vec<u32>,
    offered: BTreeSet<u32>,
}

impl Lender {
    /// The number of the file that has the chunk at `start`, and where.
    fn locate(&self, start: usize) -> Option<(u32, u64)> {
        let pieces = self.image.pieces();
        let piece = pieces.get(pieces.partition_point(|piece| piece.extent.end < start + CHUNK))?;
        let (number, skipped) = (self.uses[piece.file], start.checked_sub(piece.extent.start)?);
        self.offered.contains(&number).then_some((number, piece.offset + skipped as u64))
    }
}

struct Packer<'a> {
    out: BufWriter<&'a File>,
    number: u32,
    room: u64,
    size: u64,
    hasher: crc32fast::Hasher,
    pieces: Vec<Piece>,
    uses: Vec<u32>,
}

impl<'a> Packer<'a> {
    fn new(pages: &'a File, number: u32, room: u64) -> Self {
        let (out, (size, hasher, pieces)) =
            (BufWriter::with_capacity(WINDOW, pages), Default::default());
        Self { out, number, room, size, hasher, pieces, uses: vec![number] }
    }

    fn pack(&mut self, image: &Image, lender: Option<&Lender>) -> Result<()> {
        let windows = image.windows(WINDOW).context("read the guest's memory")?;
        let (mut now, mut before) = (vec![0; WINDOW], vec![0; WINDOW]);
        let mut progress = Progress::new("storing memory");
        for (done, start) in (0..).zip(windows.iter().map(|window| window * WINDOW)) {
            progress.show(done, windows.len() as u64);
            image.read(start, &mut now)?;
            lender.map_or(Ok(()), |lender| lender.image.read(start, &mut before))?;
            let chunks = now.chunks(CHUNK).zip(before.chunks(CHUNK));
            for (start, (now, before)) in (start..).step_by(CHUNK).zip(chunks) {
                if now != [0; CHUNK] {
                    let lent = lender.filter(|_| now == before).and_then(|it| it.locate(start));
                    let place = lent.map_or_else(|| self.write(now), Ok)?;
                    self.place(start, place);
                }
            }
        }
        Ok(())
    }

    fn write(&mut self, chunk: &[u8]) -> Result<(u32, u64)> {
        let offset = self.size;
        self.size += chunk.len() as u64;
        ensure!(
            self.size <= self.room,
            "its snapshots would take more of the disk than snapshot_limit allows; remove some \
             with `agentvm snapshot --rm`, or raise that limit and restart the container"
        );
        self.hasher.update(chunk);
        self.out.write_all(chunk).context("write the guest's memory")?;
        Ok((self.number, offset))
    }

    fn place(&mut self, start: usize, (number, offset): (u32, u64)) {
        let file = self.uses.iter().position(|&used| used == number).unwrap_or_else(|| {
            self.uses.push(number);
            self.uses.len() - 1
        });
        match self.pieces.last_mut() {
            Some(last)
                if (last.file, last.extent.end) == (file, start)
                    && last.offset + last.extent.len() as u64 == offset =>
            {
                last.extent.end += CHUNK;
            }
            _ => self.pieces.push(Piece { extent: start..start + CHUNK, file, offset }),
        }
    }
}
