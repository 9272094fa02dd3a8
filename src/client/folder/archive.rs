//! A folder as a tar: written without following a link, and read as hostile.

use std::cell::Cell;
use std::collections::hash_map::Entry as Slot;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use protocol::wire::{Attributes, Nanoseconds};
use rustix::fs::{Mode, OFlags};
use tar::{Archive, Builder, EntryType, Header};
use walkdir::{DirEntry, WalkDir};

use super::target::{Target, stays_inside};

/// The most that an entry's names and attributes may take, since they are held in memory.
const HEADER_MAX_BYTES: u64 = 1 << 20;

/// Writes a folder's content, in the order of its names. The answer has a sentence for each entry that was left out.
pub fn pack(folder: &Path, writer: impl Write) -> io::Result<Vec<String>> {
    let (mut builder, mut first_names, mut remarks) = (Builder::new(writer), HashMap::new(), Vec::new());
    for entry in WalkDir::new(folder).min_depth(1).sort_by_file_name() {
        let entry = entry?;
        let (kind, shown) = (entry.file_type(), entry.path().display());
        if kind.is_file() || kind.is_dir() || kind.is_symlink() {
            let name = entry.path().strip_prefix(folder).map_err(io::Error::other)?;
            let appended = append(&mut builder, &entry, name, &mut first_names);
            appended.map_err(|error| io::Error::new(error.kind(), format!("cannot read {shown}: {error}")))?;
        } else {
            remarks.push(format!("{shown} is left out: it is a FIFO, a socket or a device"));
        }
    }
    builder.finish().map(|()| remarks)
}

fn append(
    builder: &mut Builder<impl Write>,
    entry: &DirEntry,
    name: &Path,
    first_names: &mut HashMap<(u64, u64), PathBuf>,
) -> io::Result<()> {
    let found = entry.metadata()?;
    let (kind, leads_to) = match first_names.entry((found.dev(), found.ino())) {
        _ if found.is_dir() => (EntryType::Directory, None),
        _ if found.is_symlink() => (EntryType::Symlink, Some(entry.path().read_link()?)),
        Slot::Occupied(first) => (EntryType::Link, Some(first.get().clone())),
        Slot::Vacant(slot) if found.nlink() > 1 => {
            slot.insert(name.to_owned());
            (EntryType::Regular, None)
        }
        Slot::Vacant(_) => (EntryType::Regular, None),
    };
    // These records take any bytes at any length, and a time to the nanosecond.
    let time = format!("{}.{:09}", found.mtime().max(0), found.mtime_nsec());
    let link = leads_to.as_ref().map(|path| ("linkpath", path.as_os_str().as_bytes()));
    builder.append_pax_extensions(
        [("path", name.as_os_str().as_bytes()), ("mtime", time.as_bytes())].into_iter().chain(link),
    )?;
    let mut header = Header::new_ustar();
    header.set_path("entry")?;
    header.set_entry_type(kind);
    header.set_mode(found.mode() & 0o7777);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(found.mtime().max(0).cast_unsigned());
    header.set_size(if kind.is_file() { found.len() } else { 0 });
    header.set_cksum();
    if !kind.is_file() {
        return builder.append(&header, io::empty());
    }
    let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let mut content = File::from(rustix::fs::open(entry.path(), flags, Mode::empty())?).take(found.len());
    builder.append(&header, &mut content)?;
    if content.limit() == 0 { Ok(()) } else { Err(io::Error::other("it shrank meanwhile")) }
}

struct Rationed<'a, R> {
    reader: R,
    left: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(buffer)?;
        let left = self.left.get().checked_sub(length as u64);
        self.left.set(left.ok_or_else(|| io::Error::other("the archive has a header of more than 1 MiB"))?);
        Ok(length)
    }
}

