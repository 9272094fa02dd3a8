"""The flake's command needs no module, no /usr and no root."""

RUN = "sandbox-supervisor run --development --no-stdin --timeout 300"

machine.wait_for_unit("multi-user.target")
machine.fail("test -e /usr/bin/python3 -o -e /etc/sandbox-supervisor")

for user in ("visitor", "root"):
    with subtest(f"{user} runs Python in a private daemon"):
        version = machine.succeed(f"runuser -u {user} -- {RUN} -- python3 -V")
        assert version.startswith("Python 3."), version
