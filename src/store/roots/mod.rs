//! Images and snapshots. Each is a *root*: a stack of layers under a name.

mod copy;
mod fingerprint;
mod images;
mod layers;
mod snapshots;
mod source;

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use controls::faults::{Step, checkpoint};
use policy::plan::own_root::{Base, ImageSettings};
use protocol::wire::{OrgId, RunUsage};
use rusqlite::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) use self::copy::copy_tree;
pub(super) use self::layers::Layers;
pub use self::layers::{Draft, Pins};
pub use self::snapshots::Captured;
use super::index::{Queries, Write, count, integer};
use super::{Store, StoreError};

/// Of each kind, for one org. A list holds them all.
const ROOTS_MAX: i64 = 10_000;
/// In the place of an org, for a shared image.
const EVERY_ORG: &str = "";

/// What names a root in the index.
#[derive(Clone, Copy)]
struct Name<'a> {
    org: &'a str,
    kind: &'static str,
    name: &'a str,
}

impl<'a> Name<'a> {
    fn params(self) -> [&'a str; 3] {
        [self.org, self.kind, self.name]
    }
}

/// An image or a snapshot whose layers stay while this lives.
pub struct HeldBase {
    pub base: Arc<Base>,
    _pins: Pins,
}

fn step(step: Step) -> io::Result<()> {
    checkpoint(step).map_err(io::Error::other)
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

fn parsed<T: DeserializeOwned>(json: &str) -> io::Result<T> {
    Ok(serde_json::from_str(json)?)
}

/// Takes a root out of the index. Returns its layers, of which there are none if there was no such root.
fn forget(index: &Connection, name: Name<'_>) -> rusqlite::Result<Vec<i64>> {
    let sql = "DELETE FROM roots WHERE org = ? AND kind = ? AND name = ? RETURNING id";
    let root = index.all(sql, name.params(), integer)?.pop();
    index.all("DELETE FROM stacks WHERE root = ? RETURNING layer", [root], integer)
}

impl Store {
    /// A root, and its entry in a list.
    fn hold<T: DeserializeOwned>(&self, name: Name<'_>) -> Result<Option<(T, Base, Pins)>, StoreError> {
        let mut found = None;
        let pins = self.layers.pin(|index| {
            let _at_one_moment = index.unchecked_transaction()?;
            let sql = "SELECT id, listed, image FROM roots WHERE org = ? AND kind = ? AND name = ?";
            found = index.one(sql, name.params(), |row| <(i64, String, String)>::try_from(row))?;
            let root = found.as_ref().map(|(id, ..)| id);
            index.all("SELECT layer FROM stacks WHERE root = ? ORDER BY position", [root], integer)
        })?;
        let Some((_, listed, image)) = found else { return Ok(None) };
        let (folder, layers) = (self.layers.path().to_owned(), pins.ids().to_vec());
        Ok(Some((parsed(&listed)?, Base { folder, layers, image: parsed(&image)?, snapshot: None }, pins)))
    }

    /// Names a stack of layers, in the place of what had that name. It survives a power cut from here on.
    fn publish(
        &self,
        name: Name<'_>,
        listed: &impl Serialize,
        image: Option<&ImageSettings>,
        stack: &Pins,
    ) -> Result<(), StoreError> {
        let (listed, image) = (serde_json::json!(listed).to_string(), serde_json::json!(image).to_string());
        self.layers.sync()?;
        step(Step::Publish)?;
        let replaced = self.index.write(Write::Addition, |index| {
            let replaced = forget(index, name)?;
            let sql = "SELECT count(*) FROM roots WHERE org = ? AND kind = ?";
            if index.one(sql, [name.org, name.kind], integer)? >= Some(ROOTS_MAX) {
                return Err(StoreError::Full(format!("an org has at most {ROOTS_MAX} {}s; remove some", name.kind)));
            }
            let sql = "INSERT INTO roots (org, kind, name, listed, image) VALUES (?, ?, ?, ?, ?)";
            index.run(sql, [name.org, name.kind, name.name, &listed, &image])?;
            let root = index.last_insert_rowid();
            for (position, layer) in (0_i64..).zip(stack.ids()) {
                index.run("INSERT INTO stacks VALUES (?, ?, ?)", [root, position, *layer])?;
            }
            Ok(replaced)
        })?;
        self.layers.collect(&replaced);
        Ok(())
    }

    /// Says whether there was such a root. Layers that something else has or uses stay.
    fn withdraw(&self, name: Name<'_>) -> Result<bool, StoreError> {
        let layers = self.index.write(Write::Removal, |index| Ok(forget(index, name)?))?;
        let _ = step(Step::Forget);
        self.layers.collect(&layers);
        Ok(!layers.is_empty())
    }

    fn listed<T: DeserializeOwned>(&self, org: &OrgId, kind: &str) -> Result<Vec<T>, StoreError> {
        let sql = "SELECT listed FROM roots WHERE org IN (?, '') AND kind = ? ORDER BY id";
        let rows: Vec<String> = self.index.read_many().all(sql, [org.as_str(), kind], |row| row.get(0))?;
        Ok(rows.iter().map(|row| parsed(row)).collect::<io::Result<_>>()?)
    }

    /// What an org's images and snapshots hold. Each layer counts once, and none of a shared image does.
    pub(super) fn in_roots_of(&self, org: &OrgId) -> Result<RunUsage, StoreError> {
        let sql = "WITH had AS NOT MATERIALIZED (SELECT org, layer FROM roots JOIN stacks ON root = id)
                   SELECT ifnull(sum(bytes), 0) + (SELECT ifnull(sum(length(image)), 0) FROM roots WHERE org = ?1),
                          ifnull(sum(files), 0) FROM layers
                   WHERE (id IN (SELECT layer FROM had WHERE org = ?1) AND id NOT IN (SELECT layer FROM had WHERE org = ''))
                      OR (org = ?1 AND NOT EXISTS (SELECT 1 FROM stacks WHERE layer = layers.id))";
        let read = |row: &rusqlite::Row| Ok(RunUsage { bytes: count(row, 0)?, files: count(row, 1)? });
        Ok(self.index.read_many().one(sql, [org.as_str()], read)?.unwrap_or_default())
    }

    pub(super) fn orgs_with_roots(&self) -> rusqlite::Result<Vec<String>> {
        self.index.read().all("SELECT DISTINCT org FROM roots", [], |row| row.get(0))
    }
}
