//! The records of a live sandbox, and the cases on which all three verifiers must agree.

use serde_json::{Value, json};

use super::fixture::{
    assert_current, denied, dispatch, key, manifest, patched, receipt_after, result_for, sign, sign_receipt,
};
use super::{trusted_pem, verifier};
use crate::verify::*;
use crate::wire::{Digest, Dispatch, Stream};

fn sent() -> Value {
    let args = json!({"argv": "<absent>", "profile": "default", "allowAll": true});
    patched(dispatch(), &json!({"op": "open_sandbox", "args": args, "allowedExecutables": []}))
}

fn request() -> Value {
    json!({"id": "command_1", "argv": ["echo", "42"]})
}

fn result_with(patch: Value, signer: u8) -> Value {
    let silent =
        json!({"stdout": "", "stdoutBytes": 0, "stdoutHash": Digest::of(""), "exitCode": null, "artifacts": []});
    sign(patched(patched(result_for(&sent()), &silent), &patch), &key(signer))
}

fn opening_with(patch: Value) -> Value {
    let cleanup =
        json!({"processTreeReaped": false, "cgroupRemoved": false, "workspaceTornDown": false, "quotaReleased": false});
    let open = json!({"cleanup": cleanup, "extensions": {"live": {"state": "open", "idleMs": 900000}}});
    result_with(patched(open, &patch), 1)
}

fn closing(opening: &Value, receipts: u64, last: &Value) -> Value {
    json!({"extensions": {"live": {
        "state": "closed", "endedBy": "close", "receipts": receipts, "head": link(last), "openingLink": link(opening),
    }}})
}

/// Every record that a case names. Only the "altered" and the "forged" ones lack a trusted signature.
fn records() -> Value {
    let opening = opening_with(json!({}));
    let other = opening_with(json!({"startedAt": "2026-12-26T06:00:00.000Z"}));
    let after = |previous: &Value, patch| sign_receipt(patched(receipt_after(&opening, previous), &patch), &key(1));
    let first = after(&opening, json!({"requestHash": Digest::of_json(&request())}));
    let second = after(&first, json!({"status": "timeout", "reason": "timeout", "exitCode": null, "signal": 9}));
    let third = after(&second, json!({"addedLater": [1]}));
    let closed = closing(&opening, 3, &third);
    let stopped = json!({"status": "error", "reason": "supervisor_stopped"});
    json!({
        "opening": opening,
        "opening of another dispatch": opening_with(json!({"dispatchHash": Digest::of("other")})),
        "opening with a capability": opening_with(json!({"observed": {"capabilities": ["cap_sys_admin"]}})),
        "opening with more memory": opening_with(json!({"limits": {"memoryMaxBytes": 1073741824}})),
        "opening that failed": opening_with(stopped.clone()),
        "opening on an image": opening_with(json!({"extensions": {"root": {"image": {"name": "other"}}}})),
        "1": first,
        "2": second,
        "3": third,
        "1 altered": patched(first.clone(), &json!({"exitCode": 1})),
        "1 with an altered argv": patched(first.clone(), &json!({"payload": {"argv": ["true"]}})),
        "1 with altered output beside it": patched(first.clone(), &json!({"stdout": "43\n"})),
        "1 forged": sign_receipt(first.clone(), &key(9)),
        "1 by another host": sign_receipt(first.clone(), &key(2)),
        "1 of another opening": sign_receipt(receipt_after(&other, &other), &key(1)),
        "1 of another org": after(&opening, json!({"orgId": "org_2"})),
        "1 of another sandbox": after(&opening, json!({"sandboxId": "op_2"})),
        "1 of another kind": after(&opening, json!({"kind": "snapshot"})),
        "1 without a signal": after(&opening, json!({"signal": "<absent>"})),
        "1 ok with a reason": after(&opening, json!({"reason": "timeout"})),
        "1 again": after(&opening, json!({"exitCode": 1})),
        "0": after(&opening, json!({"seq": 0})),
        "2 after the opening": after(&opening, json!({"seq": 2})),
        "result": result_with(closed.clone(), 1),
        "result of no command": result_with(closing(&opening, 0, &opening), 1),
        "result of two": result_with(closing(&opening, 2, &second), 1),
        "result with another head": result_with(closing(&opening, 3, &second), 1),
        "result of another opening": result_with(closing(&other, 3, &third), 1),
        "result by another host": result_with(closed.clone(), 2),
        "result that left a cgroup": result_with(patched(closed, &json!({"cleanup": {"cgroupRemoved": false}})), 1),
        "result that binds nothing": result_with(json!({}), 1),
        "result of a crash": result_with(stopped, 1),
        "denial": result_with(denied(), 1),
    })
}

