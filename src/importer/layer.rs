//! One layer: where its bytes are, and how they go into a request. All of it blocks.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use client::Step;
use protocol::wire::Digest;

use super::Observer;
use super::compression::decompressed;
use super::registry::Blob;

const FRAME_BYTES: usize = 256 << 10;

pub struct Layer {
    /// Of its plain tar.
    pub hash: Option<Digest>,
    pub content: Content,
}

pub enum Content {
    Stored(Slice),
    Remote(Blob),
    Folder(PathBuf),
}

/// A file, or a member of an archive. Each clone reads on its own.
#[derive(Clone)]
pub struct Slice {
    file: Arc<File>,
    offset: u64,
    pub bytes: u64,
}

impl Slice {
    pub fn of(file: File) -> io::Result<Self> {
        Ok(Self { bytes: file.metadata()?.len(), file: file.into(), offset: 0 })
    }

    /// Keeps all that `reader` gives in a file without a name.
    pub fn spooled(mut reader: impl Read) -> io::Result<Self> {
        // /tmp is often in memory, and an image can be larger than that.
        let folder = std::env::var_os("TMPDIR").map_or_else(|| PathBuf::from("/var/tmp"), PathBuf::from);
        let unwritable =
            |error: io::Error| io::Error::other(format!("cannot write in {}: {error}; set TMPDIR", folder.display()));
        let mut file = BufWriter::with_capacity(FRAME_BYTES, tempfile::tempfile_in(&folder).map_err(unwritable)?);
        io::copy(&mut reader, &mut file)?;
        Self::of(file.into_inner()?)
    }

    pub fn part(&self, offset: u64, bytes: u64) -> Self {
        Self { file: self.file.clone(), offset: self.offset + offset, bytes }
    }

    pub fn file(&self) -> &File {
        &self.file
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = buffer.len().min(self.bytes.try_into().unwrap_or(usize::MAX));
        let length = self.file.read_at(&mut buffer[..most], self.offset)?;
        (self.offset, self.bytes) = (self.offset + length as u64, self.bytes - length as u64);
        if length == 0 && most > 0 { Err(io::Error::other("the archive is cut short")) } else { Ok(length) }
    }
}

struct Observed<'a, T>(T, &'a Observer);

impl<T: Read> Read for Observed<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| self.1(Step::Moved(length as u64)))
    }
}

impl<T: Write> Write for Observed<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&length| self.1(Step::Moved(length as u64)))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

struct Frames<'a>(&'a mut dyn Write);

impl Write for Frames<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let frame = &bytes[..bytes.len().min(FRAME_BYTES)];
        if !frame.is_empty() {
            self.0.write_all(&(frame.len() as u32).to_be_bytes())?;
            self.0.write_all(frame)?;
        }
        Ok(frame.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Layer {
    /// As it is stored. A folder's is not known.
    pub fn bytes(&self) -> u64 {
        match &self.content {
            Content::Stored(slice) => slice.bytes,
            Content::Remote(blob) => blob.bytes,
            Content::Folder(_) => 0,
        }
    }

    /// Its tar, for a look before it is sent. What has to be downloaded is kept, so that this happens once.
    pub fn preview(&mut self, observer: &Observer) -> io::Result<Box<dyn Read>> {
        if let Content::Remote(blob) = &self.content {
            self.content = Content::Stored(Slice::spooled(Observed(blob.download(), observer))?);
        }
        match &self.content {
            Content::Stored(slice) => decompressed(slice.clone()),
            _ => Ok(Box::new(io::empty())),
        }
    }

    /// The frame that ends it is written only when all of it has been read and checked.
    pub fn write_frames(&self, writer: &mut dyn Write, observer: &Observer) -> io::Result<Vec<String>> {
        let mut frames = BufWriter::with_capacity(FRAME_BYTES, Frames(writer));
        let mut copy = |stored: &mut dyn Read| io::copy(&mut decompressed(Observed(stored, observer))?, &mut frames);
        let remarks = match &self.content {
            Content::Stored(slice) => copy(&mut slice.clone()).map(|_| Vec::new()),
            Content::Remote(blob) => copy(&mut blob.download()).map(|_| Vec::new()),
            Content::Folder(folder) => client::pack(folder, Observed(&mut frames, observer)),
        }?;
        frames.into_inner()?.0.write_all(&[0; 4]).map(|()| remarks)
    }

    pub fn failure(&self, index: usize, error: &io::Error) -> String {
        match &self.hash {
            Some(hash) => format!("layer {}, with the digest {hash}, is damaged or cannot be read: {error}", index + 1),
            None => error.to_string(),
        }
    }
}
