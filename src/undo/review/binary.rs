//! The parts of git's patch format that are not text.

use std::io::{self, Read, Write};

use flate2::Compression;
use flate2::read::ZlibEncoder;
use sha1::{Digest, Sha1};

const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line begins with the letter for its number of bytes.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The name that git gives a file with these bytes.
pub fn object_name(size: u64, mut bytes: impl Read) -> io::Result<String> {
    let mut hasher = Sha1::new().chain_update(format!("blob {size}\0"));
    io::copy(&mut bytes, &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}

pub fn write_literal(out: &mut impl Write, size: u64, bytes: impl Read) -> io::Result<()> {
    writeln!(out, "literal {size}")?;
    let mut packed = io::BufReader::new(ZlibEncoder::new(bytes, Compression::fast()));
    let (mut line, mut text) = (Vec::new(), Vec::new());
    while packed.by_ref().take(LENGTHS.len() as u64).read_to_end(&mut line)? > 0 {
        text.push(LENGTHS[line.len() - 1]);
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let digit =
                |power| BASE85[(u32::from_be_bytes(padded) / 85u32.pow(power) % 85) as usize];
            text.extend([4, 3, 2, 1, 0].map(digit));
        }
        text.push(b'\n');
        out.write_all(&text)?;
        line.clear();
        text.clear();
    }
    writeln!(out)
}

/// A path as git writes it: in quotes, with C's escapes, unless it is plain.
pub fn quote(prefix: &str, path: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).into(),
        _ => format!("\\{byte:03o}"),
    };
    let text = format!("{prefix}{}", path.iter().map(escape).collect::<String>());
    if path.iter().all(is_plain) { text } else { format!("\"{text}\"") }
}
