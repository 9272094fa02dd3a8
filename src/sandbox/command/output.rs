//! What becomes of a payload's two output streams: kept inline, streamed, or stored. Memory stays within the cap.

use std::collections::VecDeque;
use std::fs::File;
use std::io;

use protocol::wire::{Chunk, Digest, Encoding, Hasher, OnOutputCap, Stream};

use super::stream_files::StreamFiles;

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];
/// How much of a truncated stream's end is held back for a streaming caller.
const STREAMED_TAIL_MAX_BYTES: u64 = 256 << 10;

/// A caller that takes output as it is written.
pub trait Forward: Send {
    /// It never waits for the caller.
    fn send(&self, chunk: Chunk);

    /// A live command has started, and has written nothing yet.
    fn announce(&self, _pid: u32) {}

    /// Whether the program should wait for the caller, who then rings its handle.
    fn is_full(&self) -> bool {
        false
    }
}

/// One output stream.
#[derive(Debug)]
pub struct Delivered {
    /// `None` if it was streamed or stored.
    pub inline: Option<String>,
    pub encoding: Encoding,
    pub written_bytes: u64,
    pub hash: Digest,
}

impl Delivered {
    pub fn inline(bytes: Vec<u8>, written_bytes: u64) -> Self {
        let hash = Digest::of(&bytes);
        let (text, encoding) = Encoding::encode(bytes);
        Self { inline: Some(text), encoding, written_bytes, hash }
    }
}

impl Default for Delivered {
    fn default() -> Self {
        Self::inline(Vec::new(), 0)
    }
}

/// The first and the last bytes of all that was pushed.
#[derive(Default)]
struct Window {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    pushed: u64,
}

impl Window {
    fn push(&mut self, bytes: &[u8], head_max: usize, tail_max: usize) {
        self.pushed += bytes.len() as u64;
        let (head, rest) = bytes.split_at(bytes.len().min(head_max - self.head.len()));
        self.head.extend_from_slice(head);
        let rest = &rest[rest.len().saturating_sub(tail_max)..];
        self.tail.drain(..(self.tail.len() + rest.len()).saturating_sub(tail_max));
        self.tail.extend(rest);
    }

    /// At most `budget` bytes, of which `head_bytes` are from the start, and where the cut is if there is one.
    fn cut(self, budget: usize, head_bytes: usize) -> (Vec<u8>, Option<usize>) {
        let mut kept = self.head;
        kept.extend(self.tail);
        if self.pushed <= budget as u64 {
            return (kept, None);
        }
        let (head, tail) = (&kept[..head_bytes], &kept[kept.len() - (budget - head_bytes)..]);
        // Cutting text must not turn it into something that is not text.
        let continuation = tail.iter().take(3).take_while(|byte| **byte & 0xc0 == 0x80).count();
        let (text_head, text_tail) = (&head[..whole_characters(head)], &tail[continuation..]);
        let is_text = str::from_utf8(text_head).is_ok() && str::from_utf8(text_tail).is_ok();
        let (head, tail) = if is_text { (text_head, text_tail) } else { (head, tail) };
        ([head, tail].concat(), Some(head.len()))
    }
}

/// The length of `bytes` without a character that is cut off at their end, if they are text.
fn whole_characters(bytes: &[u8]) -> usize {
    match str::from_utf8(bytes) {
        Err(error) if error.error_len().is_none() => error.valid_up_to(),
        _ => bytes.len(),
    }
}

#[derive(Default)]
struct Sink {
    written: u64,
    window: Window,
    /// Whether all of it goes to a file.
    is_redirected: bool,
    has_overflowed: bool,
    /// Of what was streamed or stored.
    hasher: Hasher,
    sent: u64,
    /// The start of a character whose end has not been written yet.
    unsent: Vec<u8>,
    encoding: Encoding,
}

impl Sink {
    /// Takes back the start of a character at the end of what it holds, so that what it delivers stays text.
    fn take_split_character(&mut self) -> Vec<u8> {
        let head = &mut self.window.head;
        let split = head.split_off(whole_characters(head));
        self.window.pushed = head.len() as u64;
        [split, std::mem::take(&mut self.unsent)].concat()
    }

