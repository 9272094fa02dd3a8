mod cases;
pub mod fixture;
mod live;

use serde_json::{Value, json};

use self::fixture::{assert_current, dispatch, key, manifest, patched, public_pem, result_for, sign};
use super::*;
use crate::wire::{self, Dispatch, Stream};

fn trusted_pem() -> String {
    public_pem(&key(1)) + &public_pem(&key(2))
}

fn verifier() -> Verifier {
    Verifier::new(TrustedKeys::from_pem(trusted_pem()).unwrap())
}

fn genuine() -> Value {
    sign(result_for(&dispatch()), &key(1))
}

/// A case as the clients get it: all that goes into a verifier, and what must come out.
fn vector(case: &Value) -> Value {
    let apply = |base, name| case.get(name).into_iter().fold(base, patched);
    let sent = apply(dispatch(), "sent");
    let signer = key(case["signer"].as_u64().unwrap_or(1) as u8);
    let result = apply(sign(apply(result_for(&sent), "signed"), &signer), "altered");
    let defaults = json!({"dispatch": true, "manifest": true, "development": false, "pins": {}, "received": null, "signedPart": false});
    let mut vector = apply(defaults, "options");
    vector["dispatch"] = if vector["dispatch"] == true { sent } else { Value::Null };
    vector["result"] = if vector["signedPart"] == true { signed_part(&result) } else { result };
    patched(vector, &json!({"name": case["name"], "rule": case["rule"], "field": case["field"]}))
}

fn run(vector: &Value) -> Result<OperationResult, Rejection> {
    let mut verifier = verifier().development(vector["development"] == true);
    if vector["manifest"] == true {
        verifier = verifier.manifest(&manifest()).unwrap();
    }
    for (field, hashes) in vector["pins"].as_object().unwrap() {
        for hash in hashes.as_array().unwrap() {
            verifier = verifier.pin(field.parse().unwrap(), hash.as_str().unwrap().parse().unwrap());
        }
    }
    let sent =
        vector["dispatch"].is_object().then(|| Dispatch::parse(vector["dispatch"].to_string().as_bytes()).unwrap());
    let received = vector["received"].as_object().map(|output| {
        let mut received = Received::default();
        received.update(Stream::Stdout, output["stdout"].as_str().unwrap().as_bytes());
        received.update(Stream::Stderr, output["stderr"].as_str().unwrap().as_bytes());
        received.finish()
    });
    let expected = Expected { dispatch: sent.as_ref(), received: received.as_ref() };
    let raw = parse(vector["result"].to_string().as_bytes())?;
    if vector["signedPart"] == true {
        verifier.verify_signed_part(&raw, expected)
    } else {
        verifier.verify(&raw, expected)
    }
}

#[test]
fn vectors_break_the_rule_and_field_that_they_name_and_are_current() {
    let vectors: Vec<_> = cases::all().iter().map(vector).collect();
    for vector in &vectors {
        let rejection = run(vector).err();
        let found = rejection.as_ref().map(|rejection| (rejection.rule.as_str(), rejection.field.as_str()));
        assert_eq!(found, vector["rule"].as_str().zip(vector["field"].as_str()), "{}: {rejection:?}", vector["name"]);
    }
    let shared = json!({"version": 1, "keys": trusted_pem(), "manifest": manifest(), "result": genuine()});
    let vectors: Vec<_> = vectors.into_iter().map(|vector| abridged(vector, &shared["result"])).collect();
    assert_current("results.json", shared, &vectors);
}

/// Keeps the top-level fields that differ from `base`, and lists those that it lacks.
fn abridged(mut vector: Value, base: &Value) -> Value {
    let result = vector["result"].as_object_mut().unwrap();
    let without: Vec<_> = base.as_object().unwrap().keys().filter(|&field| !result.contains_key(field)).collect();
    result.retain(|field, value| base.get(field) != Some(value));
    vector["without"] = json!(without);
    vector
}

#[test]
fn every_field_must_be_there_with_its_type() {
    let genuine = genuine();
    let nested = ["limits", "landlock", "observed", "cleanup", "usage", "signature"];
    let top = genuine.as_object().unwrap().keys().map(|key| (None, key));
    let inner =
        nested.iter().flat_map(|&outer| genuine[outer].as_object().unwrap().keys().map(move |key| (Some(outer), key)));
    for (outer, key) in top.chain(inner) {
        for wrong in [json!("<absent>"), json!(0.5)] {
            let patch = outer.into_iter().fold(json!({key: wrong}), |patch, outer| json!({outer: patch}));
            let rejection = verifier().verify(&patched(genuine.clone(), &patch), Expected::default()).unwrap_err();
            let field = outer.map_or(key.clone(), |outer| format!("{outer}.{key}"));
            assert_eq!((rejection.rule, rejection.field), (Rule::Shape, field));
        }
    }
}

#[test]
fn a_repeated_key_is_refused() {
    let twice = genuine().to_string().replacen('{', r#"{"status":"denied","#, 1);
    let rejection = parse(twice.as_bytes()).unwrap_err();
    assert_eq!((rejection.rule, rejection.field.as_str()), (Rule::Shape, "status"));
}

#[test]
fn the_signed_part_holds_nothing_that_a_program_chose() {
    let part = signed_part(&genuine());
    assert!(!part.to_string().contains("plot.png") && part.get("stdout").is_none());
    assert_eq!(verifier().verify_signed_part(&genuine(), Expected::default()).unwrap_err().field, "stdout");
    assert_eq!(verifier().verify(&part, Expected::default()).unwrap_err().rule, Rule::Shape);
}

#[test]
fn a_key_file_reads_as_people_save_it() {
    let clean = TrustedKeys::from_pem(trusted_pem()).unwrap();
    let saved = format!("\u{feff}# host a\r\n\r\n{}\r\n", trusted_pem().replace('\n', " \r\n"));
    assert_eq!(TrustedKeys::from_pem(saved).as_ref(), Ok(&clean));
    assert_eq!(TrustedKeys::from_pem(clean.to_pem()).as_ref(), Ok(&clean));
    assert_eq!(clean.iter().count(), 2);
    assert_eq!(TrustedKeys::from_pem(""), Err(KeyError::Empty));
    assert_eq!(TrustedKeys::from_pem(trusted_pem().replace("PUBLIC", "PRIVATE")), Err(KeyError::Private));
    assert_eq!(TrustedKeys::from_pem(&trusted_pem()[..170]), Err(KeyError::Malformed { line: 4 }));
}
