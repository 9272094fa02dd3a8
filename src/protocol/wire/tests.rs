use serde_json::{Value, json};

use super::*;

fn dispatch() -> Value {
    json!({"id": "op_1", "orgId": "org_1", "runId": "run_1", "correlationId": "c_1", "op": "exec_argv",
        "args": {"argv": ["/usr/bin/true"]}, "network": "off", "allowedExecutables": ["/usr/bin/true"]})
}

fn parse_with(pointer: &str, value: Value) -> Result<Submitted, ApiError> {
    let (mut body, (parent, key)) = (dispatch(), pointer.rsplit_once('/').unwrap());
    body.pointer_mut(parent).unwrap()[key] = value;
    Dispatch::parse(body.to_string().as_bytes())
}

fn refused_field(body: &str) -> String {
    let error = Dispatch::parse(body.as_bytes()).unwrap_err();
    assert_eq!(error.code, ErrorCode::InvalidRequest);
    error.field.unwrap()
}

#[test]
fn each_mistake_names_its_field() {
    for (pointer, value, field) in [
        ("/id", json!("../x"), "id"),
        ("/orgId", json!(""), "orgId"),
        ("/runId", json!("r".repeat(129)), "runId"),
        ("/env", json!({"A": "1"}), "env"),
        ("/network", json!("host"), "network"),
        ("/network", json!({"off": null}), "network"),
        ("/timeoutMs", json!(0), "timeoutMs"),
        ("/timeoutMs", json!("5"), "timeoutMs"),
        ("/allowedExecutables", json!(["/bin/sh", "python3"]), "allowedExecutables[1]"),
        ("/allowedExecutables", json!(["/usr/bin/*"]), "allowedExecutables[0]"),
        ("/allowedExecutables", json!(["/usr/bin/[a-z]"]), "allowedExecutables[0]"),
        ("/allowedExecutables", json!(vec!["/a"; 8193]), "allowedExecutables"),
        ("/args", json!([["/usr/bin/true"]]), "args"),
        ("/args", json!({}), "args.argv"),
        ("/args/env", json!({}), "args.env"),
        ("/args/argv", json!([]), "args.argv"),
        ("/args/argv", json!(["a", "b\0"]), "args.argv[1]"),
        ("/args/cwd", json!("/workspaces"), "args.cwd"),
        ("/args/inputs", json!(["a", {"path": "b", "org": "other"}]), "args.inputs[1]"),
        ("/args/outputs", json!(["a/../b"]), "args.outputs[0]"),
        ("/args/limits", json!([1 << 30]), "args.limits"),
        ("/args/limits", json!({"cpuMax": "max"}), "args.limits.cpuMax"),
        ("/args/limits", json!({"pidsMax": 2}), "args.limits.pidsMax"),
        ("/args/stdoutTo", json!(".logs/op_0/forged"), "args.stdoutTo"),
    ] {
        let error = parse_with(pointer, value).unwrap_err();
        assert_eq!((error.code, error.field.as_deref()), (ErrorCode::InvalidRequest, Some(field)), "{}", error.message);
    }
}

#[test]
fn odd_but_exact_paths_are_accepted() {
    assert!(parse_with("/allowedExecutables", json!(["/usr/bin/[", "/usr/bin/c++", "/opt/my app/run"])).is_ok());
    assert!(parse_with("/args/outputs", json!(["résumé 2.txt", "図/…", "a..b", "-rf"])).is_ok());
}

#[test]
fn a_repeated_key_is_refused_at_every_depth() {
    assert_eq!(refused_field(r#"{"id": "a", "id": "b"}"#), "id");
    assert_eq!(refused_field(r#"{"args": {"inputs": [{"path": "a", "p\u0061th": "b"}]}}"#), "args.inputs[0].path");
}

#[test]
fn depth_and_count_are_bounded() {
    let nested = |depth: usize| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    assert!(json::parse(nested(32).as_bytes(), 100).is_ok());
    assert!(json::parse(nested(33).as_bytes(), 100).unwrap_err().message.contains("32 levels"));
    assert!(json::parse(b"[0,0,0]", 3).unwrap_err().message.contains("too many values"));
    assert_eq!(Dispatch::parse(&vec![b' '; BODY_MAX_BYTES + 1]).unwrap_err().code, ErrorCode::TooLarge);
}

#[test]
fn a_refusal_does_not_echo_a_huge_value() {
    assert!(parse_with("/network", json!("x".repeat(1 << 20))).unwrap_err().message.len() < 1000);
}

#[test]
fn the_hash_is_of_the_dispatch_as_sent_whatever_its_spacing() {
    let hash = |body: String| Dispatch::parse(body.as_bytes()).unwrap().hash;
    assert_eq!(hash(format!("{}", dispatch())), hash(format!("\u{feff}{:#}\r\n", dispatch())));
    assert_ne!(hash(dispatch().to_string()), parse_with("/timeoutMs", json!(DEFAULT_TIMEOUT_MS)).unwrap().hash);
    assert_eq!(canonical_json(&json!({"b": 1.0, "a": "\u{1f}é"})), r#"{"a":"\u001fé","b":1}"#.as_bytes());
}

#[test]
fn a_dispatch_serializes_to_what_was_parsed() {
    for (pointer, value) in [("/args/inputs", json!(["a", {"path": "b", "as": "c"}])), ("/op", json!("unheard_of"))] {
        let submitted = parse_with(pointer, value).unwrap();
        assert_eq!(Digest::of_json(&submitted.dispatch), submitted.hash);
    }
}

#[test]
fn a_later_releases_reason_is_kept() {
    let reason: Reason = serde_json::from_value(json!("moon_phase")).unwrap();
    assert_eq!((reason.status(), json!(reason)), (Status::Error, json!("moon_phase")));
}

#[test]
fn the_committed_schema_is_the_generated_one() {
    let committed: serde_json::Value =
        serde_json::from_str(include_str!("../../../policy/protocol.schema.json")).unwrap();
    assert!(
        committed == protocol_schema(),
        "run `cargo run -p sandbox-supervisor-protocol --example schema >policy/protocol.schema.json`"
    );
}

#[test]
fn each_browser_step_is_built_as_the_wire_has_it() {
    let path = || "out".parse().unwrap();
    let steps = [
        (BrowserStep::goto("http://a"), json!({"action": "goto", "url": "http://a"})),
        (BrowserStep::click("a"), json!({"action": "click", "selector": "a"})),
        (BrowserStep::wait_for("a"), json!({"action": "waitFor", "selector": "a"})),
        (BrowserStep::type_text("a", "b"), json!({"action": "type", "selector": "a", "text": "b"})),
        (BrowserStep::text(None), json!({"action": "text"})),
        (BrowserStep::screenshot(path()), json!({"action": "screenshot", "path": "out"})),
        (BrowserStep::pdf(path()), json!({"action": "pdf", "path": "out"})),
    ];
    steps.iter().for_each(|(step, wire)| assert_eq!(&json!(step), wire));
}
