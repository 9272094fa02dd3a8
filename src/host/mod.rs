//! What the supervisor takes from the host, and proves about it.

pub mod network;
pub mod tree;
