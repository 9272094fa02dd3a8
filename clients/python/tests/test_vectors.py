"""The verifier and the hints give the answers that Rust's do."""

import json
import pickle
import unittest
from pathlib import Path

from sandbox_supervisor import EvidenceError, SetupError, Verifier
from sandbox_supervisor._folders import stays_inside
from sandbox_supervisor._hints import explain
from sandbox_supervisor._names import escape_name, unescape_name
from sandbox_supervisor._wire import digest, parse

FOLDER = Path(__file__).parents[2] / "vectors"
RESULTS = parse((FOLDER / "results.json").read_bytes())
HINTS = parse((FOLDER / "hints.json").read_bytes())
LIVE = parse((FOLDER / "live.json").read_bytes())
FILES = parse((FOLDER / "files.json").read_bytes())


def verdict(check, *args):
    try:
        check(*args)
    except EvidenceError as error:
        return error.rule, error.field
    return None, None


class Vectors(unittest.TestCase):
    def test_results(self):
        self.assertGreater(len(RESULTS["cases"]), 100)
        for case in RESULTS["cases"]:
            with self.subTest(case["name"]):
                whole = RESULTS["result"] | case["result"]
                result = {key: whole[key] for key in whole if key not in case["without"]}
                verifier = Verifier(
                    RESULTS["keys"],
                    development=case["development"],
                    manifest=RESULTS["manifest"] if case["manifest"] else None,
                    pins=case["pins"],
                )
                received = {k: digest(v.encode()) for k, v in (case["received"] or {}).items()}
                if case["signedPart"]:
                    found = verdict(verifier.verify_signed_part, result, case["dispatch"])
                else:
                    found = verdict(verifier.verify, result, case["dispatch"], received)
                self.assertEqual(found, (case["rule"], case["field"]))

    def test_live_sandboxes(self):
        verifier, records = Verifier(LIVE["keys"], manifest=LIVE["manifest"]), LIVE["records"]

        def check(case):
            chain = verifier.verify_opening(records[case["opening"]], LIVE["dispatch"])
            known = case["command"]
            received = known and {key: digest(known[key].encode()) for key in ("stdout", "stderr")}
            for name in case["receipts"]:
                chain.add(records[name], known and known["request"], received)
            if case["result"]:
                verifier.verify(records[case["result"]], LIVE["dispatch"])
                chain.end(records[case["result"]])

        self.assertGreater(len(LIVE["cases"]), 30)
        for case in LIVE["cases"]:
            with self.subTest(case["name"]):
                self.assertEqual(verdict(check, case), (case["rule"], case["field"]))

    def test_every_field_must_be_there_with_its_type(self):
        verify, result = Verifier(RESULTS["keys"]).verify, json.loads(json.dumps(RESULTS["result"]))
        for outer in ("", "limits", "landlock", "observed", "cleanup", "usage", "signature"):
            members = result[outer] if outer else result
            for key in list(members):
                expected, kept = ("shape", f"{outer}.{key}".lstrip(".")), members.pop(key)
                self.assertEqual(verdict(verify, result), expected)
                members[key] = 0.5
                self.assertEqual(verdict(verify, result), expected)
                members[key] = kept

    def test_hints(self):
        for case in HINTS["cases"]:
            result = HINTS["result"] | case["result"]
            dispatch = HINTS["dispatch"] | case.get("dispatch", {})
            hints = explain(result, dispatch, HINTS["profile"], case["stderr"])
            self.assertEqual(list(map(str, hints)), case["hints"])

    def test_names(self):
        for case in FILES["names"]:
            self.assertEqual(escape_name(bytes.fromhex(case["hex"])), case["text"])
            self.assertEqual(unescape_name(case["text"]).hex(), case["hex"])

    def test_links(self):
        for case in FILES["links"]:
            self.assertEqual(stays_inside(Path(case["path"]), case["target"]), case["made"], case)

    def test_json_with_two_meanings_is_refused(self):
        for document in (b'{"a": 1, "a": 2}', b"NaN", b"1e999", b"9" * 400, b"[" * 100_000):
            self.assertRaises(ValueError, parse, document)

    def test_keys_read_as_people_save_them(self):
        saved = ("\ufeff# host a\n\n" + RESULTS["keys"]).replace("\n", " \r\n").encode()
        self.assertEqual(verdict(Verifier(saved).verify, RESULTS["result"]), (None, None))
        for pem, cause in (
            ("evidence.pub", "no `-----BEGIN"),
            (RESULTS["keys"][:170], "key 2 is not a whole"),
            (RESULTS["keys"].replace("PUBLIC", "PRIVATE"), "private key"),
        ):
            self.assertRaisesRegex(SetupError, cause, Verifier, pem)

    def test_a_manifest_of_another_version_is_refused(self):
        for version in (2, 0, "1", True, None):
            with self.assertRaisesRegex(SetupError, f"schemaVersion {version!r};"):
                Verifier(RESULTS["keys"], manifest={"schemaVersion": version})
        unversioned = Verifier(RESULTS["keys"], manifest={"profiles": {}})
        self.assertEqual(verdict(unversioned.verify, RESULTS["result"])[0], "manifest")

    def test_an_error_crosses_a_process_pool(self):
        error = pickle.loads(pickle.dumps(EvidenceError("key", "signature.keyId", "untrusted")))
        self.assertEqual((error.rule, str(error)[-9:]), ("key", "untrusted"))
