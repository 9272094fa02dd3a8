"""Watches a ten-minute job through a gateway, and cancels it once it has seen enough."""

import argparse
import time
from pathlib import Path

from sandbox_supervisor import Client

JOB = """
import time
for step in range(1, 601):
    print(f"step {step} of 600")
    time.sleep(1)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:7400")
    parser.add_argument("--token-file", type=Path, required=True)
    parser.add_argument("--public-key", type=Path, required=True)
    parser.add_argument("--org", required=True)
    parser.add_argument("--steps", type=int, default=3, help="how many to wait for")
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()

    sandbox = Client(
        url=options.url,
        token=options.token_file.read_text(),
        org=options.org,
        trusted_keys=options.public_key.read_text(),
        development=options.development,
    )
    started, steps = time.monotonic(), 0
    with sandbox, sandbox.stream(["python3", "-c", JOB], timeout=600, check=False) as job:
        for chunk in job:
            print(chunk.text, end="", flush=True)
            steps += chunk.data.count(b"\n")
            if steps >= options.steps:
                job.cancel()
        # The loop has ended, so the result has verified, and with it every line above.
        print(f"{job.result().status} after {time.monotonic() - started:.1f} s")


if __name__ == "__main__":
    main()
