//! The operator's folder: tokens, trusted keys and cutover records. The command line writes it, and the services only read it.

pub mod records;
pub mod tokens;
pub mod trust;
