//! The path of every route, as axum reads it. The servers, the client and the OpenAPI document all take it from here.

use crate::wire::{ImageName, OpId, OpKey, OrgId, RunKey, SnapshotId};

macro_rules! api {
    (org $rest:literal) => {
        concat!(api!("/orgs/{org}"), $rest)
    };
    (sandbox $rest:literal) => {
        concat!(api!(run "/sandboxes/{id}"), $rest)
    };
    (run $rest:literal) => {
        concat!(api!("/runs/{org}/{run}"), $rest)
    };
    ($rest:literal) => {
        concat!("/v1/sandbox", $rest)
    };
}

pub const OPS: &str = api!("/ops");
pub const CANCEL: &str = api!("/ops/{id}/cancel");
pub const RUNS: &str = api!("/runs");
pub const HEALTH: &str = api!("/health");
pub const MANIFEST: &str = api!("/manifest");
/// Only the supervisor has it.
pub const RELOAD: &str = api!("/reload");
pub const KEYS: &str = api!("/keys");
pub const OPENAPI: &str = api!("/openapi.json");
pub const METRICS: &str = "/metrics";

pub const RUN: &str = api!(run "");
pub const PROGRESS: &str = api!(run "/ops/{id}");
pub const ARTIFACTS: &str = api!(run "/artifacts");
pub const ARTIFACT: &str = api!(run "/artifacts/{*path}");
pub const STATE: &str = api!(run "/state");
pub const STATE_FILE: &str = api!(run "/state/{*path}");
pub const USAGE: &str = api!(run "/usage");
pub const EXPIRY: &str = api!(run "/expiry");
pub const OP_STDIN: &str = api!(run "/ops/{id}/stdin");
pub const OP_CONTROL: &str = api!(run "/ops/{id}/control");
/// Only a gateway has it.
pub const EVENTS: &str = api!(run "/events");

pub const SANDBOXES: &str = api!("/sandboxes");
pub const SANDBOX: &str = api!(sandbox "");
pub const CLOSE: &str = api!(sandbox "/close");
pub const RECEIPTS: &str = api!(sandbox "/receipts");
pub const COMMANDS: &str = api!(sandbox "/commands");
pub const COMMAND: &str = api!(sandbox "/commands/{command}");
pub const COMMAND_STDIN: &str = api!(sandbox "/commands/{command}/stdin");
pub const COMMAND_CONTROL: &str = api!(sandbox "/commands/{command}/control");

pub const TAKE_SNAPSHOT: &str = api!(sandbox "/snapshots");
pub const STATE_COPY: &str = api!(run "/state-copy");
pub const SNAPSHOTS: &str = api!(org "/snapshots");
pub const SNAPSHOT: &str = api!(org "/snapshots/{snapshot}");
pub const IMAGES: &str = api!(org "/images");
pub const IMAGE: &str = api!(org "/images/{*name}");
pub const LAYERS: &str = api!(org "/layers");

/// A worker's own route, which a gateway calls to see where a new run lands.
pub const HOST: &str = api!("/host");
/// For a load balancer's checks. It needs no token, and says one word.
pub const READY: &str = "/ready";

/// Fills in a route's run. No id holds a character that needs escaping.
pub fn of_run(route: &str, run: &RunKey) -> String {
    route.replace("{org}", run.org.as_str()).replace("{run}", run.run.as_str())
}

/// Fills in a route's operation, which may be a live sandbox.
pub fn of_op(route: &str, op: &OpKey) -> String {
    of_run(route, &op.run).replace("{id}", op.id.as_str())
}

pub fn of_command(route: &str, sandbox: &OpKey, command: &OpId) -> String {
    of_op(route, sandbox).replace("{command}", command.as_str())
}

pub fn progress(op: &OpKey) -> String {
    of_op(PROGRESS, op)
}

pub fn cancel(id: &OpId) -> String {
    CANCEL.replace("{id}", id.as_str())
}

pub fn of_org(route: &str, org: &OrgId) -> String {
    route.replace("{org}", org.as_str())
}

pub fn image(org: &OrgId, name: &ImageName) -> String {
    of_org(IMAGE, org).replace("{*name}", name.as_str())
}

pub fn snapshot(org: &OrgId, id: &SnapshotId) -> String {
    of_org(SNAPSHOT, org).replace("{snapshot}", id.as_str())
}
