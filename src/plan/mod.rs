//! How a sandbox is built, as a pure function of policy.

#![forbid(unsafe_code)]

pub mod seccomp;
