//! One sandbox's life: `Blueprint -> Paused -> Running -> Ended -> Outcome`. Each step consumes the one before.
//! All of it blocks, and runs on the operation's own thread.

mod allotment;
mod blueprint;
mod browser;
mod census;
mod collect;
mod confine;
mod control;
pub mod gate;
mod handlers;
mod hits;
mod launch;
mod monitor;
mod observe;
mod operation;
mod output;
mod pipes;
mod prepare;
mod rations;
mod resources;
mod state;
mod stdin;
mod stream_files;
mod timeout;
pub mod trial;
mod usage;
mod verdicts;
mod watch;
mod watchdog;

pub use blueprint::Builder;
pub use control::{Control, Interruption};
pub use launch::Paused;
pub use operation::{Job, Phase, Services, Timings, operate};
pub use output::Forward;
pub use rations::Rations;
pub use state::StateQuotas;
pub use watchdog::Watchdog;
