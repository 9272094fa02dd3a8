//! The supervisor: its server, registry and pool.

mod files;