    fn forward(&mut self, to: &dyn Forward, stream: Stream, bytes: &[u8], is_last: bool) {
        self.unsent.extend_from_slice(bytes);
        let held_back = self.unsent.split_off(if is_last { self.unsent.len() } else { whole_characters(&self.unsent) });
        let ready = std::mem::replace(&mut self.unsent, held_back);
        if !ready.is_empty() {
            self.hasher.update(&ready);
            self.sent += ready.len() as u64;
            let (data, encoding) = Encoding::encode(ready);
            if encoding == Encoding::Base64 {
                self.encoding = encoding;
            }
            to.send(Chunk { stream, data, encoding });
        }
    }
}

pub struct Output {
    sinks: [Sink; 2],
    forward: Option<Box<dyn Forward>>,
    on_cap: OnOutputCap,
    /// For both streams together, other than those that are stored.
    cap: u64,
    counted: u64,
    files: Option<StreamFiles>,
    /// Whether even the start of a character goes out at once.
    is_raw: bool,
}

pub struct Finished {
    pub delivered: [Delivered; 2],
    /// A redirected stream, or the overflow of another.
    pub files: [Option<File>; 2],
    /// For each stream that lost its middle, the offset in the delivered bytes at which it is missing.
    pub cuts: [Option<u64>; 2],
    /// Whether output was lost at the cap.
    pub is_over_cap: bool,
    pub is_file_cut: bool,
}

impl Output {
    pub fn new(cap: u64, on_cap: OnOutputCap, forward: Option<Box<dyn Forward>>) -> Self {
        Self { sinks: Default::default(), forward, on_cap, cap, counted: 0, files: None, is_raw: false }
    }

    /// Passes every byte on as it comes, with no cap.
    pub fn piped(forward: Box<dyn Forward>) -> Self {
        Self { is_raw: true, ..Self::new(u64::MAX, OnOutputCap::Kill, Some(forward)) }
    }

    pub(super) fn announce(&self, pid: u32) {
        self.forward.iter().for_each(|forward| forward.announce(pid));
    }

    pub(super) fn is_held_up(&self) -> bool {
        self.forward.as_ref().is_some_and(|forward| forward.is_full())
    }

    pub fn store_in(&mut self, mut files: StreamFiles, redirected: [bool; 2]) -> io::Result<()> {
        for (index, sink) in self.sinks.iter_mut().enumerate().filter(|(index, _)| redirected[*index]) {
            sink.is_redirected = true;
            files.open(index)?;
        }
        self.files = Some(files);
        Ok(())
    }

    fn is_file_cut(&self) -> bool {
        self.files.as_ref().is_some_and(|files| files.is_cut)
    }

    /// Whether the payload has written more than it may.
    pub fn must_stop(&self) -> bool {
        match self.on_cap {
            OnOutputCap::Kill => self.counted > self.cap || self.is_file_cut(),
            OnOutputCap::Store => self.is_file_cut(),
            OnOutputCap::Truncate => false,
        }
    }

    /// How much of the cap is kept for the ends of truncated streams.
    fn tail_bytes(&self) -> u64 {
        match (self.on_cap, &self.forward) {
            (OnOutputCap::Truncate, Some(_)) => STREAMED_TAIL_MAX_BYTES.min(self.cap / 2),
            (OnOutputCap::Truncate, None) => self.cap - self.cap / 2,
            (_, _) => 0,
        }
    }

