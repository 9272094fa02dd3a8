//! The start and the end of each recent operation, in files that outlast the daemon. Nothing is synced.
//!
//! A segment is named by the second at which it began. A record is one line of JSON, its [`Head`]. After an end's
//! head come the last lines of its output and its result.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use protocol::wire::OpKey;
use serde::{Deserialize, Serialize};

use crate::evidence::Subject;

const REPEAT_WINDOW: Duration = Duration::from_secs(600);
/// A segment takes records for its first 15 seconds, while it can still keep them for the whole window.
const SEGMENT_LIFE: Duration = Duration::from_secs(REPEAT_WINDOW.as_secs() + 15);
const SEGMENT_MAX_BYTES: u64 = 1 << 30;
const SEGMENT_EXTENSION: &str = "journal";
const HEAD_MAX_BYTES: u64 = 16 << 10;

/// Where an end is. One that the disk refused still has a segment, with which it is forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub segment: u32,
    offset: u32,
}

impl Place {
    pub fn nowhere(segment: u32) -> Self {
        Self { segment, offset: u32::MAX }
    }

    pub fn is_written(self) -> bool {
        self.offset != u32::MAX
    }
}

#[derive(Serialize, Deserialize)]
struct Head {
    subject: Subject,
    /// `None` in a start.
    end: Option<End>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct End {
    /// The number of the file that has the earlier output.
    pub spool: Option<u64>,
    pub filed_bytes: u64,
    pub tail_bytes: u64,
    pub result_bytes: u64,
}

impl End {
    pub fn body_bytes(self) -> u64 {
        self.tail_bytes.saturating_add(self.result_bytes)
    }
}

impl Head {
    fn line(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        line.push(b'\n');
        line
    }

