//! A child that borrows this process's memory until it executes or exits. Unlike a fork, it costs the
//! same however large the daemon is.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::{io, ptr};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};

use super::new_descriptor;
use super::process::Process;

const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;

/// The step at which a child gave up.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    step: &'static str,
    errno: Errno,
}

impl From<Failure> for io::Error {
    fn from(Failure { step, errno }: Failure) -> Self {
        let cause = Self::from(errno);
        Self::new(cause.kind(), format!("{step}: {cause}"))
    }
}

/// Makes a system call in the child, or returns from it with the step's name and errno.
macro_rules! call {
    ($step:literal, $number:expr $(, $argument:expr)*) => {
        $crate::vfork::named($step, libc::syscall($number $(, $argument as usize)*))?
    };
}
pub(super) use call;

pub fn named(step: &'static str, result: libc::c_long) -> Result<libc::c_long, Failure> {
    if result == -1 { Err(Failure { step, errno: Errno::last() }) } else { Ok(result) }
}

struct Job<'a> {
    work: &'a mut dyn FnMut() -> Result<(), Failure>,
    failure: Option<Failure>,
}

#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

/// Runs `work` in a new process, with every signal blocked, and returns once it has executed or ended.
///
/// # Safety
/// `work` shares memory with running threads and may be killed at any point. It may only make system
/// calls: no allocation, lock, panic, or libc function that acts on all threads, such as `setuid`.
pub unsafe fn start(
    extra_flags: libc::c_int,
    cgroup: Option<BorrowedFd<'_>>,
    work: &mut dyn FnMut() -> Result<(), Failure>,
) -> io::Result<Process> {
    let flags = (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | extra_flags) as u64;
    let mut job = Job { work, failure: None };
    let mut pidfd: libc::c_int = -1;
    let pidfd_address = ptr::from_mut(&mut pidfd).expose_provenance();
    let into_cgroup = cgroup.map(|cgroup| CloneArgs {
        flags: flags | CLONE_INTO_CGROUP,
        pidfd: pidfd_address as u64,
        exit_signal: libc::SIGCHLD as u64,
        cgroup: cgroup.as_raw_fd() as u64,
        ..CloneArgs::default()
    });
    // Containers often refuse clone3, and only a cgroup needs it.
    let (number, arguments) = match &into_cgroup {
        Some(args) => (libc::SYS_clone3, [ptr::from_ref(args).expose_provenance(), size_of::<CloneArgs>(), 0]),
        None => (libc::SYS_clone, [flags as usize | libc::SIGCHLD as usize, 0, pidfd_address]),
    };

    // A handler that ran in the child would act on the parent's memory.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the flags suspend this thread until the child has left its stack, and all that the
    // arguments point to outlives the call.
    let result = unsafe { clone_and_call(number, arguments, &raw mut job) };
    mask.thread_set_mask()?;
    if result < 0 {
        return Err(Failure { step: "clone", errno: Errno::from_raw(-result as i32) }.into());
    }
    // SAFETY: CLONE_PIDFD stored a new descriptor there.
    let pidfd: OwnedFd = unsafe { new_descriptor(pidfd) }?;
    let child = Process::new(result as i32, pidfd);
    match job.failure {
        None => Ok(child),
        Some(failure) => child.reap().and(Err(failure.into())),
    }
}

/// Like `start`, for work that ends without executing anything.
///
/// # Safety
/// As for `start`.
pub unsafe fn run(extra_flags: libc::c_int, mut work: impl FnMut() -> Result<(), Failure>) -> io::Result<()> {
    let mut finished = false;
    // SAFETY: the caller's promise covers `work`, and setting a flag needs nothing more.
    let child = unsafe { start(extra_flags, None, &mut || work().map(|()| finished = true)) }?;
    child.reap()?;
    if finished { Ok(()) } else { Err(io::Error::other("a helper process was killed")) }
}

extern "C" fn child_main(job: *mut Job<'_>) -> ! {
    // SAFETY: the parent thread, which owns the job, is suspended.
    let job = unsafe { &mut *job };
    job.failure = (job.work)().err();
    // SAFETY: it ends this process alone and runs no handler.
    unsafe { libc::_exit(i32::from(job.failure.is_some())) }
}

/// The child starts on the parent's stack, so it must never return into compiled code.
#[cfg(target_arch = "x86_64")]
unsafe fn clone_and_call(number: libc::c_long, arguments: [usize; 3], job: *mut Job<'_>) -> libc::c_long {
    let result;
    // SAFETY: the stack is aligned for a call and free below its pointer. The parent resumes with only
    // the registers changed that are declared here.
    unsafe {
        std::arch::asm!(
            "syscall", "test rax, rax", "jnz 2f", "mov rdi, r12", "call r13", "ud2", "2:",
            inlateout("rax") number => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2], in("r10") 0, in("r8") 0,
            in("r12") job, in("r13") child_main as extern "C" fn(_) -> !,
            out("rcx") _, out("r11") _,
        );
    }
    result
}

#[cfg(target_arch = "aarch64")]
unsafe fn clone_and_call(number: libc::c_long, arguments: [usize; 3], job: *mut Job<'_>) -> libc::c_long {
    let result;
    // SAFETY: as on x86_64.
    unsafe {
        std::arch::asm!(
            "svc 0", "cbnz x0, 2f", "mov x0, x9", "blr x10", "brk 1", "2:",
            in("x8") number, inlateout("x0") arguments[0] => result,
            in("x1") arguments[1], in("x2") arguments[2], in("x3") 0usize, in("x4") 0usize,
            in("x9") job, in("x10") child_main as extern "C" fn(_) -> !,
        );
    }
    result
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
unsafe fn clone_and_call(_: libc::c_long, _: [usize; 3], _: *mut Job<'_>) -> libc::c_long {
    -libc::c_long::from(libc::ENOSYS)
}

/// Makes the child that user, with a group of the same number and no capability.
///
/// # Safety
/// Only for a child of `start`: it changes one thread.
pub unsafe fn become_user(id: u32) -> Result<(), Failure> {
    // SAFETY: the calls take numbers, and a null list of no groups.
    unsafe {
        call!("drop the groups", libc::SYS_setgroups, 0, 0);
        call!("set the gid", libc::SYS_setresgid, id, id, id);
        call!("set the uid", libc::SYS_setresuid, id, id, id);
    }
    Ok(())
}
