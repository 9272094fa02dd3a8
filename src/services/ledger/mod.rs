//! The append-only record of every operation, with a hash chain for each org.

pub mod chain;
mod database;
mod event;
pub mod events;
pub mod evidence;
mod handle;
pub mod holdings;
pub mod loose;
pub mod manifests;
pub mod open;
pub mod placement;
mod postgres;
mod postgres_server;
pub mod runs;
pub mod sandboxes;
mod sqlite;
#[cfg(test)]
mod tests;

use config::files::read_text;
use config::{GatewayConfig, credential};
pub use database::{Database, Location, micros};
pub use event::{Entry, Event, EventType, Outcome, Subject};
pub use handle::Ledger;

/// Where the configuration says that the ledger is.
pub fn locate(config: &GatewayConfig) -> anyhow::Result<Location> {
    let mut location = parse_location(config)?;
    if let (Location::Postgres(server), Some(file)) = (&mut location, &config.ledger_password_file) {
        server.config.password(read_text(&credential(file))?.trim_end_matches(['\r', '\n']));
    }
    Ok(location)
}

/// The same without the password, so it reads no file.
pub fn parse_location(config: &GatewayConfig) -> anyhow::Result<Location> {
    if !["postgresql://", "postgres://"].iter().any(|scheme| config.ledger.starts_with(scheme)) {
        anyhow::ensure!(!config.ledger.contains("://"), "the ledger must be a file or a postgresql:// URL");
        return Ok(Location::Sqlite(std::path::absolute(&config.ledger)?));
    }
    let server = postgres_server::Server::new(&config.ledger, config.ledger_ca.as_deref())?;
    Ok(Location::Postgres(Box::new(server)))
}
