//! Writes an image: packed and at once, or sparse and mostly while the guest still runs.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::fs::FallocateFlags;
use serde::Serialize;
use vm_memory::WriteVolatile;

use super::{Image, Index, MAX_EXTENTS, WorkingSet};
use crate::machine::ram::{self, Extent, Ram};

/// A run of zero pages up to this long is cheaper as a hole in the file than as one more extent.
const MIN_GAP: usize = 128 << 10;

impl Image {
    /// Writes an image to an empty file. All pages outside `candidates` are known to be zero.
    pub(in crate::machine) fn write(
        file: &File,
        ram: &Ram,
        candidates: Vec<Extent>,
        state: &impl Serialize,
    ) -> Result<()> {
        let longest_gap = MIN_GAP.max(ram.size() / MAX_EXTENTS);
        let (mut extents, mut end) = (Vec::<Extent>::new(), Self::HEADER_LEN);
        for run in non_zero_runs(ram, candidates) {
            let gap = extents.last().map(|last| run.start - last.end);
            let offset = end + gap.filter(|&gap| gap <= longest_gap).unwrap_or(0);
            end = offset + run.len();
            ram::extend(&mut extents, run.clone(), longest_gap);
            write_pages(file, offset, ram, run)?;
        }
        write_index(file, end, extents, state)
    }

    /// Writes an image whose extents are whole chunks, and cover `changed`, which is in order.
    /// It says nothing of the other pages.
    pub(in crate::machine) fn write_changes(
        file: &File,
        ram: &Ram,
        changed: &[Extent],
        state: &impl Serialize,
    ) -> Result<()> {
        let longest_gap = if changed.len() > MAX_EXTENTS { ram.size() / MAX_EXTENTS } else { 0 };
        let mut extents = Vec::new();
        for Extent { start, end } in changed {
            let chunks = start / Self::CHUNK * Self::CHUNK..end.next_multiple_of(Self::CHUNK);
            ram::extend(&mut extents, chunks, longest_gap);
        }
        let mut end = Self::HEADER_LEN;
        for extent in &extents {
            write_pages(file, end, ram, extent.clone())?;
            end += extent.len();
        }
        write_index(file, end, extents, state)
    }

    /// Begins an image whose one extent is all of RAM, so that each page has its place already.
    pub(in crate::machine) fn write_ahead(
        file: &File,
        ram: &Ram,
        candidates: Vec<Extent>,
    ) -> Result<()> {
        non_zero_runs(ram, candidates).try_for_each(|run| write_in_place(file, ram, run))
    }

    /// Ends such an image, given every page that has changed since it was begun.
    pub(in crate::machine) fn complete(
        file: &File,
        ram: &Ram,
        changed: &[Extent],
        state: &impl Serialize,
    ) -> Result<()> {
        changed.iter().try_for_each(|run| write_in_place(file, ram, run.clone()))?;
        write_index(file, Self::HEADER_LEN + ram.size(), vec![ram.all()], state)
    }
}

/// In order, although the candidates may overlap.
fn non_zero_runs(ram: &Ram, candidates: Vec<Extent>) -> impl Iterator<Item = Extent> {
    ram::union(candidates).into_iter().flat_map(|extent| ram.non_zero_pages(extent))
}

fn write_in_place(file: &File, ram: &Ram, run: Extent) -> Result<()> {
    write_pages(file, Image::HEADER_LEN + run.start, ram, run)
}

/// Straight from RAM, since the guest may stand still for as long as this takes.
fn write_pages(mut file: &File, offset: usize, ram: &Ram, run: Extent) -> Result<()> {
    if run.len() >= ram::HUGE_PAGE {
        // Or ext4 reserves each block as it comes. The write will meet any error again.
        let (start, len) = (offset as u64, run.len() as u64);
        let _ = rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, start, len);
    }
    file.seek(SeekFrom::Start(offset as u64))?;
    file.as_fd().write_all_volatile(&ram.slice(run)).context("write the guest's memory")
}

fn write_index(
    file: &File,
    offset: usize,
    extents: Vec<Extent>,
    state: &impl Serialize,
) -> Result<()> {
    let state = postcard::to_extend(state, Vec::new())?;
    Index { extents, state, working_set: WorkingSet::default() }.write(file, offset)
}