    /// With its length. `None` at the end of a segment, or where a crash tore it.
    fn read(from: &mut BufReader<File>) -> io::Result<Option<(Self, u64)>> {
        let mut line = Vec::new();
        from.take(HEAD_MAX_BYTES).read_until(b'\n', &mut line)?;
        let head = line.strip_suffix(b"\n").and_then(|json| serde_json::from_slice(json).ok());
        Ok(head.map(|head| (head, line.len() as u64)))
    }
}

#[derive(Default)]
struct State {
    /// Each one's number, and when it goes. The oldest is first.
    segments: VecDeque<(u32, Instant)>,
    /// Of the newest segment. `None` if an earlier daemon wrote it, since it may be torn.
    length: Option<u64>,
    /// The start of each running operation, which is written again before its segment goes.
    running: HashMap<OpKey, (u32, Vec<u8>)>,
}

pub struct Journal {
    folder: PathBuf,
    state: Mutex<State>,
}

/// The number of each file in `folder` that has this extension, in order.
pub fn numbered<T: std::str::FromStr + Ord>(folder: &Path, extension: &str) -> io::Result<Vec<T>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        let parts = name.to_str().and_then(|name| name.split_once('.')).filter(|(_, ending)| *ending == extension);
        numbers.extend(parts.and_then(|(number, _)| number.parse::<T>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

pub fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Journal {
    /// Shows `found` each end, with the bytes of its record. Returns the operations that have a start and no end.
    pub fn open(folder: &Path, mut found: impl FnMut(&Subject, End, Place, u64)) -> io::Result<(Self, Vec<Subject>)> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let journal = Self { folder: folder.to_owned(), state: Mutex::default() };
        let mut unended = HashMap::new();
        for segment in numbered::<u32>(folder, SEGMENT_EXTENSION)? {
            let age = unix_time().saturating_sub(Duration::from_secs(segment.into()));
            journal.state.lock().segments.push_back((segment, Instant::now() + SEGMENT_LIFE.saturating_sub(age)));
            let file = File::open(journal.path(segment))?;
            let (length, mut records, mut offset) = (file.metadata()?.len(), BufReader::new(file), 0);
            while let Some((Head { subject, end }, head_bytes)) = Head::read(&mut records)? {
                let body_bytes = end.map_or(0, End::body_bytes);
                if body_bytes > length - offset - head_bytes {
                    break;
                }
                if let Some(end) = end {
                    unended.remove(&subject.key());
                    found(&subject, end, Place { segment, offset: offset as u32 }, head_bytes + body_bytes);
                } else {
                    unended.insert(subject.key(), subject);
                }
                records.seek_relative(body_bytes as i64)?;
                offset += head_bytes + body_bytes;
            }
        }
        Ok((journal, unended.into_values().collect()))
    }

    fn path(&self, segment: u32) -> PathBuf {
        self.folder.join(format!("{segment}.{SEGMENT_EXTENSION}"))
    }

    /// Returns the segment that is in use, and the record's offset in it.
    fn append(&self, state: &mut State, parts: &[&[u8]], now: Instant) -> (u32, io::Result<u32>) {
        let (segment, offset) = match (state.segments.back(), state.length) {
            (Some(&(segment, goes)), Some(length)) if now + REPEAT_WINDOW < goes && length < SEGMENT_MAX_BYTES => {
                (segment, length)
            }
            (newest, _) => {
                let segment = (unix_time().as_secs() as u32).max(newest.map_or(0, |(newest, _)| newest + 1));
                state.segments.push_back((segment, now + SEGMENT_LIFE));
                (segment, 0)
            }
        };
        let write = || -> io::Result<u64> {
            let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(self.path(segment))?;
            let put = |at: u64, part: &&[u8]| file.write_all_at(part, at).map(|()| at + part.len() as u64);
            parts.iter().try_fold(offset, put).inspect_err(|_| drop(file.set_len(offset)))
        };
        let written = write();
        state.length = Some(*written.as_ref().unwrap_or(&offset));
        (segment, written.map(|_| offset as u32))
    }

    /// The operation must not run unless this succeeds.
    pub fn start(&self, subject: &Subject, now: Instant) -> io::Result<()> {
        let (line, mut state) = (Head { subject: subject.clone(), end: None }.line(), self.state.lock());
        let (segment, written) = self.append(&mut state, &[&line], now);
        written.map(|_| drop(state.running.insert(subject.key(), (segment, line))))
    }

    /// Also returns the bytes of the record.
    pub fn end(&self, subject: &Subject, end: End, [tail, result]: [&[u8]; 2], now: Instant) -> (Place, u64) {
        let (line, mut state) = (Head { subject: subject.clone(), end: Some(end) }.line(), self.state.lock());
        state.running.remove(&subject.key());
        match self.append(&mut state, &[&line, tail, result], now) {
            (segment, Ok(offset)) => (Place { segment, offset }, line.len() as u64 + end.body_bytes()),
            (segment, Err(error)) => {
                tracing::error!(%error, "cannot write a result to {}", self.folder.display());
                (Place::nowhere(segment), 0)
            }
        }
    }

    /// The end at `place`, and its segment at the first byte after its head.
    fn seek(&self, place: Place) -> io::Result<Option<(End, BufReader<File>)>> {
        let mut records = match File::options().read(true).write(true).open(self.path(place.segment)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => BufReader::new(file?),
        };
        records.seek(SeekFrom::Start(place.offset.into()))?;
        Ok(Head::read(&mut records)?.and_then(|(head, _)| head.end).map(|end| (end, records)))
    }

    /// An end, with the tail of its output and its result. `None` if those are gone.
    pub fn read(&self, place: Place) -> io::Result<Option<(End, [Vec<u8>; 2])>> {
        let Some((end, mut records)) = self.seek(place)? else { return Ok(None) };
        let mut parts = [end.tail_bytes, end.result_bytes].map(|bytes| vec![0; bytes as usize]);
        parts.iter_mut().try_for_each(|part| records.read_exact(part))?;
        // JSON has no NUL. What was erased, or lost to a power cut, has nothing else.
        Ok((!parts.iter().any(|part| part.contains(&0))).then_some((end, parts)))
    }

    /// Overwrites an end's output and result. Its head stays, so its id does.
    pub fn erase(&self, place: Place) -> io::Result<()> {
        let Some((end, mut records)) = self.seek(place)? else { return Ok(()) };
        let body = records.stream_position()?;
        records.get_ref().write_all_at(&vec![0; end.body_bytes() as usize], body)
    }

    /// Removes the oldest segment, if its newest record is ten minutes old. Otherwise says how long to wait.
    pub fn drop_oldest(&self, now: Instant) -> Result<u32, Duration> {
        let mut state = self.state.lock();
        let &(oldest, goes) = state.segments.front().ok_or(REPEAT_WINDOW)?;
        if now < goes {
            return Err(goes - now);
        }
        let mut running = std::mem::take(&mut state.running);
        for (segment, line) in running.values_mut().filter(|(segment, _)| *segment <= oldest) {
            match self.append(&mut state, &[line.as_slice()], now) {
                (newest, Ok(_)) => *segment = newest,
                (_, Err(error)) => tracing::error!(%error, "cannot write a start to {}", self.folder.display()),
            }
        }
        state.running = running;
        state.segments.pop_front();
        drop(state);
        if let Err(error) = remove(&self.path(oldest)) {
            tracing::error!(%error, "cannot remove {}", self.path(oldest).display());
        }
        Ok(oldest)
    }
}

#[cfg(test)]
mod tests {
    use protocol::wire::{Digest, Network};

    use super::*;

    fn subject(id: &str) -> Subject {
        Subject {
            id: id.parse().unwrap(),
            org_id: "org".parse().unwrap(),
            run_id: "run".parse().unwrap(),
            correlation_id: "c".parse().unwrap(),
            op: "exec_argv".into(),
            profile: "default".into(),
            network: Network::Off,
            dispatch_hash: Digest::of(id),
        }
    }

    fn run(journal: &Journal, id: &str, now: Instant) -> Place {
        journal.start(&subject(id), now).unwrap();
        let end = End { tail_bytes: 5, result_bytes: id.len() as u64, ..End::default() };
        journal.end(&subject(id), end, [b"line\n", id.as_bytes()], now).0
    }

    /// The journal, the results that can be read from it, and the ids that were cut off.
    fn open(folder: &Path) -> (Journal, Vec<Option<String>>, Vec<String>) {
        let mut places = Vec::new();
        let (journal, cut_off) = Journal::open(folder, |_, _, place, _| places.push(place)).unwrap();
        let read = |place| journal.read(place).unwrap().map(|(_, [_, result])| String::from_utf8(result).unwrap());
        let results = places.into_iter().map(read).collect();
        (journal, results, cut_off.iter().map(|subject| subject.id.to_string()).collect())
    }

    #[test]
    fn a_segment_that_is_torn_at_any_byte_keeps_what_came_before() {
        let (folder, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let journal = open(folder.path()).0;
        let path = journal.path(run(&journal, "first", now).segment);
        let first_bytes = fs::read(&path).unwrap().len();
        let second_ends_at = run(&journal, "second", now).offset as usize;
        let whole = fs::read(&path).unwrap();
        for length in first_bytes..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            let (_, results, cut_off) = open(folder.path());
            assert_eq!(results, [Some("first".to_owned())], "{length}");
            assert_eq!(cut_off, ["second"][..usize::from(length >= second_ends_at)], "{length}");
        }
        run(&open(folder.path()).0, "third", now);
        assert_eq!(open(folder.path()).1, ["first", "third"].map(|id| Some(id.to_owned())));
    }

    #[test]
    fn an_erased_end_keeps_its_id_and_its_neighbours() {
        let (folder, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let journal = open(folder.path()).0;
        let places = ["first", "second"].map(|id| run(&journal, id, now));
        journal.erase(places[0]).unwrap();
        journal.erase(Place::nowhere(places[0].segment)).unwrap();
        let (_, results, cut_off) = open(folder.path());
        assert_eq!((results, cut_off), (vec![None, Some("second".to_owned())], vec![]));
    }

    #[test]
    fn an_end_stays_ten_minutes_and_a_start_as_long_as_its_operation_runs() {
        let (folder, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let journal = open(folder.path()).0;
        journal.start(&subject("long"), now).unwrap();
        let ended = now + SEGMENT_LIFE - REPEAT_WINDOW - Duration::from_millis(1);
        let place = run(&journal, "short", ended);
        assert_eq!(journal.drop_oldest(ended + REPEAT_WINDOW), Err(Duration::from_millis(1)));
        assert_eq!(journal.drop_oldest(now + SEGMENT_LIFE), Ok(place.segment));
        let (_, results, cut_off) = open(folder.path());
        assert_eq!((results, cut_off), (vec![], vec!["long".to_owned()]));
    }
}
