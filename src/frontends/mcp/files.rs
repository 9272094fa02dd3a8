//! The tools for files. They work with the sandbox's own rights and view.

use std::io::ErrorKind;

use anyhow::{Context, bail, ensure};
use client::{Download, Entry, EntryKind, Error, FileReader, SandboxFiles, normal_path};
use protocol::wire::{ErrorCode, OVERFLOW_FOLDER};
use rmcp::model::{CallToolResult, ContentBlock};

use super::content::{self, IMAGE_MAX_BYTES, TEXT_MAX_BYTES, text};
use super::tree::{Tree, short};
use super::workplace::{OUTPUT, STATE, Visit, Workplace};

const EDITED_MAX_BYTES: u64 = 16 << 20;
const LINKS_MAX: usize = 40;

pub enum Range {
    FromByte(u64),
    /// The first and the last, from 1.
    Lines(u64, u64),
}

enum Reader {
    Live(Box<FileReader>),
    /// An output of an earlier sandbox or of the browser, or output that was cut.
    Stored(Box<Download>),
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        match self {
            Self::Live(reader) => reader.next().await,
            Self::Stored(download) => Ok(download.next().await?.map(Vec::from)),
        }
    }

    /// Stops once `bytes` is longer than `enough`.
    async fn fill(&mut self, bytes: &mut Vec<u8>, enough: usize) -> Result<(), Error> {
        while bytes.len() <= enough
            && let Some(piece) = self.next().await?
        {
            bytes.extend(piece);
        }
        Ok(())
    }

    async fn into_image(mut self, mut bytes: Vec<u8>) -> anyhow::Result<ContentBlock> {
        self.fill(&mut bytes, IMAGE_MAX_BYTES).await?;
        content::image(&bytes)
    }
}

pub async fn live_image(files: &SandboxFiles, path: &str) -> anyhow::Result<ContentBlock> {
    Reader::Live(files.reader(path).await?.into()).into_image(Vec::new()).await
}

pub async fn stored_image(download: Download) -> anyhow::Result<ContentBlock> {
    Reader::Stored(download.into()).into_image(Vec::new()).await
}

/// The rest of `path`, which may be empty.
fn beneath<'a>(root: &str, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(root).and_then(|rest| if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') })
}

fn locate(visit: &Visit, path: &str) -> anyhow::Result<String> {
    let path = normal_path(STATE, path);
    let lasts = visit.is_lasting || beneath(STATE, &path).or(beneath(OUTPUT, &path)).is_some();
    ensure!(lasts, "without a `sandbox`, only files in {STATE} and {OUTPUT} last; reach others with run_code");
    Ok(path)
}

fn is_missing(error: &Error) -> bool {
    matches!(error, Error::Io(error) if error.kind() == ErrorKind::NotFound)
        || error.code() == Some(&ErrorCode::NotFound)
}

/// What the path leads to, which `stat` alone does not say of a symlink.
async fn followed(files: &SandboxFiles, path: &str) -> Result<Entry, Error> {
    let mut entry = files.stat(path).await?;
    for _ in 0..LINKS_MAX {
        let Some(target) = &entry.target else { break };
        let folder = entry.path.rsplit_once('/').unwrap_or_default().0;
        entry =
            files.stat(&if target.starts_with('/') { target.clone() } else { format!("{folder}/{target}") }).await?;
    }
    Ok(entry)
}

/// `None` if nothing is there. A pipe or a device could keep a call waiting for ever.
async fn regular_file(files: &SandboxFiles, path: &str) -> anyhow::Result<Option<Entry>> {
    match followed(files, path).await {
        Ok(entry) if entry.kind == EntryKind::Folder => bail!("{} is a folder", short(path)),
        Ok(entry) if entry.kind != EntryKind::File => bail!("{} is no regular file", short(path)),
        Err(error) if is_missing(&error) => Ok(None),
        found => Ok(Some(found?)),
    }
}

