"""Runs a Java and a Node program that each count primes on eight threads."""

import argparse
from pathlib import Path

from sandbox_supervisor import Client


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", help="for both, in place of `java` and `node`")
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()

    with Client(development=options.development) as sandbox:
        for runtime, source in (("java", "Primes.java"), ("node", "primes.mjs")):
            sandbox.files.upload(Path(__file__).with_name(source))
            result = sandbox.run(
                [runtime, f"/workspace/input/{source}"],
                profile=options.profile or runtime,
                inputs=[source],
                timeout=600,
            )
            if result.exit_code != 0:
                raise SystemExit(f"{result.stdout}{result.stderr}{result}")
            print(f"{runtime}: {result.stdout}", end="")
        sandbox.delete_run()


if __name__ == "__main__":
    main()
