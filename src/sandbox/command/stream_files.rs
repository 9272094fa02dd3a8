//! Streams that become artifacts. Each is an unnamed file in the output root, so one quota bounds them and the outputs.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

pub struct StreamFiles {
    folder: OwnedFd,
    pub files: [Option<File>; 2],
    /// For both together. It also holds where the kernel has no quota.
    room_bytes: u64,
    pub is_cut: bool,
}

impl StreamFiles {
    pub fn new(folder: OwnedFd, room_bytes: u64) -> Self {
        Self { folder, files: [None, None], room_bytes, is_cut: false }
    }

    pub fn open(&mut self, index: usize) -> io::Result<&mut File> {
        let flags = OFlag::O_TMPFILE | OFlag::O_RDWR | OFlag::O_CLOEXEC;
        Ok(match &mut self.files[index] {
            Some(file) => file,
            none => none.insert(openat(&self.folder, ".", flags, Mode::S_IRUSR)?.into()),
        })
    }

    /// Returns the part of `bytes` that fitted. Once something is lost nothing more is kept, so no file has a gap.
    pub fn append<'a>(&mut self, index: usize, bytes: &'a [u8]) -> io::Result<&'a [u8]> {
        let (mut kept, most) = (0, bytes.len().min(usize::try_from(self.room_bytes).unwrap_or(usize::MAX)));
        while kept < most && !self.is_cut {
            match self.open(index).and_then(|file| file.write(&bytes[kept..most])) {
                Ok(written) => kept += written,
                Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => break,
                Err(error) => return Err(error),
            }
        }
        self.room_bytes -= kept as u64;
        self.is_cut |= kept < bytes.len();
        Ok(&bytes[..kept])
    }
}
