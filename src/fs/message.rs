//! Reads FUSE requests and writes their replies, in memory that the guest may change at any moment.
//!
//! Whatever is parsed is copied out first. File data is never parsed, so the host's kernel moves it
//! straight between the file and the guest.

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, ReadWriteFlags, Result};
use smallvec::SmallVec;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::name::Name;
use super::wire::OutHeader;

/// The longest string in a request, with its NUL: a symbolic link's target.
const MAX_STRING: usize = 4096;
const HEADER_LEN: usize = size_of::<OutHeader>();

/// A position for reading or writing in a list of guest buffers.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    buffers: &'a [VolatileSlice<'a>],
    position: usize,
    end: usize,
}

impl<'a> Cursor<'a> {
    fn new(buffers: &'a [VolatileSlice<'a>]) -> Self {
        let end = buffers.iter().fold(0, |sum: usize, buffer| sum.saturating_add(buffer.len()));
        Self { buffers, position: 0, end }
    }

    fn remaining(&self) -> usize {
        self.end.saturating_sub(self.position)
    }

    /// The next `len` bytes, in pieces.
    fn peek(&self, mut len: usize) -> Result<impl Iterator<Item = VolatileSlice<'a>> + use<'a>> {
        if len > self.remaining() {
            return Err(Errno::INVAL);
        }
        let mut skip = self.position;
        let pieces = self.buffers.iter().map_while(move |buffer| {
            let start = skip.min(buffer.len());
            let count = len.min(buffer.len() - start);
            let piece = buffer.subslice(start, count).ok().filter(|_| len > 0);
            skip -= start;
            len -= count;
            piece
        });
        Ok(pieces.filter(|piece| !piece.is_empty()))
    }

    /// Skips the next `len` bytes and returns them, if all are in the first buffer, as most are.
    fn take_from_first(&mut self, len: usize) -> Option<VolatileSlice<'a>> {
        let piece = self.buffers.first()?.subslice(self.position, len).ok()?;
        self.position += len;
        Some(piece)
    }

    fn read(&mut self, target: &mut [u8]) -> Result<()> {
        if let Some(piece) = self.take_from_first(target.len()) {
            piece.copy_to(target);
            return Ok(());
        }
        let mut done = 0;
        for piece in self.peek(target.len())? {
            done += piece.copy_to(&mut target[done..]);
        }
        self.position += done;
        Ok(())
    }

    fn write(&mut self, source: &[u8]) -> Result<()> {
        if let Some(piece) = self.take_from_first(source.len()) {
            piece.copy_from(source);
            return Ok(());
        }
        let mut done = 0;
        for piece in self.peek(source.len())? {
            piece.copy_from(&source[done..]);
            done += piece.len();
        }
        self.position += done;
        Ok(())
    }

    /// Moves up to `len` bytes between here and a file.
    fn transfer(&self, call: Transfer, len: usize, flags: ReadWriteFlags) -> Result<usize> {
        let mut vectors = SmallVec::<[libc::iovec; 4]>::new();
        for piece in self.peek(len)? {
            let base: *mut libc::c_void = piece.ptr_guard_mut().as_ptr().cast();
            match vectors.last_mut() {
                Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == base => {
                    last.iov_len += piece.len();
                }
                _ => vectors.push(libc::iovec { iov_base: base, iov_len: piece.len() }),
            }
        }
        let count = i32::try_from(vectors.len()).map_err(|_| Errno::INVAL)?;
        let (call, file, offset) = match call {
            Transfer::From(file, offset) => (libc::SYS_preadv2, file, offset),
            Transfer::To(file, offset) => (libc::SYS_pwritev2, file, offset),
        };
        let offset = i64::try_from(offset).map_err(|_| Errno::INVAL)?;
        // SAFETY: each vector lies within `self.buffers`, which are mapped for `'a`. They are
        // volatile memory, to which no Rust reference exists, so the kernel may read or write them.
        let moved = unsafe {
            libc::syscall(call, file.as_raw_fd(), vectors.as_ptr(), count, offset, 0, flags.bits())
        };
        usize::try_from(moved).map_err(|_| errno(&std::io::Error::last_os_error()))
    }
}

