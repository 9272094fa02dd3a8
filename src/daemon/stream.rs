//! Carries output from an operation's thread to a streaming caller. A slow reader slows the payload, not the daemon.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::sandbox::{Control, Forward};
use crate::wire::Chunk;

const BACKLOG_MAX_BYTES: usize = 128 << 10;

struct Sender {
    lines: UnboundedSender<Bytes>,
    backlog_bytes: Arc<AtomicUsize>,
}

/// The NDJSON lines of an operation's output.
pub struct Lines {
    lines: UnboundedReceiver<Bytes>,
    backlog_bytes: Arc<AtomicUsize>,
    control: Arc<Control>,
}

pub fn channel(control: Arc<Control>) -> (Box<dyn Forward>, Lines) {
    let ((sender, lines), backlog_bytes) = (unbounded_channel(), Arc::<AtomicUsize>::default());
    (
        Box::new(Sender { lines: sender, backlog_bytes: Arc::clone(&backlog_bytes) }),
        Lines { lines, backlog_bytes, control },
    )
}

impl Forward for Sender {
    fn send(&self, chunk: Chunk) {
        if self.lines.is_closed() {
            return;
        }
        let mut line = serde_json::to_vec(&chunk).unwrap_or_default();
        line.push(b'\n');
        self.backlog_bytes.fetch_add(line.len(), Ordering::SeqCst);
        let _ = self.lines.send(line.into());
    }

    fn is_behind(&self) -> bool {
        self.backlog_bytes.load(Ordering::SeqCst) > BACKLOG_MAX_BYTES && !self.lines.is_closed()
    }
}

impl Lines {
    /// `None` once the operation has no more to say.
    pub async fn next(&mut self) -> Option<Bytes> {
        let line = self.lines.recv().await?;
        if self.backlog_bytes.fetch_sub(line.len(), Ordering::SeqCst) > BACKLOG_MAX_BYTES {
            self.control.ring();
        }
        Some(line)
    }
}

/// A caller that leaves does not cancel, and must not leave the payload waiting either.
impl Drop for Lines {
    fn drop(&mut self) {
        self.lines.close();
        self.control.ring();
    }
}