    pub fn push(&mut self, index: usize, bytes: &[u8]) -> io::Result<()> {
        let (tail_bytes, sink) = (self.tail_bytes(), &mut self.sinks[index]);
        let fitting = |room: u64| bytes.split_at(bytes.len().min(usize::try_from(room).unwrap_or(usize::MAX)));
        sink.written += bytes.len() as u64;
        if let Some(files) = self.files.as_mut().filter(|_| sink.is_redirected) {
            return files.append(index, bytes).map(|kept| sink.hasher.update(kept));
        }
        let head_max = self.cap - tail_bytes;
        let (early, late) = fitting(head_max.saturating_sub(self.counted));
        self.counted += bytes.len() as u64;
        if let Some(files) = self.files.as_mut().filter(|_| self.on_cap == OnOutputCap::Store) {
            match &self.forward {
                Some(forward) => sink.forward(forward.as_ref(), STREAMS[index], early, false),
                None => sink.window.push(early, head_max as usize, 0),
            }
            if !late.is_empty() && !std::mem::replace(&mut sink.has_overflowed, true) {
                files.append(index, &sink.take_split_character())?;
            }
            return files.append(index, late).map(drop);
        }
        match (&self.forward, self.on_cap) {
            (Some(forward), _) => {
                sink.forward(forward.as_ref(), STREAMS[index], early, self.is_raw);
                sink.window.push(late, 0, tail_bytes as usize);
            }
            (None, OnOutputCap::Truncate) => sink.window.push(bytes, head_max as usize, tail_bytes as usize),
            (None, _) => {
                sink.window.push(early, head_max as usize, 0);
                sink.window.pushed += late.len() as u64;
            }
        }
        Ok(())
    }

    /// How many bytes of its window a stream may deliver. Each gets half, and whatever the other leaves.
    fn budget(&self, index: usize) -> u64 {
        let (own, other) = (&self.sinks[index].window, &self.sinks[1 - index].window);
        let shared = if self.forward.is_some() { self.tail_bytes() } else { self.cap };
        match self.on_cap {
            OnOutputCap::Kill | OnOutputCap::Store => own.head.len() as u64,
            OnOutputCap::Truncate => (shared / 2).max(shared.saturating_sub(other.pushed)),
        }
    }