fn cases() -> Vec<Value> {
    let case = |name: &str, verdict: &str, patch: Value| {
        let (rule, field) = verdict.split_once(' ').unzip();
        let whole = json!({
            "name": name, "opening": "opening", "receipts": ["1", "2", "3"], "result": "result", "command": null,
            "signedPart": false, "rule": rule, "field": field,
        });
        patched(whole, &patch)
    };
    let opening = |name, verdict| case(name, verdict, json!({"opening": name, "receipts": [], "result": null}));
    let receipt = |name, verdict| case(name, verdict, json!({"receipts": [name], "result": null}));
    let result = |name, verdict| case(name, verdict, json!({"result": name}));
    let chain = |name, verdict, receipts: &[&str]| case(name, verdict, json!({"receipts": receipts}));
    let command = |name, verdict, patch| {
        let known = patched(json!({"request": request(), "stdout": "42\n", "stderr": ""}), &patch);
        case(name, verdict, json!({"receipts": ["1"], "result": null, "command": known}))
    };
    vec![
        case("a whole sandbox", "", json!({})),
        case("as a ledger keeps it", "", json!({"signedPart": true})),
        case("no command", "", json!({"receipts": [], "result": "result of no command"})),
        opening("opening of another dispatch", "dispatch dispatchHash"),
        opening("opening with a capability", "sandbox observed.capabilities"),
        opening("opening with more memory", "limits limits.memoryMaxBytes"),
        opening("opening that failed", "live status"),
        opening("opening on an image", "dispatch extensions.root.image"),
        case("a result as an opening", "live extensions.live.state", json!({"opening": "result"})),
        case("a denial as an opening", "live extensions.live.state", json!({"opening": "denial"})),
        case("an opening as a result", "live extensions.live.state", json!({"result": "opening"})),
        receipt("1 altered", "signature signature.value"),
        receipt("1 with an altered argv", "content detailsHash"),
        receipt("1 with altered output beside it", "shape stdout"),
        receipt("1 forged", "key signature.keyId"),
        receipt("1 by another host", "key signature.keyId"),
        receipt("1 of another opening", "live openingLink"),
        receipt("1 of another org", "live orgId"),
        receipt("1 of another sandbox", "live sandboxId"),
        receipt("1 of another kind", "shape kind"),
        receipt("1 without a signal", "shape signal"),
        receipt("1 ok with a reason", "status reason"),
        receipt("0", "chain seq"),
        command("the command that was sent", "", json!({})),
        command("another command", "dispatch id", json!({"request": {"id": "command_2"}})),
        command("another argv", "dispatch requestHash", json!({"request": {"argv": ["true"]}})),
        command("output that was dropped", "content stdout", json!({"stdout": ""})),
        command("output that was added", "content stderr", json!({"stderr": "oops"})),
        chain("receipts that arrive out of order", "", &["3", "1", "2"]),
        chain("receipts that arrive twice", "", &["2", "2", "1", "3", "1", "3"]),
        chain("the middle one left out", "chain extensions.live.receipts", &["1", "3"]),
        chain("the last one left out", "chain extensions.live.receipts", &["1", "2"]),
        chain("a receipt moved in the chain", "chain previous", &["1", "2 after the opening", "3"]),
        chain("a receipt replaced", "chain previous", &["2", "1 again", "3"]),
        chain("two receipts with one number", "chain seq", &["1", "1 again", "2", "3"]),
        result("result of two", "chain extensions.live.receipts"),
        result("result with another head", "chain extensions.live.head"),
        result("result of another opening", "live extensions.live.openingLink"),
        result("result by another host", "live signature.keyId"),
        result("result that left a cgroup", "cleanup cleanup.cgroupRemoved"),
        result("result that binds nothing", "live extensions.live"),
        result("result of a crash", ""),
    ]
}

