//! Compression is told by a stream's first bytes, because media types and file names often lie.

use std::io::{self, BufReader, Cursor, Read};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

/// Also gives all of the stream back.
pub fn detect(mut reader: impl Read) -> io::Result<(Compression, impl Read)> {
    let mut start = Vec::new();
    reader.by_ref().take(10).read_to_end(&mut start)?;
    let compression = match start[..] {
        [0x1f, 0x8b, 8, ..] => Compression::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Compression::Xz,
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => Compression::Bzip2,
        _ => Compression::None,
    };
    Ok((compression, Cursor::new(start).chain(reader)))
}

pub fn decompressed<'a>(reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (compression, reader) = detect(reader)?;
    let reader = BufReader::with_capacity(BUFFER_BYTES, reader);
    let plain: Box<dyn Read> = match compression {
        Compression::None => return Ok(Box::new(reader)),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(reader)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(reader)?),
        Compression::Xz => Box::new(lzma_rust2::XzReader::new(reader, true)),
        Compression::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(reader)),
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, plain)))
}
