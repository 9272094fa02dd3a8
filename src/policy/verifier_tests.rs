use protocol::verify::{Expected, TrustedKeys, Verifier};
use protocol::wire::{self, Dispatch};
use serde_json::json;

#[allow(dead_code, reason = "the verifier's tests use the rest")]
#[path = "../protocol/verify/tests/fixture.rs"]
mod fixture;
use fixture::{dispatch, key, patched, public_pem, result_for, sign};

/// The verifier states the defaults and the narrowing itself, so it must be held to the supervisor's.
#[test]
fn the_limits_of_every_shipped_profile_narrow_as_policy_says() {
    let shipped = crate::manifest::Manifest::built_in();
    let verifier =
        Verifier::new(TrustedKeys::from_pem(public_pem(&key(1))).unwrap()).manifest(&shipped.written).unwrap();
    let asking = |n: u64| {
        json!({"timeoutMs": n, "stdioMaxBytes": n, "args": {"limits":
        {"memoryMaxBytes": n.max(4200000), "pidsMax": n, "cpuTimeMs": n, "stackBytes": n.max(70000)}}})
    };
    for (name, profile) in &shipped.profiles {
        for (patch, streamed) in [(json!({}), false), (asking(9), false), (asking(9), true), (asking(1 << 50), false)] {
            let sent = patched(patched(dispatch(), &patch), &json!({"args": {"profile": name, "state": true}}));
            let submitted = Dispatch::parse(sent.to_string().as_bytes()).unwrap();
            let narrowed = json!(profile.limits.narrowed(&submitted.dispatch, streamed));
            let mut result = result_for(&sent);
            result["limits"]
                .as_object_mut()
                .unwrap()
                .iter_mut()
                .for_each(|(key, limit)| *limit = narrowed[key].clone());
            let (bytes, ops) = (&narrowed["ioBytesPerSecond"], &narrowed["ioOpsPerSecond"]);
            let device = json!({"major": 1, "minor": 1, "rbps": bytes, "wbps": bytes, "riops": ops, "wiops": ops});
            let rest = json!({"limits": {"ioMax": [device]}, "extensions": {"streamed": streamed}, "operationManifestHash": shipped.hash});
            let verified = verifier.verify(&sign(patched(result, &rest), &key(1)), Expected::dispatch(&submitted));
            assert_eq!(verified.err(), None, "{name} asked for {patch}");
        }
    }
}
