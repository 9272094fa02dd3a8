//! Runs hostile code in fresh bubblewrap sandboxes and returns signed evidence.
//!
//! The public API is [`wire`], [`verify`] and [`client`]. With `default-features = false` they build alone.
//!
//! ```no_run
//! # async fn example() -> Result<(), sandbox_supervisor::client::Error> {
//! use sandbox_supervisor::client::Client;
//!
//! let run = Client::builder().development(true).connect().await?.new_run("local")?;
//! let outcome = run.exec(["python3", "-c", "open('answer', 'w').write('42')"]).await?;
//! assert_eq!(outcome.exit_code, Some(0));
//! assert_eq!(run.files().read("answer").await?, b"42");
//! # Ok(())
//! # }
//! ```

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