/// The direction, file and offset of a copy between guest buffers and a file.
enum Transfer<'a> {
    From(BorrowedFd<'a>, u64),
    To(BorrowedFd<'a>, u64),
}

/// The error number to tell the guest.
pub fn errno(error: &std::io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

/// Reads the fields of one FUSE request from the guest's buffers.
pub struct Request<'a> {
    cursor: Cursor<'a>,
    names: Vec<Name>,
}

impl<'a> Request<'a> {
    pub fn new(buffers: &'a [VolatileSlice<'a>]) -> Self {
        Self { cursor: Cursor::new(buffers), names: Vec::new() }
    }

    pub fn take<T: FromBytes + IntoBytes>(&mut self) -> Result<T> {
        let mut value = T::new_zeroed();
        self.cursor.read(value.as_mut_bytes())?;
        Ok(value)
    }

    pub fn bytes(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len.min(self.cursor.remaining())];
        self.cursor.read(&mut bytes)?;
        if bytes.len() == len { Ok(bytes) } else { Err(Errno::INVAL) }
    }

    pub fn string(&mut self) -> Result<CString> {
        let start = self.cursor.position;
        let bytes = self.bytes(self.cursor.remaining().min(MAX_STRING))?;
        let string = CStr::from_bytes_until_nul(&bytes).map_err(|_| Errno::INVAL)?;
        self.cursor.position = start + string.count_bytes() + 1;
        Ok(string.to_owned())
    }

    pub fn name(&mut self) -> Result<Name> {
        let name = Name::try_from(self.string()?)?;
        self.names.push(name.clone());
        Ok(name)
    }

    /// The names read so far.
    pub fn into_names(self) -> Vec<Name> {
        self.names
    }

    /// Writes up to `len` of the remaining bytes to a file.
    pub fn write_to(
        &self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        flags: ReadWriteFlags,
    ) -> Result<usize> {
        self.cursor.transfer(Transfer::To(file, offset), len, flags)
    }
}

/// Writes one FUSE reply into the guest's buffers. Its header is written last.
pub struct Reply<'a> {
    cursor: Cursor<'a>,
    /// Goes into the header's length; see [`super::wire::news`].
    pub news: u32,
}

impl<'a> Reply<'a> {
    pub fn new(buffers: &'a [VolatileSlice<'a>]) -> Self {
        Self { cursor: Cursor { position: HEADER_LEN, ..Cursor::new(buffers) }, news: 0 }
    }

    pub fn room(&self) -> usize {
        self.cursor.remaining()
    }

    /// How many bytes follow the header so far.
    pub fn body_len(&self) -> usize {
        self.cursor.position - HEADER_LEN
    }

    pub fn put<T: Immutable + IntoBytes + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.cursor.write(value.as_bytes())
    }

    /// Appends up to `len` bytes of a file, and says how many.
    pub fn read_from(
        &mut self,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        flags: ReadWriteFlags,
    ) -> Result<usize> {
        let count = self.cursor.transfer(Transfer::From(file, offset), len, flags)?;
        self.cursor.position += count;
        Ok(count)
    }

    /// Returns the reply's length, which is 0 if the guest left no room for one.
    pub fn finish(self, unique: u64, result: Result<()>) -> u32 {
        let (len, error) = match result {
            Ok(()) => (self.cursor.position, 0),
            Err(errno) => (HEADER_LEN, -errno.raw_os_error()),
        };
        let len = u32::try_from(len).unwrap_or(u32::MAX);
        let header = OutHeader { len: len | self.news, error, unique };
        Cursor { position: 0, ..self.cursor }.write(header.as_bytes()).map_or(0, |()| len)
    }
}