pub async fn write(place: &Workplace, visit: Visit, path: &str, bytes: Vec<u8>) -> anyhow::Result<CallToolResult> {
    let (path, files, length) = (locate(&visit, path)?, visit.sandbox.files(), bytes.len());
    let is_lost = !visit.is_lasting && beneath(OUTPUT, &path).is_some();
    ensure!(!is_lost, "each call begins with an empty {OUTPUT}; write to the working folder");
    let mut seen = place.files_turn.lock().await;
    regular_file(&files, &path).await?;
    files.write(&path, bytes).await?;
    if content::is_named_like_an_image(&path) {
        seen.note(&files.stat(&path).await?);
    }
    Ok(text(format!("wrote {length} bytes to {}", short(&path))))
}

pub async fn edit(place: &Workplace, visit: Visit, call: &super::EditFile) -> anyhow::Result<CallToolResult> {
    let (path, files) = (locate(&visit, &call.path)?, visit.sandbox.files());
    let _turn = place.files_turn.lock().await;
    let found = regular_file(&files, &path).await?.with_context(|| format!("there is no file {}", short(&path)))?;
    ensure!(found.bytes <= EDITED_MAX_BYTES, "the file has more than {EDITED_MAX_BYTES} bytes; change it with code");
    let before =
        String::from_utf8(files.read(&path).await?).ok().context("the file is not UTF-8; change it with code")?;
    let edit = super::text::replace(&before, &call.old_text, &call.new_text, call.replace_all)?;
    if let Err(error) = files.write(&path, edit.text).await {
        // What fitted before most likely fits again.
        let _ = files.write(&path, before).await;
        return Err(error.into());
    }
    Ok(text(edit.summary))
}

pub async fn read(place: &Workplace, visit: Visit, path: &str, range: Range) -> anyhow::Result<CallToolResult> {
    let (path, files) = (locate(&visit, path)?, visit.sandbox.files());
    let _turn = place.files_turn.lock().await;
    let missing = format!("there is no file {}", short(&path));
    let mut reader = match (regular_file(&files, &path).await?, beneath(OUTPUT, &path)) {
        (Some(_), _) => Reader::Live(files.reader(&path).await?.into()),
        (None, None) => bail!(missing),
        (None, Some(stored)) => match place.run.files().download(stored).await {
            Err(error) if is_missing(&error) => bail!(missing),
            download => Reader::Stored(download?.into()),
        },
    };
    let (mut bytes, mut offset, mut line) = (Vec::new(), 0, 1);
    while bytes.is_empty()
        && let Some(mut piece) = reader.next().await?
    {
        let skipped = match range {
            Range::FromByte(start) => (start - offset).min(piece.len() as u64) as usize,
            Range::Lines(first, _) => {
                let before = piece.split_inclusive(|&byte| byte == b'\n').take((first - line) as usize);
                before.inspect(|text| line += u64::from(text.ends_with(b"\n"))).map(<[u8]>::len).sum()
            }
        };
        offset += skipped as u64;
        bytes = piece.split_off(skipped);
    }
    reader.fill(&mut bytes, TEXT_MAX_BYTES).await?;
    match range {
        _ if offset == 0 && content::image_type(&bytes).is_some() => {
            Ok(CallToolResult::success(vec![reader.into_image(bytes).await.context("the image is not shown")?]))
        }
        Range::Lines(first, _) if bytes.is_empty() && first > 1 => bail!("the file has fewer than {first} lines"),
        Range::Lines(first, last) if !bytes.contains(&0) => {
            Ok(text(super::text::numbered(&bytes, offset, first, last)))
        }
        _ => Ok(text(content::page(&bytes, offset))),
    }
}

pub async fn list(place: &Workplace, visit: Visit, folder: &str) -> anyhow::Result<CallToolResult> {
    let (folder, files) = (locate(&visit, folder)?, visit.sandbox.files());
    let _turn = place.files_turn.lock().await;
    let lines = match beneath(OUTPUT, &folder).filter(|_| !visit.is_lasting) {
        Some(stored) => {
            let found = place.run.files().entries(Some(stored).filter(|path| !path.is_empty())).await?.artifacts;
            content::output_lines(found.iter().filter(|file| !file.path.is_within(OVERFLOW_FOLDER)))
        }
        None => match followed(&files, &folder).await? {
            top if top.kind == EntryKind::Folder => Tree::read(&files, &folder).await?.lines(),
            file => vec![format!("{} ({} bytes)", short(&folder), file.bytes)],
        },
    };
    Ok(text(if lines.is_empty() { "no files".to_owned() } else { content::listing(lines) }))
}
