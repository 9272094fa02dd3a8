//! Runs hostile code in fresh bubblewrap sandboxes and returns signed evidence.
//!
//! The public API is [`wire`], [`verify`] and [`client`]. With `default-features = false` they build alone.

// The private helpers of `wire` serve the appliance too.
#![cfg_attr(not(feature = "appliance"), allow(dead_code))]

#[cfg(all(feature = "controls", not(debug_assertions)))]
compile_error!("the `controls` feature can take a layer away, so no release build may have it");

pub mod client;
pub mod verify;
pub mod wire;

#[cfg(feature = "appliance")]
mod build_info;
#[cfg(feature = "appliance")]
mod cli;
#[cfg(feature = "appliance")]
mod config;
#[cfg(feature = "appliance")]
mod controls;
#[cfg(feature = "appliance")]
mod daemon;
#[cfg(feature = "appliance")]
mod edge;
#[cfg(feature = "appliance")]
mod evidence;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(feature = "appliance")]
mod gates;
#[cfg(feature = "appliance")]
mod gateway;
#[cfg(feature = "appliance")]
mod host;
#[cfg(feature = "appliance")]
mod http;
#[cfg(feature = "appliance")]
mod ledger;
#[cfg(feature = "appliance")]
mod mcp;
#[cfg(feature = "appliance")]
mod operator;
#[cfg(feature = "appliance")]
mod plan;
#[cfg(feature = "appliance")]
mod policy;
#[cfg(feature = "appliance")]
mod proxy;
#[cfg(feature = "appliance")]
mod sandbox;
#[cfg(feature = "appliance")]
mod selftest;
#[cfg(feature = "appliance")]
mod store;
#[cfg(feature = "appliance")]
#[allow(unsafe_code)]
mod sys;
#[cfg(feature = "appliance")]
mod worker;

#[cfg(feature = "appliance")]
#[doc(hidden)]
pub use cli::main;

#[cfg(test)]
mod golden;
#[cfg(test)]
mod layering;
