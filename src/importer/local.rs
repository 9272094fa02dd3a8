//! An image in a file or a folder of this machine, and which kind it is.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use client::normal_path;
use tar::{Archive, EntryType};

use super::compression::{self, Compression, decompressed};
use super::layer::{Content, Slice};
use super::{Source, layout};

/// A tar with one of these at its top is a root, and no archive of images.
const ROOT_FOLDERS: [&str; 8] = ["bin", "boot", "dev", "etc", "lib", "sbin", "usr", "var"];

/// Where an OCI layout's or a `docker save`'s files are.
pub enum Members {
    Folder(PathBuf),
    Archive(HashMap<String, Slice>),
}

impl Members {
    /// A name comes from the image, so `..` in it leads no further than the top.
    pub fn open(&self, name: &str) -> anyhow::Result<Slice> {
        let path = normal_path("/", name);
        let found = match self {
            Self::Folder(top) => open_beneath(top, &path[1..]),
            Self::Archive(members) => members.get(&path).cloned().ok_or_else(|| io::ErrorKind::NotFound.into()),
        };
        found.with_context(|| format!("cannot read its {name}"))
    }
}

/// A link in a layout must not have another file of this machine sent as a layer.
fn open_beneath(top: &Path, name: &str) -> io::Result<Slice> {
    let path = top.join(name).canonicalize()?;
    if !path.starts_with(top.canonicalize()?) || !path.is_file() {
        return Err(io::Error::other("it is no regular file within the folder"));
    }
    Slice::of(File::open(path)?)
}

impl Source {
    /// `path` is an OCI layout or a `docker save`, or else a root, as a folder or a tar. `-` is standard input.
    /// Of several images, `PATH:TAG` chooses one, or else `name` does. It blocks.
    pub fn read(path: &Path, name: &str) -> anyhow::Result<Self> {
        let (path, tag) = split_tag(path);
        let (members, root) = if path.is_dir() {
            (Some(Members::Folder(path.to_owned())), Content::Folder(path.to_owned()))
        } else {
            let file = open(path)?;
            (members_of(&file).context("it is no folder, and no tar that can be read")?, Content::Stored(file))
        };
        let image = members.map(|members| layout::read(&members, tag, name)).transpose()?.flatten();
        ensure!(image.is_some() || tag.is_none(), "it is a root, which has no tags");
        Ok(image.unwrap_or_else(|| Self::root(root)))
    }
}

fn split_tag(path: &Path) -> (&Path, Option<&str>) {
    let text = path.to_str().filter(|_| !path.exists()).unwrap_or_default();
    let mut splits = text.match_indices(':').map(|(at, _)| (Path::new(&text[..at]), Some(&text[at + 1..])));
    splits.find(|(path, _)| path.exists()).unwrap_or((path, None))
}

fn open(path: &Path) -> io::Result<Slice> {
    if path == "-" {
        return Slice::spooled(io::stdin().lock());
    }
    let file = File::open(path)?;
    if file.metadata()?.is_file() { Slice::of(file) } else { Slice::spooled(file) }
}

fn name_of(entry: &tar::Entry<'_, impl Read>) -> String {
    normal_path("/", &String::from_utf8_lossy(&entry.path_bytes()))
}

/// `None` if its names show that it is a root, which is then read once, as it is sent.
fn members_of(file: &Slice) -> anyhow::Result<Option<Members>> {
    let mut first = Archive::new(decompressed(file.clone())?);
    let mut tops = Vec::new();
    for entry in first.entries()?.take(3) {
        // The reader's own message would quote the file's bytes.
        let entry = entry.ok().context("its first header is damaged")?;
        tops.extend(name_of(&entry).split('/').nth(1).map(str::to_owned));
        if entry.size() > 1 << 20 {
            break;
        }
    }
    ensure!(!tops.is_empty(), "it is empty");
    if tops.iter().any(|top| ROOT_FOLDERS.contains(&top.as_str())) {
        return Ok(None);
    }
    let is_plain = compression::detect(file.clone())?.0 == Compression::None;
    let plain = if is_plain { file.clone() } else { Slice::spooled(decompressed(file.clone())?)? };
    Ok(Some(Members::Archive(index(&plain)?)))
}

fn index(plain: &Slice) -> io::Result<HashMap<String, Slice>> {
    let (mut members, mut links, mut file) = (HashMap::new(), Vec::new(), plain.file());
    file.rewind()?;
    for entry in Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let name = name_of(&entry);
        let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
        match entry.header().entry_type() {
            EntryType::Regular => drop(members.insert(name, plain.part(entry.raw_file_position(), entry.size()))),
            // `docker save` stores a layer that comes twice as a link.
            EntryType::Symlink => links.push((normal_path(&format!("{name}/.."), &target), name)),
            EntryType::Link => links.push((normal_path("/", &target), name)),
            _ => {}
        }
    }
    for (target, name) in links {
        let found = members.get(&target).cloned();
        members.extend(found.map(|slice| (name, slice)));
    }
    Ok(members)
}
