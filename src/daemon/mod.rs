//! The supervisor: its server, registry and pool.