fn run(records: &Value, case: &Value) -> Result<(), Rejection> {
    let is_part = case["signedPart"] == true;
    let record = |name: &Value| {
        let whole = &records[name.as_str().unwrap()];
        if is_part { signed_part(whole) } else { whole.clone() }
    };
    let (verifier, sent) =
        (verifier().manifest(&manifest()).unwrap(), Dispatch::parse(sent().to_string().as_bytes()).unwrap());
    let verify_opening = if is_part { Verifier::verify_opening_signed_part } else { Verifier::verify_opening };
    let opening = verify_opening(&verifier, &record(&case["opening"]), Expected::dispatch(&sent))?;
    let known = case["command"].as_object().map(|command| {
        let mut received = Received::default();
        received.update(Stream::Stdout, command["stdout"].as_str().unwrap().as_bytes());
        received.update(Stream::Stderr, command["stderr"].as_str().unwrap().as_bytes());
        (Digest::of_json(&command["request"]), received.finish())
    });
    let (request_hash, received) = known.as_ref().map(|(hash, received)| (hash, received)).unzip();
    let expected =
        ExpectedCommand { id: case["command"]["request"]["id"].as_str(), request_hash, received, stdin_hash: None };
    let verify_receipt = if is_part { Opening::verify_receipt_signed_part } else { Opening::verify_receipt };
    let mut chain = Chain::new(&opening);
    for name in case["receipts"].as_array().unwrap() {
        chain.add(&verify_receipt(&opening, &record(name), expected)?)?;
    }
    if case["result"].is_null() {
        return Ok(());
    }
    let verify = if is_part { Verifier::verify_signed_part } else { Verifier::verify };
    chain.close(&verify(&verifier, &record(&case["result"]), Expected::dispatch(&sent))?)
}

#[test]
fn live_vectors_break_the_rule_and_field_that_they_name_and_are_current() {
    let (records, cases) = (records(), cases());
    let shared =
        json!({"version": 1, "keys": trusted_pem(), "manifest": manifest(), "dispatch": sent(), "records": records});
    assert_current("live.json", shared, &cases);
    for case in &cases {
        let rejection = run(&records, case).err();
        let found = rejection.as_ref().map(|rejection| (rejection.rule.as_str(), rejection.field.as_str()));
        assert_eq!(found, case["rule"].as_str().zip(case["field"].as_str()), "{}: {rejection:?}", case["name"]);
    }
}

#[test]
fn a_result_shows_the_root_and_the_mounts_that_were_asked_for() {
    let verdict = |args: &Value, extensions: Value| {
        let sent = patched(dispatch(), &json!({"args": args}));
        let result = sign(patched(result_for(&sent), &json!({"extensions": extensions})), &key(1));
        let sent = Dispatch::parse(sent.to_string().as_bytes()).unwrap();
        verifier().verify(&result, Expected::dispatch(&sent)).err().map(|rejection| rejection.field)
    };
    let (image, snapshot) = (json!({"name": "debian"}), json!({"id": "snap-1"}));
    let mount = json!({"state": "run_2", "at": "/data"});
    let asked = json!({"image": "debian", "readOnlyRoot": true, "mounts": [mount]});
    let shown = json!({"root": {"image": image, "writable": false}, "mounts": [mount]});
    assert_eq!(verdict(&asked, shown.clone()), None);
    for (lie, field) in [
        (json!({"root": "<absent>"}), "root.image"),
        (json!({"root": {"image": {"name": "alpine"}}}), "root.image"),
        (json!({"root": {"snapshot": snapshot}}), "root.snapshot"),
        (json!({"root": {"writable": true}}), "root.writable"),
        (json!({"mounts": []}), "mounts"),
        (json!({"mounts": [{"state": "run_3", "at": "/data"}]}), "mounts"),
    ] {
        assert_eq!(verdict(&asked, patched(shown.clone(), &lie)), Some(format!("extensions.{field}")));
    }
    let asked = json!({"snapshot": "snap-1"});
    assert_eq!(verdict(&asked, json!({"root": {"image": image, "snapshot": snapshot}})), None);
    assert_eq!(verdict(&asked, json!({"root": {"image": image}})).unwrap(), "extensions.root.snapshot");
}

#[test]
fn receipts_that_were_let_go_are_taken_in_their_turn() {
    let raw = opening_with(json!({}));
    let opening = verifier().verify_opening(&raw, Expected::default()).unwrap();
    let first = opening.verify_receipt(&records()["1"], ExpectedCommand::default()).unwrap();
    let link_of = |seq: u64| if seq == 0 { opening.link.clone() } else { Digest::of(seq.to_string()) };
    let numbered = |seq| {
        let mut linked = Linked { link: link_of(seq), ..first.clone() };
        (linked.receipt.seq, linked.receipt.previous) = (seq, link_of(seq - 1));
        linked
    };
    let mut chain = Chain::new(&opening);
    (2..=5000).step_by(2).for_each(|seq| chain.add(&numbered(seq)).unwrap());
    (1..=2100).step_by(2).for_each(|seq| chain.add(&numbered(seq)).unwrap());
    assert_eq!(chain.verified(), 2047);
    (2048..=5000).for_each(|seq| chain.add(&numbered(seq)).unwrap());
    assert_eq!(chain.verified(), 5000);
}
