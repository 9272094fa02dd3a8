//! The extended attributes of an open file or folder.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::checked;

/// `ask` takes a buffer and its length. Given none, it says how long one must be.
fn fetch(ask: impl Fn(*mut u8, usize) -> isize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; checked(ask(std::ptr::null_mut(), 0) as i64)? as usize];
    if !bytes.is_empty() {
        let length = checked(ask(bytes.as_mut_ptr(), bytes.len()) as i64)?;
        bytes.truncate(length as usize);
    }
    Ok(bytes)
}

pub fn names(file: BorrowedFd<'_>) -> io::Result<Vec<CString>> {
    // SAFETY: `fetch` gives a buffer of that length.
    let list = match fetch(|buffer, length| unsafe { libc::flistxattr(file.as_raw_fd(), buffer.cast(), length) }) {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
        list => list?,
    };
    Ok(list.split_inclusive(|byte| *byte == 0).flat_map(CStr::from_bytes_with_nul).map(CStr::to_owned).collect())
}

pub fn get(file: BorrowedFd<'_>, name: &CStr) -> io::Result<Vec<u8>> {
    // SAFETY: `fetch` gives a buffer of that length.
    fetch(|buffer, length| unsafe { libc::fgetxattr(file.as_raw_fd(), name.as_ptr(), buffer.cast(), length) })
}

pub fn set(file: BorrowedFd<'_>, name: &CStr, value: &[u8]) -> io::Result<()> {
    // SAFETY: the value has the length that is declared.
    checked(unsafe { libc::fsetxattr(file.as_raw_fd(), name.as_ptr(), value.as_ptr().cast(), value.len(), 0) })
        .map(drop)
}
