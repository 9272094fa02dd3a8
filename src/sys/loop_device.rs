//! Shows a file as a block device.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use super::checked;

const GET_FREE: libc::Ioctl = 0x4c82;
const CONFIGURE: libc::Ioctl = 0x4c0a;
const AUTOCLEAR: u32 = 4;
const ATTEMPTS: usize = 16;

/// `struct loop_config`, with names for the two fields that are set.
#[repr(C, align(8))]
struct LoopConfig {
    fd: u32,
    before_flags: [u32; 14],
    flags: u32,
    rest: [u64; 30],
}

const _: () = assert!(size_of::<LoopConfig>() == 304);

/// The device detaches by itself once it is neither open nor mounted.
pub fn attach(image: &File) -> io::Result<(PathBuf, File)> {
    let open = |path: &PathBuf| File::options().read(true).write(true).open(path);
    let control = open(&"/dev/loop-control".into())?;
    let config = LoopConfig { fd: image.as_raw_fd() as u32, before_flags: [0; 14], flags: AUTOCLEAR, rest: [0; 30] };
    for _ in 0..ATTEMPTS {
        // SAFETY: the ioctl takes no argument.
        let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), GET_FREE) })?;
        let path = PathBuf::from(format!("/dev/loop{number}"));
        let device = open(&path)?;
        // SAFETY: the ioctl reads a struct loop_config, which this is.
        match checked(unsafe { libc::ioctl(device.as_raw_fd(), CONFIGURE, &raw const config) }) {
            // Another process took it first.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            result => return result.map(|_| (path, device)),
        }
    }
    Err(io::Error::from_raw_os_error(libc::EBUSY))
}
