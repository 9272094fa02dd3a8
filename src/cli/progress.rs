//! A line on a terminal that shows how far a long transfer has come.

use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::units::size;

const QUIET_FOR: Duration = Duration::from_millis(500);
const REDRAW_EVERY: Duration = Duration::from_millis(200);
const CLEAR_LINE: &str = "\r\x1b[K";

/// Counts the bytes of one transfer, which may be of many files.
#[derive(Clone, Default)]
pub struct Meter(Arc<AtomicU64>);

struct ClearOnDrop;

impl Drop for ClearOnDrop {
    fn drop(&mut self) {
        let _ = write!(std::io::stderr(), "{CLEAR_LINE}");
    }
}

impl Meter {
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub async fn show_during<T>(&self, verb: &str, total: Option<u64>, transfer: impl Future<Output = T>) -> T {
        tokio::select! {
            outcome = transfer => outcome,
            never = self.draw(verb, total), if std::io::stderr().is_terminal() => match never {},
        }
    }

    async fn draw(&self, verb: &str, total: Option<u64>) -> std::convert::Infallible {
        let started = Instant::now();
        tokio::time::sleep(QUIET_FOR).await;
        let _clear = ClearOnDrop;
        loop {
            let done = self.0.load(Ordering::Relaxed);
            let share = total.map(|total| format!(" of {} ({}%)", size(total), done * 100 / total.max(1)));
            let rate = size((done as f64 / started.elapsed().as_secs_f64()) as u64);
            let _ =
                write!(std::io::stderr(), "{CLEAR_LINE}{verb} {}{}, {rate}/s", size(done), share.unwrap_or_default());
            tokio::time::sleep(REDRAW_EVERY).await;
        }
    }
}
