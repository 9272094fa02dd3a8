//! Switches for the tests. They act only in a build with the `controls` feature, which no release can have.

#[cfg(all(feature = "enabled", not(debug_assertions)))]
compile_error!("the `controls` feature can take a layer away, so no release build may have it");

pub mod faults;
mod layers;

pub use layers::*;
