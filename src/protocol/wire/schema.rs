//! The JSON Schema of the protocol, which `policy/protocol.schema.json` is a copy of.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::{
    ArtifactList, CancelAnswer, CancelScope, CommandLine, CommandRequest, Control, Dispatch, ErrorBody, Health, Image,
    ImageImport, ImageList, Keys, LayerAnswer, LayerQuery, LiveEvidence, ManifestView, OpList, OpStatus,
    OperationResult, RunExpiry, RunList, RunUsage, SandboxStatus, Snapshot, SnapshotList, StateCopy, StdinAnswer,
    StreamLine,
};

/// Every body of the protocol, under `$defs`.
pub fn protocol_schema() -> Value {
    // As serialized, a field that may be null is still required.
    let mut generator = SchemaSettings::draft2020_12().for_serialize().into_generator();
    let bodies = [
        generator.subschema_for::<Dispatch>(),
        generator.subschema_for::<OperationResult>(),
        generator.subschema_for::<ErrorBody>(),
        generator.subschema_for::<StreamLine>(),
        generator.subschema_for::<Health>(),
        generator.subschema_for::<ManifestView>(),
        generator.subschema_for::<Keys>(),
        generator.subschema_for::<super::Reloaded>(),
        generator.subschema_for::<CancelScope>(),
        generator.subschema_for::<CancelAnswer>(),
        generator.subschema_for::<OpStatus>(),
        generator.subschema_for::<ArtifactList>(),
        generator.subschema_for::<RunUsage>(),
        generator.subschema_for::<RunList>(),
        generator.subschema_for::<OpList>(),
        generator.subschema_for::<RunExpiry>(),
        generator.subschema_for::<SandboxStatus>(),
        generator.subschema_for::<CommandRequest>(),
        generator.subschema_for::<CommandLine>(),
        generator.subschema_for::<Control>(),
        generator.subschema_for::<StdinAnswer>(),
        generator.subschema_for::<Image>(),
        generator.subschema_for::<ImageList>(),
        generator.subschema_for::<ImageImport>(),
        generator.subschema_for::<LayerQuery>(),
        generator.subschema_for::<LayerAnswer>(),
        generator.subschema_for::<Snapshot>(),
        generator.subschema_for::<SnapshotList>(),
        generator.subschema_for::<StateCopy>(),
    ];
    // It stands in `extensions`, which is open, so no body refers to it.
    generator.subschema_for::<LiveEvidence>();
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Sandbox Supervisor protocol",
        "anyOf": bodies,
        "$defs": generator.take_definitions(true),
    })
}
