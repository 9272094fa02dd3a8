//! The data disk, which workspaces and the store share: its project quotas, and the image that brings them.

pub mod image;
mod quota;
mod quota_warnings;

use std::io;
use std::time::{Duration, Instant};

pub use image::Image;
pub use quota::Quotas;
pub use quota_warnings::Exhausted;

const PAUSE_MIN: Duration = Duration::from_micros(100);
const PAUSE_MAX: Duration = Duration::from_millis(20);

/// For the few things that the kernel gives no event for.
fn retry_until(patience: Duration, mut holds: impl FnMut() -> io::Result<bool>) -> io::Result<bool> {
    let (start, mut pause) = (Instant::now(), PAUSE_MIN);
    while !holds()? {
        if start.elapsed() > patience {
            return Ok(false);
        }
        std::thread::sleep(pause);
        pause = PAUSE_MAX.min(pause * 2);
    }
    Ok(true)
}
