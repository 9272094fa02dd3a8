//! The supervisor's end of a sandbox's terminal.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use super::{checked, new_descriptor};

/// Opens the other end without a path, which the sandbox could have changed.
pub fn open_peer(master: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let (is_locked, flags): (libc::c_int, _) = (0, libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC);
    // SAFETY: the first call reads one int. The second takes a number, and returns a new descriptor.
    unsafe {
        checked(libc::ioctl(master.as_raw_fd(), libc::TIOCSPTLCK, &raw const is_locked))?;
        new_descriptor(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags))
    }
}

pub fn resize(master: BorrowedFd<'_>, rows: u16, columns: u16) -> io::Result<()> {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the call reads one `winsize`.
    checked(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) }).map(drop)
}

/// Signals the terminal's foreground group. The kernel takes only the three signals that have a key.
pub fn signal_foreground(master: BorrowedFd<'_>, signal: libc::c_int) -> io::Result<()> {
    // SAFETY: the call takes a number.
    checked(unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCSIG, libc::c_long::from(signal)) }).map(drop)
}
