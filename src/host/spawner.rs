//! The threads that start bubblewrap. They last, because `--die-with-parent` follows the thread.

use std::fs::{self, DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::lock;
use crate::sys::process::Process;
use crate::sys::spawn::Launch;

const THREADS_MAX: usize = 4;

type Job = (Launch, SyncSender<io::Result<Process>>);

pub struct Spawner {
    jobs: Sender<Job>,
}

impl Spawner {
    /// `root` is given if other users must be able to reach it.
    pub fn start(root: Option<&Path>) -> io::Result<Self> {
        let (jobs, queue) = channel();
        let queue = Arc::new(Mutex::new(queue));
        let count = thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
        let start_all = || {
            root.map_or(Ok(()), open_a_way_to)?;
            (0..count).try_for_each(|_| {
                let queue = Arc::clone(&queue);
                thread::Builder::new().name("spawner".into()).spawn(move || serve(&queue)).map(drop)
            })
        };
        // In a thread of its own, so that a new mount namespace is the spawners' alone.
        thread::scope(|scope| scope.spawn(start_all).join()).map_err(|_| io::Error::other("a spawner panicked"))??;
        Ok(Self { jobs })
    }

    pub fn spawn(&self, launch: Launch) -> io::Result<Process> {
        let (answer, answered) = sync_channel(1);
        let gone = || io::Error::other("the spawner has stopped");
        self.jobs.send((launch, answer)).map_err(|_| gone())?;
        answered.recv().map_err(|_| gone())?
    }
}

fn serve(queue: &Mutex<Receiver<Job>>) {
    loop {
        let job = lock(queue).recv();
        let Ok((launch, answer)) = job else { return };
        let started = launch.start();
        drop(launch);
        let _ = answer.send(started);
    }
}

/// bubblewrap finds a workspace by its path, as the operation's uid. Where a folder above the root is closed
/// to it, this thread gets a mount namespace in which that folder holds nothing but the way to the root.
fn open_a_way_to(root: &Path) -> io::Result<()> {
    let is_closed = |folder: &&Path| fs::metadata(folder).is_ok_and(|metadata| metadata.mode() & 0o001 == 0);
    let Some(closed) = root.ancestors().filter(is_closed).last() else { return Ok(()) };
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_SLAVE, none)?;
    let real = File::open(root)?;
    mount(Some("tmpfs"), closed, Some("tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("mode=711"))?;
    DirBuilder::new().recursive(true).mode(0o711).create(root)?;
    let source = format!("/proc/self/fd/{}", real.as_raw_fd());
    Ok(mount(Some(source.as_str()), root, none, MsFlags::MS_BIND | MsFlags::MS_REC, none)?)
}