/// Writes nothing outside `target`, and makes no link that leads out of it.
pub(crate) fn unpack(reader: impl Read, target: &Target) -> io::Result<Vec<String>> {
    let left = Cell::new(HEADER_MAX_BYTES);
    let mut archive = Archive::new(Rationed { reader, left: &left });
    let (mut files, mut nodes, mut remarks) = (HashSet::new(), Vec::new(), Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (path, attributes) = (beneath(&entry.path()?)?, attributes_of(&mut entry)?);
        let leads_to = entry.link_name()?.unwrap_or_default().into_owned();
        let Some(depth) = path.iter().count().checked_sub(1) else { continue };
        let mut leave_out = |why: &str| remarks.push(format!("{} is left out: {why}", path.display()));
        match entry.header().entry_type() {
            EntryType::Regular => {
                left.set(u64::MAX);
                let (draft, mut file) = target.begin_file(&path, 0o600)?;
                if io::copy(&mut entry, &mut file)? < entry.size() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                draft.finish_file(&file, attributes)?;
                files.insert(path);
            }
            EntryType::Directory => {
                target.begin_folder(&path, attributes)?;
                nodes.push((path, None, attributes));
            }
            EntryType::Link => match beneath(&leads_to).ok().filter(|first| files.contains(first)) {
                Some(first) => target.hard_link(&path, &first)?,
                None => leave_out("it is another name of something that was not saved"),
            },
            EntryType::Symlink if stays_inside(&leads_to, depth) => nodes.push((path, Some(leads_to), attributes)),
            EntryType::Symlink => {
                leave_out(&format!("it is a link to {}, which may lead out of the folder", leads_to.display()))
            }
            _ => leave_out("it is a FIFO, a socket or a device"),
        }
        left.set(HEADER_MAX_BYTES);
    }
    // From the inside out, because a new entry changes its folder's time and needs it writable.
    nodes.sort_by(|(left, ..), (right, ..)| right.cmp(left));
    for (path, leads_to, attributes) in nodes {
        match leads_to {
            Some(leads_to) => target.link(&path, &leads_to, attributes)?,
            None => target.finish_folder(&path, attributes)?,
        }
    }
    Ok(remarks)
}

fn beneath(path: &Path) -> io::Result<PathBuf> {
    let name = |component| match component {
        Component::Normal(name) => Ok(name),
        _ => Err(io::Error::other(format!("the archive names {path:?}, which lies outside the folder"))),
    };
    path.components().filter(|component| *component != Component::CurDir).map(name).collect()
}

fn attributes_of(entry: &mut tar::Entry<'_, impl Read>) -> io::Result<Attributes> {
    let mut records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let exact = records.find(|record| record.key() == Ok("mtime")).and_then(|record| nanoseconds(record.value().ok()?));
    let mut attributes = Attributes::default();
    attributes.modified_ns = exact.or_else(|| nanoseconds(&entry.header().mtime().ok()?.to_string()));
    attributes.mode = Some(entry.header().mode()?);
    Ok(attributes)
}

fn nanoseconds(seconds: &str) -> Option<Nanoseconds> {
    let (whole, fraction) = seconds.split_once('.').unwrap_or((seconds, ""));
    format!("{whole}{fraction:0<9.9}").parse().ok().map(Nanoseconds)
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn hostile(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        for (kind, path, leads_to) in entries {
            builder.append_pax_extensions([("path", path.as_bytes()), ("linkpath", leads_to.as_bytes())]).unwrap();
            let mut header = Header::new_ustar();
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn a_folder_comes_back_with_its_names_modes_times_and_links() {
        let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let name = Path::new(&"d".repeat(200)).join(OsStr::from_bytes(b"caf\xe9"));
        fs::create_dir(from.path().join(name.parent().unwrap())).unwrap();
        fs::write(from.path().join(&name), "content").unwrap();
        fs::set_permissions(from.path().join(&name), fs::Permissions::from_mode(0o751)).unwrap();
        fs::hard_link(from.path().join(&name), from.path().join("twin")).unwrap();
        symlink(&name, from.path().join("link")).unwrap();
        let mut packed = Vec::new();
        assert_eq!(pack(from.path(), &mut packed).unwrap(), [""; 0]);
        assert_eq!(unpack(&packed[..], &Target::open(to.path()).unwrap()).unwrap(), [""; 0]);
        let facts =
            |top: &Path| top.join("twin").metadata().map(|it| (it.mode(), it.nlink(), it.mtime(), it.mtime_nsec()));
        assert_eq!(facts(to.path()).unwrap(), facts(from.path()).unwrap());
        assert_eq!(fs::read(to.path().join("link")).unwrap(), b"content");
    }

    #[test]
    fn a_hostile_archive_reaches_nothing_outside() {
        let top = tempfile::tempdir().unwrap();
        fs::write(top.path().join("secret"), "secret").unwrap();
        let inside = top.path().join("inside");
        let unpacked = |entries: &[_]| unpack(&hostile(entries)[..], &Target::open(&inside).unwrap());
        let absolute = top.path().join("escaped").display().to_string();
        let endless = "a".repeat(2 << 20);
        for (path, cause) in [("../escaped", "outside"), (&absolute, "outside"), (&endless, "1 MiB")] {
            assert!(unpacked(&[(EntryType::Regular, path, "x")]).unwrap_err().to_string().contains(cause));
        }
        let remarks = unpacked(&[
            (EntryType::Symlink, "up", ".."),
            (EntryType::Regular, "up/escaped", "x"),
            (EntryType::Link, "twin", "../secret"),
            (EntryType::Char, "device", "x"),
        ]);
        assert_eq!(remarks.unwrap().len(), 3);
        assert_eq!(inside.join("up/escaped").metadata().unwrap().mode() & 0o7777, 0o755);
        assert!(!top.path().join("escaped").exists() && !inside.join("twin").exists());
    }
}
