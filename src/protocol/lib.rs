//! What callers send and receive, and the check of a result. No I/O.

pub mod routes;
pub mod verify;
pub mod wire;
