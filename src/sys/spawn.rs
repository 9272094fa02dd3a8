//! Starts bubblewrap, already in its cgroup and as its uid, and the one host tool that the daemon uses.

use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Arc;
use std::{io, ptr};

use super::overlay::Overlay;
use super::process::Process;
use super::vfork::{self, Failure, call};

const SIGNAL_MAX: usize = 64;
const SIGSET_BYTES: usize = 8;

pub struct Launch {
    pub program: Arc<OwnedFd>,
    pub argv: Vec<CString>,
    /// They become descriptors 0, 1, 2 and so on. The program inherits no other, and no environment.
    pub descriptors: Vec<Arc<OwnedFd>>,
    pub cgroup: Option<Arc<OwnedFd>>,
    pub uid: Option<u32>,
    /// Mounted first, in namespaces that the program then starts in. It has the same uid.
    pub overlay: Option<Overlay>,
    /// The soft and the hard limit of each.
    pub limits: Vec<(nix::sys::resource::Resource, [u64; 2])>,
}

impl Launch {
    /// `--die-with-parent` follows the calling thread, so call this from one that lasts.
    pub fn start(&self) -> io::Result<Process> {
        let argv: Vec<_> = self.argv.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
        let mut sources: Vec<_> = self.descriptors.iter().chain([&self.program]).map(|fd| fd.as_raw_fd()).collect();
        let cgroup = self.cgroup.as_deref().map(AsFd::as_fd);
        // SAFETY: `execute` makes only system calls, on memory that was prepared above.
        unsafe { vfork::start(0, cgroup, &mut || self.execute(&argv, &mut sources)) }
    }

    /// # Safety
    /// Only for a child of `vfork::start`. `argv` ends with a null, and the last source is the program.
    unsafe fn execute(&self, argv: &[*const libc::c_char], sources: &mut [RawFd]) -> Result<(), Failure> {
        let (zeroes, no_variables) = ([0u64; 4], [ptr::null::<libc::c_char>()]);
        let count = self.descriptors.len();
        // SAFETY: each pointer is to a live value of the size that its call reads. The child has its own
        // table of descriptors and of signal handlers.
        unsafe {
            if let Some(overlay) = &self.overlay {
                overlay.mount()?;
            }
            // A source may have a number that another must take, so those move out of the way first.
            for source in sources.iter_mut().filter(|source| (**source as usize) <= count) {
                *source =
                    call!("move a descriptor", libc::SYS_fcntl, *source, libc::F_DUPFD_CLOEXEC, count + 1) as RawFd;
            }
            for (target, source) in sources.iter().enumerate() {
                call!("pass a descriptor", libc::SYS_dup3, *source, target, 0);
            }
            call!("close descriptors", libc::SYS_close_range, count, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            for (resource, limit) in &self.limits {
                call!("set a resource limit", libc::SYS_prlimit64, 0, *resource, limit.as_ptr(), 0);
            }
            // A terminal's Ctrl-C is for the daemon, which drains.
            call!("start a session", libc::SYS_setsid);
            if let (Some(uid), None) = (self.uid, &self.overlay) {
                vfork::become_user(uid)?;
            }
            // An ignored signal, such as Rust's SIGPIPE, would stay ignored in the payload.
            for signal in 1..=SIGNAL_MAX {
                libc::syscall(libc::SYS_rt_sigaction, signal, zeroes.as_ptr(), 0usize, SIGSET_BYTES);
            }
            call!("unblock signals", libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, zeroes.as_ptr(), 0, SIGSET_BYTES);
            let (path, flags) = (c"".as_ptr(), libc::AT_EMPTY_PATH);
            call!("execute bubblewrap", libc::SYS_execveat, count, path, argv.as_ptr(), no_variables.as_ptr(), flags);
        }
        Ok(())
    }
}

/// Runs a host program to its end, with no environment.
pub fn run_tool(program: &Path, arguments: &[&OsStr]) -> io::Result<Output> {
    Command::new(program).args(arguments).env_clear().stdin(Stdio::null()).output()
}

pub fn find_on_path(name: &str) -> Option<PathBuf> {
    let is_program =
        |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
    let folders = std::env::var_os("PATH")?;
    std::env::split_paths(&folders)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(name))
        .find(is_program)
}