    pub fn finish(mut self) -> Finished {
        let mut cuts = [None; 2];
        let budgets = [0, 1].map(|index| self.budget(index) as usize);
        let is_file_cut = self.is_file_cut();
        let is_over_cap = self.counted > self.cap && (self.on_cap != OnOutputCap::Store || is_file_cut);
        let delivered = [0, 1].map(|index| {
            let (mut sink, budget) = (std::mem::take(&mut self.sinks[index]), budgets[index]);
            let head_bytes = match (self.on_cap, &self.forward) {
                (_, Some(_)) => 0,
                (OnOutputCap::Truncate, None) => budget / 2,
                (_, None) => budget,
            };
            let (rest, cut) = std::mem::take(&mut sink.window).cut(budget, head_bytes);
            cuts[index] = cut.map(|cut| sink.sent + cut as u64);
            match &self.forward {
                None if !sink.is_redirected => return Delivered::inline(rest, sink.written),
                None => {}
                Some(forward) => {
                    // What was held back belongs to a character that the cut has split.
                    sink.unsent.truncate(if cut.is_some() { 0 } else { usize::MAX });
                    sink.forward(forward.as_ref(), STREAMS[index], &rest, true);
                }
            }
            Delivered { inline: None, encoding: sink.encoding, written_bytes: sink.written, hash: sink.hasher.finish() }
        });
        Finished {
            delivered,
            files: self.files.map(|files| files.files).unwrap_or_default(),
            cuts,
            is_over_cap,
            is_file_cut,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;

    use super::*;

    impl Forward for Arc<Mutex<Vec<Chunk>>> {
        fn send(&self, chunk: Chunk) {
            self.lock().push(chunk);
        }
    }

    /// What each stream delivers, when every write arrives in pieces of `piece_bytes`.
    fn deliver(
        cap: u64,
        on_cap: OnOutputCap,
        streamed: bool,
        piece_bytes: usize,
        written: [&[u8]; 2],
    ) -> ([Vec<u8>; 2], Finished) {
        let chunks = Arc::<Mutex<Vec<Chunk>>>::default();
        let mut output = Output::new(cap, on_cap, streamed.then(|| Box::new(Arc::clone(&chunks)) as Box<dyn Forward>));
        let folder = tempfile::tempdir().unwrap();
        output.store_in(StreamFiles::new(File::open(&folder).unwrap().into(), 1000), [false; 2]).unwrap();
        for (index, bytes) in written.into_iter().enumerate() {
            bytes.chunks(piece_bytes).for_each(|piece| output.push(index, piece).unwrap());
        }
        let finished = output.finish();
        let bytes = [0, 1].map(|index| {
            let delivered = &finished.delivered[index];
            let mut bytes = delivered.encoding.decode(delivered.inline.as_deref().unwrap_or("")).unwrap().into_owned();
            for chunk in chunks.lock().iter().filter(|chunk| chunk.stream == STREAMS[index]) {
                bytes.extend(chunk.encoding.decode(&chunk.data).unwrap().iter());
            }
            assert_eq!((&delivered.hash, delivered.written_bytes), (&Digest::of(&bytes), written[index].len() as u64));
            bytes
        });
        (bytes, finished)
    }

    #[test]
    fn within_the_cap_all_arrives_and_beyond_it_no_more_than_the_cap() {
        let text = "aé漢🙂".repeat(4);
        for (on_cap, streamed) in
            [OnOutputCap::Kill, OnOutputCap::Truncate].into_iter().flat_map(|on_cap| [(on_cap, false), (on_cap, true)])
        {
            for (cap, piece_bytes) in (0..60).flat_map(|cap| [(cap, 1), (cap, 7), (cap, 64)]) {
                let written = [text.as_bytes(), &text.as_bytes()[..10]];
                let (bytes, finished) = deliver(cap, on_cap, streamed, piece_bytes, written);
                let case = format!("{on_cap:?}, streamed {streamed}, cap {cap}, pieces of {piece_bytes}");
                assert_eq!(finished.is_over_cap, cap < 50, "{case}");
                assert!(bytes.concat().len() as u64 <= cap, "{case}");
                assert!(finished.is_over_cap || bytes == written, "{case}");
                assert!(bytes.iter().all(|bytes| str::from_utf8(bytes).is_ok()), "{case}");
            }
        }
    }

    #[test]
    fn what_is_delivered_and_its_overflow_are_the_whole_stream() {
        use std::io::{Read, Seek};

        let text = "aé漢🙂".repeat(4);
        for (streamed, piece_bytes) in [(false, 1), (false, 7), (true, 1), (true, 7)] {
            for cap in 0..60 {
                let written = [text.as_bytes(), &text.as_bytes()[..10]];
                let (mut bytes, finished) = deliver(cap, OnOutputCap::Store, streamed, piece_bytes, written);
                assert!(bytes.concat().len() as u64 <= cap && bytes.iter().all(|bytes| str::from_utf8(bytes).is_ok()));
                assert_eq!((finished.is_over_cap, finished.cuts), (false, [None; 2]));
                for (bytes, mut file) in
                    bytes.iter_mut().zip(finished.files).filter_map(|(bytes, file)| Some((bytes, file?)))
                {
                    file.rewind().and_then(|()| file.read_to_end(bytes)).unwrap();
                }
                assert_eq!(bytes, written);
            }
        }
        assert!(deliver(8, OnOutputCap::Store, false, 100, [&[b'x'; 1009], b""]).1.is_over_cap);
    }

    #[test]
    fn truncating_keeps_the_start_and_the_end() {
        for streamed in [false, true] {
            let (bytes, finished) = deliver(8, OnOutputCap::Truncate, streamed, 3, [b"0123456789abcdef", b""]);
            assert_eq!((bytes[0].as_slice(), finished.cuts), (b"0123cdef".as_slice(), [Some(4), None]));
        }
    }

    #[test]
    fn a_flood_on_one_stream_leaves_room_for_the_others_last_words() {
        let (bytes, _) = deliver(16, OnOutputCap::Truncate, false, 100, [&[b'x'; 1000], b"error"]);
        assert_eq!((bytes[0].len(), bytes[1].as_slice()), (11, b"error".as_slice()));
    }

    #[test]
    fn bytes_that_are_not_text_arrive_whole() {
        for streamed in [false, true] {
            let (bytes, finished) = deliver(64, OnOutputCap::Kill, streamed, 1, [b"\xffok\xe6\xbc", b""]);
            assert_eq!(
                (bytes[0].as_slice(), finished.delivered[0].encoding),
                (b"\xffok\xe6\xbc".as_slice(), Encoding::Base64)
            );
        }
    }
}
