//! Keeps the folders that become a sandbox's `/sys`. Each serves one sandbox at a time, read-only, and is then
//! lent again, so a start writes nothing unless its size differs from the last one's.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use policy::limits::ProfileLimits;
use policy::plan::machine::{self, CPU_FOLDER, Hardware, Size};

const CACHE_ATTRIBUTES: [&str; 4] = ["coherency_line_size", "level", "size", "type"];

pub struct Machines {
    home: PathBuf,
    hardware: Hardware,
    made: AtomicU64,
    /// By the size of the profile that they serve.
    idle: Mutex<HashMap<Size, Vec<Folder>>>,
}

#[derive(Default)]
struct Folder {
    path: PathBuf,
    /// `None` unless all its files are written.
    shows: Option<Size>,
}

/// One sandbox's folder, until it is dropped.
pub struct Machine {
    lender: Arc<Machines>,
    largest: Size,
    folder: Folder,
}

impl Machines {
    pub fn new(home: PathBuf) -> Arc<Self> {
        Arc::new(Self { home, hardware: read_hardware(), made: AtomicU64::new(0), idle: Mutex::default() })
    }

    pub fn size(&self, limits: &ProfileLimits) -> Size {
        Size::new(limits, self.hardware.cpus)
    }

    /// It may show an earlier operation's size until `show` is called.
    pub fn lend(self: &Arc<Self>, profile: &ProfileLimits) -> io::Result<Machine> {
        let largest = self.size(profile);
        let idle = self.idle.lock().get_mut(&largest).and_then(Vec::pop);
        let path = || self.home.join(self.made.fetch_add(1, Ordering::Relaxed).to_string());
        let folder = idle.unwrap_or_else(|| Folder { path: path(), shows: None });
        let mut machine = Machine { lender: Arc::clone(self), largest, folder };
        machine.show(machine.folder.shows.unwrap_or(largest))?;
        Ok(machine)
    }
}

impl Machine {
    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// Files are changed in place, because mounts hold their inodes.
    pub fn show(&mut self, size: Size) -> io::Result<()> {
        if self.folder.shows == Some(size) {
            return Ok(());
        }
        let files = |size| machine::files(size, &self.lender.hardware);
        let before = self.folder.shows.take().map(files).unwrap_or_default();
        for (name, content) in files(size).iter().filter(|(name, content)| before.get(*name) != Some(content)) {
            let path = self.folder.path.join(name);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            // Emptied first, a file would be sent to the disk when it is closed.
            let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
            file.write_all(content.as_bytes())?;
            file.set_len(content.len() as u64)?;
        }
        let spare = (size.cpus..self.largest.cpus).map(|cpu| self.folder.path.join(format!("{CPU_FOLDER}/cpu{cpu}")));
        spare.filter(|folder| folder.exists()).try_for_each(fs::remove_dir_all)?;
        self.folder.shows = Some(size);
        Ok(())
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.lender.idle.lock().entry(self.largest).or_default().push(std::mem::take(&mut self.folder));
    }
}

/// A container may hide parts of `/sys`, and what is missing is left out.
fn read_hardware() -> Hardware {
    let read = |path: &str| fs::read_to_string(path).ok().map(|text| text.trim_end().to_owned());
    let cpus = std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
    let cache = |index| -> Option<Vec<_>> {
        let attribute = |name| Some((name, read(&format!("/sys/{CPU_FOLDER}/cpu0/cache/index{index}/{name}"))?));
        CACHE_ATTRIBUTES.into_iter().map(attribute).collect()
    };
    let (cpuinfo, stat) = (read("/proc/cpuinfo").unwrap_or_default(), read("/proc/stat").unwrap_or_default());
    Hardware {
        cpus,
        processor: cpuinfo.split("\n\n").next().unwrap_or_default().to_owned(),
        possible: read(&format!("/sys/{CPU_FOLDER}/possible"))
            .unwrap_or_else(|| format!("0-{}", libc::CPU_SETSIZE - 1)),
        caches: (0..).map_while(cache).collect(),
        boot_time: stat.lines().find_map(|line| line.strip_prefix("btime ")?.parse().ok()).unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_serves_one_sandbox_at_a_time_and_shows_its_size() {
        let home = tempfile::tempdir().unwrap();
        let mut machines = Machines::new(home.path().to_owned());
        Arc::get_mut(&mut machines).unwrap().hardware.cpus = 64;
        let limits = ProfileLimits { cpu_max: "400000 100000".to_owned().try_into().unwrap(), ..Default::default() };
        let (mut first, second) = (machines.lend(&limits).unwrap(), machines.lend(&limits).unwrap());
        let seen = |machine: &Machine| {
            let memory = fs::read_to_string(machine.path().join("fs/cgroup/memory.max")).unwrap();
            (memory, machine.path().join(CPU_FOLDER).join("cpu3").exists())
        };

        first.show(Size { cpus: 1, memory_bytes: 4096, tasks: 4 }).unwrap();
        assert_eq!(seen(&first), ("4096\n".into(), false));
        assert_eq!(seen(&second), ("536870912\n".into(), true));

        let path = first.path().to_owned();
        drop(first);
        let mut third = machines.lend(&limits).unwrap();
        third.show(machines.size(&limits)).unwrap();
        assert_eq!((third.path(), seen(&third)), (path.as_path(), seen(&second)));
    }
}
