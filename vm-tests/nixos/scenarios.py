"""The scenarios that the QEMU guest runs."""

machine.wait_for_unit("multi-user.target")
machine.succeed("run-scenarios >&2", timeout=7000)
