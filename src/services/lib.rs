//! What runs around the supervisor without privileges.

pub mod control_dir;
pub mod forwarding;
pub mod gateway;
pub mod ledger;
pub mod release;
pub mod selftest;
pub mod worker;
