//! The OpenAPI document of the routes. Its schemas are the protocol's, which come from the types.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::{
    FollowOptions, ImageOptions, ListOptions, NDJSON, RUNS_PAGE_MAX, ReceiptOptions, StdinOptions, UploadOptions,
    protocol_schema,
};
use crate::routes;

const JSON: &str = "application/json";
const BYTES: &str = "application/octet-stream";

/// What `GET /v1/sandbox/openapi.json` answers.
pub fn openapi() -> Value {
    let mut paths = json!({});
    for (method, path, operation) in [
        operation_routes(),
        live_routes(),
        image_routes(),
        file_routes(routes::ARTIFACTS, routes::ARTIFACT),
        file_routes(routes::STATE, routes::STATE_FILE),
        list_routes(),
        other_routes(),
    ]
    .concat()
    {
        paths[&path]["parameters"] = path.split(['{', '}']).skip(1).step_by(2).map(path_parameter).collect();
        paths[&path][method] = operation;
    }
    let schemas = protocol_schema()["$defs"].to_string().replace("#/$defs/", "#/components/schemas/");
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Sandbox Supervisor",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "The supervisor serves these routes on a Unix socket, without a token. The worker and the \
                            gateway serve them over TCP, with one. Verify a result before you believe it.",
        },
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": serde_json::from_str::<Map<_, _>>(&schemas).expect("it was JSON a moment ago"),
        },
    })
}

type Route = (&'static str, String, Value);

fn schema(name: &str) -> Value {
    json!({"schema": {"$ref": format!("#/components/schemas/{name}")}})
}

fn body(name: &str) -> Value {
    json!({JSON: schema(name)})
}

fn any_object() -> Value {
    json!({JSON: {"schema": {"type": "object"}}})
}

fn path_parameter(name: &str) -> Value {
    let (kind, description) = match name {
        "org" => ("OrgId", "The tenant"),
        "run" => ("RunId", "The run"),
        "id" => ("OpId", "The operation"),
        "name" => ("ImageName", "The image; its slashes may be sent as they are"),
        "snapshot" => ("SnapshotId", "The snapshot"),
        "command" => ("OpId", "The command"),
        _ => ("ArtifactPath", "The file; its slashes may be sent as they are"),
    };
    json!({"name": name, "in": "path", "required": true, "description": description, "schema": schema(kind)["schema"]})
}

/// One parameter for each field of a query's type.
fn query_parameters<T: JsonSchema>() -> Value {
    let generator = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true).into_generator();
    let query = generator.into_root_schema_for::<T>().to_value();
    let fields = query["properties"].as_object().into_iter().flatten();
    fields.map(|(name, schema)| json!({"name": name, "in": "query", "schema": schema})).collect()
}

fn route(method: &'static str, path: &str, id: &str, summary: &str, content: Value) -> Route {
    let refusal = "A refusal. A gateway answers so for every status but `ok`, and adds the result if it verified";
    let responses = json!({
        "200": {"description": "Success", "content": content},
        "default": {"description": refusal, "content": body("ErrorBody")},
    });
    (method, path.replace("{*", "{"), json!({"operationId": id, "summary": summary, "responses": responses}))
}

fn with(mut route: Route, key: &str, value: Value) -> Route {
    route.2[key] = value;
    route
}

fn operation_routes() -> Vec<Route> {
    let answers = json!({JSON: schema("OperationResult"), NDJSON: schema("StreamLine")});
    let summary = "Run one operation; with `Accept: application/x-ndjson`, stream its output as one JSON value a line";
    let dispatch = route("post", routes::OPS, "dispatch", summary, answers);
    let cancel = route("post", routes::CANCEL, "cancel", "End an operation", body("CancelAnswer"));
    vec![
        with(dispatch, "requestBody", json!({"required": true, "content": body("Dispatch")})),
        with(cancel, "requestBody", json!({"content": body("CancelScope")})),
        route("get", routes::PROGRESS, "progress", "Where an operation stands", body("OpStatus")),
    ]
}

