//! Runs hostile code in fresh bubblewrap sandboxes and returns signed evidence.
//!
//! The public API is [`wire`], [`verify`] and [`client`]. With `default-features = false` they build alone.

#[doc(inline)]
pub use client;
#[doc(inline)]
pub use protocol::{verify, wire};

#[cfg(feature = "appliance")]
mod cli;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

#[cfg(feature = "appliance")]
#[doc(hidden)]
pub use cli::main;
