//! Seeded property tests of admission.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use protocol::wire::{Dispatch, SandboxPath, Status};
use serde_json::{Value, json};

use super::admission::admit;
use super::limits::BYTE_LIMIT_STEP;
use super::manifest::{BUILT_IN_MANIFEST, Manifest, PROBE_PATH};

const PROGRAMS: [&str; 7] =
    ["/usr/bin/a", "/usr/bin/missing", "/usr/bin/sub/a", "/opt/b", "/workspace/tmp/c", "/workspace/tmpx/c", PROBE_PATH];

static MANIFEST: LazyLock<Manifest> = LazyLock::new(|| {
    let mut written: Value = serde_json::from_str(BUILT_IN_MANIFEST).unwrap();
    written["profiles"] = json!({
        "default": {"runtime": "host", "executables": ["/usr/bin", "/..."], "network": ["off", "proxy-only"]},
        "narrow": {
            "runtime": "host",
            "executables": ["/opt/b"],
            "executableRoots": ["/workspace/tmp"],
            "limits": {"timeoutMs": 1000, "pidsMax": 8, "cpuTimeMs": 500, "stdioMaxBytes": 100},
        },
    });
    Manifest::parse(written.to_string().as_bytes()).unwrap()
});

/// All that each profile approves, worked out by hand.
fn approved(profile: &str) -> &'static [&'static str] {
    match profile {
        "default" => &["/usr/bin/a"],
        "default+probe" => &["/usr/bin/a", PROBE_PATH],
        "narrow" => &["/opt/b", "/workspace/tmp/c"],
        _ => &[],
    }
}

fn dispatch(args: Value, listed: &[&str], network: &str, timeout_ms: Option<u64>) -> Dispatch {
    let body = json!({
        "id": "a", "orgId": "b", "runId": "c", "correlationId": "d", "op": "exec_argv", "args": args,
        "network": network, "allowedExecutables": listed, "timeoutMs": timeout_ms, "stdioMaxBytes": timeout_ms,
    });
    Dispatch::parse(body.to_string().as_bytes()).unwrap().dispatch
}

fn at_least(least: u64) -> impl Strategy<Value = Option<u64>> {
    prop::option::of((any::<u64>(), 0..64_u32).prop_map(move |(bits, shift)| (bits >> shift).max(least)))
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_dispatch_is_admitted_exactly_if_all_that_it_asks_is_approved(
        profile in select(&["default", "default+probe", "narrow", "other", "+probe"]),
        listed in subsequence(&PROGRAMS, 0..3),
        (program, takes_listed, all) in (select(&PROGRAMS), any::<bool>(), any::<bool>()),
        network in select(&["off", "proxy-only"]),
    ) {
        let program = listed.last().copied().filter(|_| takes_listed).unwrap_or(program);
        let dispatch = dispatch(json!({"argv": [program], "profile": profile, "allowAll": all}), &listed, network, None);
        let expand = |path: &str| BTreeSet::from([path.parse::<SandboxPath>().unwrap()]);
        let (default, narrow) = (expand("/usr/bin/a"), expand("/opt/b"));
        let answer = admit(&MANIFEST, &dispatch, false, |name| Some(if name == "default" { &default } else { &narrow }));
        let is_open = all && profile.starts_with("default");
        let expected = (all || listed.contains(&program))
            && (is_open || listed.iter().chain([&program]).all(|path| approved(profile).contains(path)))
            && (network == "off" || profile != "narrow");
        prop_assert_eq!(answer.is_ok(), expected, "{:?}", answer);
        match answer {
            Ok(admitted) => prop_assert_eq!((admitted.program.unwrap().to_string(), admitted.kind.open), (program.into(), is_open)),
            Err(verdict) => prop_assert_eq!(verdict.reason.status(), Status::Denied),
        }
        // A gateway cannot see the runtime, and must never refuse what the daemon would run.
        prop_assert!(!expected || admit(&MANIFEST, &dispatch, false, |_| None).is_ok());
    }

    #[test]
    fn a_dispatch_can_only_narrow_its_limits(
        (profile, program) in select(&[("default", "/usr/bin/a"), ("narrow", "/opt/b")]),
        (timeout, memory, pids) in (at_least(1), at_least(4 << 20), at_least(3)),
        (cpu_time, stack) in (at_least(1), at_least(64 << 10)),
    ) {
        let asked = json!({"memoryMaxBytes": memory, "pidsMax": pids, "cpuTimeMs": cpu_time, "stackBytes": stack});
        let dispatch = dispatch(json!({"argv": [program], "profile": profile, "limits": asked}), &[program], "off", timeout);
        let got = admit(&MANIFEST, &dispatch, false, |_| None).unwrap().limits;
        let most = MANIFEST.profiles[profile].limits;
        for (got, asked, most) in [
            (got.timeout_ms, timeout, most.timeout_ms),
            (got.stdio_max_bytes, timeout, most.stdio_max_bytes),
            (got.memory_max_bytes, memory, most.memory_max_bytes),
            (got.pids_max, pids, most.pids_max),
            (got.stack_bytes, stack, most.stack_bytes),
            (got.cpu_time_ms.unwrap_or(u64::MAX), cpu_time, most.cpu_time_ms.unwrap_or(u64::MAX)),
        ] {
            prop_assert!(got > 0 && got <= most && got <= asked.unwrap_or(u64::MAX));
        }
        prop_assert_eq!((got.memory_max_bytes % BYTE_LIMIT_STEP, got.stack_bytes % BYTE_LIMIT_STEP), (0, 0));
        prop_assert_eq!((got.cpu_max, got.workspace_max_bytes), (most.cpu_max, most.workspace_max_bytes));
    }
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}