fn live_routes() -> Vec<Route> {
    let taking = |route, name| with(route, "requestBody", json!({"required": true, "content": body(name)}));
    let lines = |name| json!({NDJSON: schema(name)});
    let stdin = |path, id| {
        let route = route("post", path, id, "Write to an open standard input", body("StdinAnswer"));
        let route = with(route, "parameters", query_parameters::<StdinOptions>());
        with(route, "requestBody", json!({"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}))
    };
    let control = |path, id, summary| taking(route("post", path, id, summary, any_object()), "Control");
    let follow = route("get", routes::COMMAND, "followCommand", "A command's lines, to its end", lines("CommandLine"));
    let receipts = route("get", routes::RECEIPTS, "receipts", "A live sandbox's receipts", lines("Receipt"));
    vec![
        taking(route("post", routes::SANDBOXES, "open", "Open a live sandbox", body("SandboxStatus")), "Dispatch"),
        route("get", routes::SANDBOX, "sandbox", "Where a live sandbox stands", body("SandboxStatus")),
        route("post", routes::CLOSE, "close", "End a live sandbox", body("OperationResult")),
        with(receipts, "parameters", query_parameters::<ReceiptOptions>()),
        taking(route("post", routes::COMMANDS, "command", "Run a command", lines("CommandLine")), "CommandRequest"),
        with(follow, "parameters", query_parameters::<FollowOptions>()),
        stdin(routes::COMMAND_STDIN, "commandStdin"),
        control(routes::COMMAND_CONTROL, "commandControl", "Signal, resize or cancel a command"),
        stdin(routes::OP_STDIN, "operationStdin"),
        control(routes::OP_CONTROL, "operationControl", "Resize an operation's terminal"),
    ]
}

fn image_routes() -> Vec<Route> {
    let taking = |route, name| with(route, "requestBody", json!({"required": true, "content": body(name)}));
    let optionally_shared = |route| with(route, "parameters", query_parameters::<ImageOptions>());
    let import = route("put", routes::IMAGE, "importImage", "Store an image from its layers", body("Image"));
    let framed = json!({"type": "string", "format": "binary", "x-firstLine": schema("ImageImport")["schema"]});
    let description = "An `ImageImport` on one line, and then the layers that it describes";
    let upload = json!({"required": true, "description": description, "content": {BYTES: {"schema": framed}}});
    let layers = route("post", routes::LAYERS, "presentLayers", "Which layers need not be sent", body("LayerAnswer"));
    vec![
        route("get", routes::IMAGES, "listImages", "The org's images and the shared ones", body("ImageList")),
        optionally_shared(with(import, "requestBody", upload)),
        optionally_shared(route("delete", routes::IMAGE, "deleteImage", "Remove an image", any_object())),
        taking(layers, "LayerQuery"),
        route("post", routes::TAKE_SNAPSHOT, "snapshot", "Keep a live sandbox's root as it is", body("Snapshot")),
        route("get", routes::SNAPSHOTS, "listSnapshots", "The org's snapshots", body("SnapshotList")),
        route("delete", routes::SNAPSHOT, "deleteSnapshot", "Remove a snapshot", any_object()),
        taking(route("post", routes::STATE_COPY, "copyState", "Copy another run's state", any_object()), "StateCopy"),
    ]
}

fn file_routes(folder: &str, file: &str) -> Vec<Route> {
    let (noun, of) = if folder == routes::STATE {
        ("StateFile", "of the run's state")
    } else {
        ("Artifact", "of the run's artifacts")
    };
    let name = |verb: &str| format!("{verb}{noun}");
    let bytes = json!({BYTES: {"schema": {"type": "string", "format": "binary"}}});
    let stored = json!({JSON: {"schema": {"anyOf": [schema("Artifact")["schema"], schema("Node")["schema"]]}}});
    let put = route("put", file, &name("put"), &format!("Store one file, folder or symlink {of}"), stored);
    let put = with(put, "requestBody", json!({"content": bytes}));
    let summary = format!("The entries {of}");
    let list = route("get", folder, &(name("list") + "s"), &summary, body("ArtifactList"));
    let mut get = route("get", file, &name("get"), &format!("Fetch one file {of}"), bytes);
    get.2["responses"]["200"]["headers"] = json!({"ETag": {"description": "Its hash", "schema": {"type": "string"}}});
    vec![
        with(list, "parameters", query_parameters::<ListOptions>()),
        with(put, "parameters", query_parameters::<UploadOptions>()),
        get,
        route("delete", file, &name("delete"), &format!("Remove one entry {of}"), any_object()),
    ]
}

fn list_routes() -> Vec<Route> {
    let query = |name: &str, schema: Value| json!({"name": name, "in": "query", "schema": schema});
    let org = query("org", schema("OrgId")["schema"].take());
    let limit = query("limit", json!({"type": "integer", "minimum": 1, "maximum": RUNS_PAGE_MAX}));
    let runs = route("get", routes::RUNS, "listRuns", "The runs that hold something", body("RunList"));
    let summary = "The queued and running operations, and recent failures";
    let operations = route("get", routes::OPS, "listOperations", summary, body("OpList"));
    vec![
        with(runs, "parameters", json!([org, query("after", json!({"type": "string"})), limit])),
        with(operations, "parameters", json!([org])),
    ]
}

fn other_routes() -> Vec<Route> {
    let mut health = route("get", routes::HEALTH, "health", "Whether the host is ready", body("Health"));
    let unready = json!({"anyOf": [schema("Health")["schema"], schema("ErrorBody")["schema"]]});
    health.2["responses"]["503"] = json!({"description": "NO_GO", "content": {JSON: {"schema": unready}}});
    let events = route("get", routes::EVENTS, "events", "Gateway only: the run's ledger events", any_object());
    let paging = ["after", "limit"].map(|name| json!({"name": name, "in": "query", "schema": {"type": "integer"}}));
    let expiry = route("put", routes::EXPIRY, "setExpiry", "Set or clear the run's expiry", any_object());
    let text = json!({"text/plain": {"schema": {"type": "string"}}});
    vec![
        health,
        route("get", routes::MANIFEST, "manifest", "The manifest and its profiles", body("ManifestView")),
        route("post", routes::RELOAD, "reload", "Supervisor only: take up a changed manifest", body("Reloaded")),
        route("get", routes::KEYS, "keys", "The public keys that sign results", body("Keys")),
        route("get", routes::OPENAPI, "openapi", "This document", any_object()),
        route("get", routes::USAGE, "usage", "How much the run holds", body("RunUsage")),
        with(expiry, "requestBody", json!({"required": true, "content": body("RunExpiry")})),
        route("delete", routes::RUN, "deleteRun", "Remove all that the run holds", any_object()),
        with(events, "parameters", json!(paging)),
        route("get", routes::METRICS, "metrics", "Prometheus metrics", text),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reference_resolves_and_every_body_of_the_protocol_is_used() {
        let document = openapi();
        let (text, paths) = (document.to_string(), document["paths"].to_string());
        for reference in text.split(r##""$ref":"#"##).skip(1).filter_map(|rest| rest.split('"').next()) {
            assert!(document.pointer(reference).is_some(), "{reference} is missing");
        }
        for body in protocol_schema()["anyOf"].as_array().unwrap() {
            let name = body["$ref"].as_str().unwrap().rsplit('/').next().unwrap();
            assert!(paths.contains(&format!("/{name}\"")), "no route has {name}");
        }
    }
}
