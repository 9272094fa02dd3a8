"""The text that goes to `python`, and the text that a result prints as."""

import json
import unittest
from pathlib import Path

from sandbox_supervisor import Result
from sandbox_supervisor._spelling import respell

CLIENTS = Path(__file__).resolve().parents[2]
RAW = json.loads((CLIENTS / "vectors/results.json").read_bytes())["result"]


def printed(stdout, stderr=""):
    return str(Result.from_json(RAW | {"stdout": stdout, "stderr": stderr}, []))


class Text(unittest.TestCase):
    def test_a_result_shows_each_stream_that_has_output(self):
        self.assertEqual(printed(""), "exit code 0")
        expected = "exit code 0\nstdout:\n  a\tb\n  hint: c\nstderr:\n  d"
        self.assertEqual(printed("a\tb\r\nhint: c\n", "d"), expected)

    def test_messages_name_this_clients_options(self):
        sent = {"args": {"limits": {"pidsMax": 9}}}
        for wire, ours in (
            ("raise timeoutMs, up to", "raise timeout, up to"),
            ('use onOutputCap "store" or stdoutTo', 'use on_output_cap "store" or stdout_to'),
            ("args.limits.pidsMax: must be", "limits.pids_max: must be"),
            ("raise memoryMaxBytes", "raise the profile's memoryMaxBytes"),
            ("""the profile's timeoutMs, "timeoutMs", /a/stdoutTo""", None),
        ):
            self.assertEqual(respell(wire, sent), ours or wire)

    def test_a_long_stream_shows_its_end(self):
        end = "😀" * 1999 + "!"
        self.assertEqual(printed(end), f"exit code 0\nstdout:\n  {end}")
        self.assertEqual(printed("😀" + end), f"exit code 0\nstdout (its end):\n  {end}")

    def test_output_cannot_steer_a_terminal(self):
        shown = printed("\x1b[2J\r\x00\x7f\x9b\u202e\u061cé").split("\n")[-1]
        self.assertEqual(shown, r"  \x1b[2J\r\x00\x7f\x9b\u202e\u061cé")
