//! The checks that a build passes before a gateway serves it, and the one that goes with a release.

pub mod acceptance;
pub mod audit;
pub mod cutover;
mod matrix;
pub mod smoke;
pub mod trial;
