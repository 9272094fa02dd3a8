//! Shows a file as a block device.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::sys::stat::{Mode, SFlag, major, makedev, minor, mknod};

use super::checked;

const GET_FREE: libc::Ioctl = 0x4c82;
const CONFIGURE: libc::Ioctl = 0x4c0a;
const SET_CAPACITY: libc::Ioctl = 0x4c07;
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

/// A container's `/dev` is a copy from its start, and lacks the node of a device that came later.
fn open_device(name: &Path) -> io::Result<(PathBuf, File)> {
    let path = Path::new("/dev").join(name);
    if !path.exists() {
        let numbers = fs::read_to_string(Path::new("/sys/block").join(name).join("dev"))?;
        let parse = |(major, minor): (&str, &str)| Some(makedev(major.parse().ok()?, minor.parse().ok()?));
        let device = numbers.trim().split_once(':').and_then(parse).ok_or(io::ErrorKind::InvalidData)?;
        mknod(&path, SFlag::S_IFBLK, Mode::S_IRUSR | Mode::S_IWUSR, device)
            .map_err(|errno| io::Error::other(format!("{} is missing, and cannot be made: {errno}", path.display())))?;
    }
    let file = File::options().read(true).write(true).open(&path)?;
    Ok((path, file))
}

/// Has the device with this number take the length that its file has now.
pub fn resize(number: u64) -> io::Result<()> {
    let known_as = fs::read_link(format!("/sys/dev/block/{}:{}", major(number), minor(number)))?;
    let (_, device) = open_device(known_as.file_name().unwrap_or_default().as_ref())?;
    // SAFETY: the ioctl takes no argument.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), SET_CAPACITY) }).map(drop)
}

/// The device detaches by itself once it is neither open nor mounted.
pub fn attach(image: &File) -> io::Result<(PathBuf, File)> {
    let control = File::options().read(true).write(true).open("/dev/loop-control")?;
    let config = LoopConfig { fd: image.as_raw_fd() as u32, before_flags: [0; 14], flags: AUTOCLEAR, rest: [0; 30] };
    for _ in 0..ATTEMPTS {
        // SAFETY: the ioctl takes no argument.
        let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), GET_FREE) })?;
        let (path, device) = open_device(format!("loop{number}").as_ref())?;
        // SAFETY: the ioctl reads a struct loop_config, which this is.
        match checked(unsafe { libc::ioctl(device.as_raw_fd(), CONFIGURE, &raw const config) }) {
            // Another process took it first.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            result => return result.map(|_| (path, device)),
        }
    }
    Err(io::Error::from_raw_os_error(libc::EBUSY))
}
