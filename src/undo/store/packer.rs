//! Writes the chunks of a guest's memory that an earlier snapshot does not have.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::{Context, Result, ensure};

use crate::machine::{Image, Piece};
use crate::progress::Progress;

const CHUNK: usize = Image::CHUNK;
/// Memory is read in windows of this size, of which RAM has a whole number.
const WINDOW: usize = 1 << 20;

/// An earlier snapshot, with which a new one shares the memory that has not changed.
pub struct BaseSnapshot {
    pub image: Image,
    pub uses: Vec<u32>,
    /// The numbers of those of its files that may be shared.
    pub offered: BTreeSet<u32>,
}

impl BaseSnapshot {
    /// The number of the file that has the chunk at `start`, and where.
    fn locate(&self, start: usize) -> Option<(u32, u64)> {
        let pieces = self.image.pieces();
        let piece = pieces.get(pieces.partition_point(|piece| piece.extent.end < start + CHUNK))?;
        let (number, skipped) = (self.uses[piece.file], start.checked_sub(piece.extent.start)?);
        self.offered.contains(&number).then_some((number, piece.offset + skipped as u64))
    }
}

/// Writes a new `.pages` file, and lists where each piece of the guest's memory is.
pub struct Packer<'a> {
    pub out: BufWriter<&'a File>,
    number: u32,
    room: u64,
    pub size: u64,
    pub hasher: crc32fast::Hasher,
    pub pieces: Vec<Piece>,
    pub uses: Vec<u32>,
}

impl<'a> Packer<'a> {
    pub fn new(pages: &'a File, number: u32, room: u64) -> Self {
        let (out, (size, hasher, pieces)) =
            (BufWriter::with_capacity(WINDOW, pages), Default::default());
        Self { out, number, room, size, hasher, pieces, uses: vec![number] }
    }

    pub fn pack(&mut self, image: &Image, base: Option<&BaseSnapshot>) -> Result<()> {
        let windows = image.windows(WINDOW).context("read the guest's memory")?;
        let (mut now, mut before) = (vec![0; WINDOW], vec![0; WINDOW]);
        let mut progress = Progress::new("storing memory");
        for (done, start) in (0..).zip(windows.iter().map(|window| window * WINDOW)) {
            progress.show(done, windows.len() as u64);
            image.read(start, &mut now)?;
            base.map_or(Ok(()), |base| base.image.read(start, &mut before))?;
            let chunks = now.chunks(CHUNK).zip(before.chunks(CHUNK));
            for (start, (now, before)) in (start..).step_by(CHUNK).zip(chunks) {
                if now != [0; CHUNK] {
                    let shared = base.filter(|_| now == before).and_then(|it| it.locate(start));
                    let place = shared.map_or_else(|| self.write(now), Ok)?;
                    self.place(start, place);
                }
            }
        }
        Ok(())
    }

    /// Packs an image that has only what may differ from `base`, all of whose files are offered.
    pub fn pack_changes(&mut self, changes: &Image, base: &BaseSnapshot) -> Result<()> {
        let mut chunks = BTreeMap::new();
        for (image, has_changed) in [(&base.image, false), (changes, true)] {
            for Piece { extent, .. } in image.pieces() {
                let is_whole = extent.start % CHUNK == 0 && extent.end % CHUNK == 0;
                ensure!(is_whole, "the machine wrote no sound image");
                chunks.extend(extent.clone().step_by(CHUNK).map(|start| (start, has_changed)));
            }
        }
        let (mut now, mut before) = (vec![0; CHUNK], vec![0; CHUNK]);
        let (mut progress, total) = (Progress::new("storing memory"), chunks.len() as u64);
        for (done, (start, has_changed)) in (0..).zip(chunks) {
            if has_changed {
                progress.show(done, total);
                changes.read(start, &mut now)?;
                base.image.read(start, &mut before)?;
            }
            let place = match has_changed && now != before {
                true => (now != [0; CHUNK]).then(|| self.write(&now)).transpose()?,
                false => base.locate(start),
            };
            place.into_iter().for_each(|place| self.place(start, place));
        }
        Ok(())
    }

    fn write(&mut self, chunk: &[u8]) -> Result<(u32, u64)> {
        let offset = self.size;
        self.size += chunk.len() as u64;
        ensure!(
            self.size <= self.room,
            "the snapshots would take more of the disk than snapshot_limit allows; remove some \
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

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::plan::Shape;

    const SHAPE: Shape = Shape::fixed(2, 1);
    const CHUNKS: usize = 12;

    /// An image that has these chunks, each filled with one byte.
    fn image_of(chunks: &BTreeMap<usize, u8>) -> (Image, File) {
        let file = tempfile::tempfile().unwrap();
        let piece = |(&number, &byte): (&usize, &u8)| {
            let (extent, offset) = (number * CHUNK..(number + 1) * CHUNK, (number * CHUNK) as u64);
            file.write_all_at(&[byte; CHUNK], offset).unwrap();
            Piece { extent, file: 0, offset }
        };
        let (pieces, files) = (chunks.iter().map(piece).collect(), vec![file.try_clone().unwrap()]);
        (Image::assemble(files, pieces, Vec::new(), SHAPE).unwrap(), file)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn changes_are_laid_over_the_base_and_only_new_chunks_are_stored(
            base in prop::collection::btree_map(0..CHUNKS, 1..3_u8, 0..CHUNKS),
            changes in prop::collection::btree_map(0..CHUNKS, 0..3_u8, 0..CHUNKS),
        ) {
            let ((image, shared), pages) = (image_of(&base), tempfile::tempfile().unwrap());
            let earlier = BaseSnapshot { image, uses: vec![1], offered: [1].into() };
            let mut packer = Packer::new(&pages, 2, u64::MAX);
            packer.pack_changes(&image_of(&changes).0, &earlier).unwrap();
            packer.out.flush().unwrap();
            let new = changes.iter().filter(|&(at, byte)| *byte != 0 && base.get(at) != Some(byte));
            prop_assert_eq!(packer.size, (new.count() * CHUNK) as u64);

            let files = vec![pages.try_clone().unwrap(), shared];
            let packed = Image::assemble(files, packer.pieces, Vec::new(), SHAPE).unwrap();
            for number in 0..CHUNKS {
                let (mut chunk, byte) = ([9; CHUNK], changes.get(&number).or(base.get(&number)));
                packed.read(number * CHUNK, &mut chunk).unwrap();
                prop_assert!(chunk == [*byte.unwrap_or(&0); CHUNK], "{}", number);
            }
        }
    }
}
