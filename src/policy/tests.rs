use std::collections::BTreeSet;

use protocol::wire::{Digest, Dispatch, default_limits, protocol_schema};
use serde_json::{Value, json};

use super::manifest::{BUILT_IN_MANIFEST, Manifest};
use super::mistake::Mistake;

/// The mistake in the built-in manifest with one value changed, and the line of the file that it points at.
fn mistake_with(pointer: &str, value: Value) -> (Mistake, String) {
    let (mut manifest, (parent, key)) = (Manifest::built_in().written, pointer.rsplit_once('/').unwrap());
    manifest.pointer_mut(parent).unwrap()[key] = value;
    let text = format!("{manifest:#}");
    let mistake = Manifest::parse(text.as_bytes()).unwrap_err();
    let line = text.lines().nth(mistake.line.unwrap() - 1).unwrap().trim().to_owned();
    (mistake, line)
}

#[test]
fn no_forbidden_path_can_be_bound() {
    for source in [
        "/home",
        "/home/ada/project",
        "/root",
        "/etc",
        "/etc/ssh",
        "/run",
        "/run/docker.sock",
        "/var",
        "/var/run",
        "/proc",
        "/proc/1/root",
        "/sys",
        "/dev",
        "/opt/ci/.ssh",
        "/srv/.aws/credentials",
        "/opt/docker.sock",
        "/var/lib/docker",
        "/nix",
    ] {
        let (mistake, line) = mistake_with("/runtimes/host/mounts", json!([{"source": source, "target": "/opt/x"}]));
        assert_eq!(mistake.key, "runtimes.host.mounts[0].source");
        assert!(mistake.rule.ends_with("is never bound") && line.contains(source), "{source}: {mistake}");
    }
}

#[test]
fn a_mistake_is_reported_with_its_line_and_key() {
    for (pointer, value, key, on_line) in [
        ("/schemaVersion", json!(2), "schemaVersion", "schemaVersion"),
        ("/profiles/default/limts", json!({}), "profiles.default.limts", "limts"),
        ("/profiles/default/runtime", json!("gone"), "profiles.default.runtime", "gone"),
        ("/profiles/default/limits", json!({"cpuMax": "max 100000"}), "profiles.default.limits.cpuMax", "max 100000"),
        (
            "/profiles/default/limits",
            json!({"memoryMaxBytes": 100_000_000}),
            "profiles.default.limits.memoryMaxBytes",
            "100000000",
        ),
        ("/profiles/default/executableRoots", json!(["/usr/lib"]), "profiles.default.executableRoots[0]", "/usr/lib"),
        ("/profiles/default/environment", json!({"HOME": "/root"}), "profiles.default.environment.HOME", "/root"),
        ("/runtimes/host/mounts", json!([{"source": "/"}]), "runtimes.host.mounts[0].source", "source"),
        (
            "/runtimes/host/mounts",
            json!([{"source": "/opt", "target": "/workspace/x"}]),
            "runtimes.host.mounts[0].target",
            "/workspace/x",
        ),
        ("/runtimes/host/etc", json!(["fonts", "shadow"]), "runtimes.host.etc[1]", "shadow"),
        ("/runtimes/host/etc", json!(["ssl"]), "runtimes.host.etc[0]", "ssl"),
        ("/runtimes/host/etc", json!(["*"]), "runtimes.host.etc[0]", "*"),
        (
            "/runtimes/host/helpers",
            json!({"/usr/bin/python3.11": ["sh"]}),
            "runtimes.host.helpers./usr/bin/python3.11[0]",
            "sh",
        ),
        ("/operations/artifact_read/handler", json!("exec_argv"), "operations.artifact_read.handler", "exec_argv"),
        ("/operations/artifact_read/writable", json!(["output"]), "operations.artifact_read.writable", "writable"),
    ] {
        let (mistake, line) = mistake_with(pointer, value);
        assert!(mistake.key == key && line.contains(on_line), "{mistake} points at {line:?}");
    }
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let saved = format!("\u{feff}\r\n{}\r\n", BUILT_IN_MANIFEST.replace('\n', "\r\n"));
    assert_eq!(Manifest::parse(saved.as_bytes()).unwrap().hash, Manifest::built_in().hash);
}

#[test]
fn the_shipped_manifests_hash_covers_every_limit() {
    let shipped = Manifest::built_in();
    for (name, profile) in &shipped.profiles {
        assert_eq!(shipped.written["profiles"][name]["limits"], json!(profile.limits), "{name}");
    }
}

#[test]
fn a_limit_that_is_left_out_means_what_released_verifiers_assume() {
    let mut written = Manifest::built_in().written;
    written["profiles"] = json!({"default": {"runtime": "host"}});
    let manifest = Manifest::parse(written.to_string().as_bytes()).unwrap();
    assert_eq!(manifest.hash, Digest::of_json(&written));
    assert_eq!(json!(manifest.profiles["default"].limits), json!(default_limits()));
    let released = "sha256:5116fd7fe1cb08eb963407b5d1fa70b98c7348dce73db9b28c8e1ae088e87e21";
    assert_eq!(Digest::of_json(&json!(default_limits())).to_string(), released);
}

#[test]
fn a_dispatch_can_only_narrow_its_limits() {
    let body = json!({"id": "a", "orgId": "a", "runId": "a", "correlationId": "a", "op": "exec_argv", "network": "off",
        "timeoutMs": u64::MAX, "stdioMaxBytes": 1 << 30, "allowedExecutables": [],
        "args": {"argv": ["x"], "limits": {"pidsMax": 9999, "memoryMaxBytes": 100_000_000, "cpuTimeMs": 5}}});
    let dispatch = Dispatch::parse(body.to_string().as_bytes()).unwrap().dispatch;
    let profile = Manifest::built_in().profiles["default"].limits;
    let narrowed = profile.narrowed(&dispatch, false);
    assert_eq!((narrowed.timeout_ms, narrowed.stdio_max_bytes, narrowed.pids_max), (600_000, 262_144, 64));
    assert_eq!((narrowed.memory_max_bytes, narrowed.cpu_time_ms), (99_942_400, Some(5)));
    assert_eq!(profile.narrowed(&dispatch, true).stdio_max_bytes, 64 << 20);
}

#[test]
fn the_manifest_the_schema_rust_and_zig_name_the_same_operations() {
    let manifest = Manifest::built_in();
    let in_rust: BTreeSet<String> = manifest
        .operations
        .values()
        .map(|entry| format!("{} = {},", entry.handler.name(), entry.handler as u32))
        .collect();
    let zig = include_str!("../../capability-shell/src/request.zig");
    let handlers = zig.split_once("pub const Handler = enum(u32) {").unwrap().1.split_once('}').unwrap().0;
    assert_eq!(handlers.trim().lines().map(|line| line.trim().to_owned()).collect::<BTreeSet<_>>(), in_rust);

    let schema = protocol_schema();
    let variants = schema["$defs"]["Dispatch"]["anyOf"].as_array().unwrap();
    let in_schema: BTreeSet<&str> =
        variants.iter().map(|variant| variant["properties"]["op"]["const"].as_str().unwrap()).collect();
    assert_eq!(in_schema, manifest.operations.keys().map(String::as_str).collect());
}
