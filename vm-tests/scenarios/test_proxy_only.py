"""The link under proxy-only: what it stops, when it is refused, and that it leaves nothing."""

import errno
import json
import signal
import socket
import threading
from contextlib import suppress

from harness import NO_POOL, command, exec_argv, guest_only, host_only, needs, python, wait_for
from harness.network import (
    ORIGIN,
    ORIGIN_ADDRESS,
    PROXY_PORT,
    NetworkScenario,
    decisions,
    entered,
    online,
)

DNS_QUERY = "0001010000010000000000000164047465737400" + "00010001"

# Waits for each file /tmp/1, /tmp/2... and tries what it lists, all at once. A socket that is tied
# to the link needs no route, so only the rules stop it. It serves port 9000 for its neighbour.
PROBER = f"""
import concurrent.futures, errno, itertools, json, os, socket, time

def attempt(probe, patience):
    kind, host, port = probe
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM) as s:
        s.settimeout(patience)
        s.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        try:
            s.connect((host, port))
            if kind == "udp":
                s.send(bytes.fromhex("{DNS_QUERY}"))
                s.recv(512)
            return "through"
        except OSError as error:
            unanswered = error.errno in (None, errno.EHOSTUNREACH)
            return "silence" if unanswered else errno.errorcode[error.errno]

server = socket.create_server(("", 9000))
open("/tmp/0.out", "w").write("{{}}")
for turn in itertools.count(1):
    while not os.path.exists(f"/tmp/{{turn}}"):
        time.sleep(0.02)
    probes, patience = json.load(open(f"/tmp/{{turn}}"))
    if not probes:
        break
    with concurrent.futures.ThreadPoolExecutor(len(probes)) as pool:
        seen = dict(zip(probes, pool.map(attempt, probes.values(), itertools.repeat(patience))))
    open("/tmp/next", "w").write(json.dumps(seen))
    os.rename("/tmp/next", f"/tmp/{{turn}}.out")
"""


def hello():
    return online(exec_argv(["curl", "-fsS", f"http://{ORIGIN}/hello.txt"]))


class Prober:
    """A running sandbox that tries what it is told, and its two ends of the link."""

    def __init__(self, supervisor, host):
        dispatch = online(python(PROBER))
        others = {process.pid for process in supervisor.footprint.processes() if is_prober(process)}
        self.result, self.turn = supervisor.submit(dispatch), 0
        processes = supervisor.footprint.processes
        (process,) = wait_for(
            lambda: [each for each in processes() if is_prober(each) and each.pid not in others],
            "the prober to start",
        )
        self.tmp, pid = supervisor.workspace(process) / "tmp", process.pid
        self.await_file("0.out")
        self.namespace = f"/proc/{pid}/ns/net"
        (link,) = json.loads(self.run("ip", "-json", "address", "show", "eth0"))
        (self.address,) = (each["local"] for each in link["addr_info"])
        links = json.loads(host.run("ip", "-json", "address"))
        (peer,) = (each for each in links if each["ifindex"] == link["link_index"])
        self.link, self.host_address = peer["ifname"], peer["addr_info"][0]["local"]

    def run(self, *argv):
        with entered(self.namespace):
            return command(*argv).stdout

    def await_file(self, name):
        wait_for(lambda: (self.tmp / name).exists() or self.result.done(), "the prober")
        assert not self.result.done(), self.result.result()

    def tell(self, probes, patience):
        self.turn += 1
        (self.tmp / "order").write_text(json.dumps([probes, patience]))
        (self.tmp / "order").rename(self.tmp / str(self.turn))

    def attempt(self, probes, patience=60):
        self.tell(probes, patience)
        self.await_file(f"{self.turn}.out")
        return json.loads((self.tmp / f"{self.turn}.out").read_text())

    def end(self):
        self.tell({}, 0)
        return self.result.result()


def is_prober(process):
    return process.name.startswith("python3")  # a wrapper starts python3.N


def echo_udp(address):
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(address)

    def serve():
        with suppress(OSError):
            while True:
                server.sendto(*server.recvfrom(512))

    threading.Thread(target=serve, daemon=True).start()
    return server


class Walls(NetworkScenario):
    def surroundings(self, host, inside, neighbour):
        """Decoys, and all else that the probes would need if there were no rules."""
        host.serve("0.0.0.0", 8000, id)
        with entered(host.namespace):
            self.addCleanup(echo_udp((inside.host_address, 7)).close)
        host.run("tee", "/proc/sys/net/ipv4/ip_forward", stdin="1")
        host.run("ip", "address", "add", "fe80::1/64", "dev", inside.link, "nodad")
        inside.run("ip", "address", "add", "fe80::2/64", "dev", "eth0", "nodad")
        with entered(host.namespace):
            self.addCleanup(socket.create_server(("::", 8001), family=socket.AF_INET6).close)
        for each in (inside, neighbour):
            each.run("ip", "route", "add", "default", "via", each.host_address)
        return {
            "the origin": ("tcp", ORIGIN_ADDRESS, 80),
            "UDP": ("udp", inside.host_address, 7),
            "DNS": ("udp", inside.host_address, 53),
            "IPv6 link-local": ("tcp", "fe80::1", 8001),
            "another port": ("tcp", inside.host_address, 8000),
            "another lease's proxy port": ("tcp", neighbour.host_address, PROXY_PORT),
            "another sandbox": ("tcp", neighbour.address, 9000),
        }

    def lift_host_rules(self, host, prober):
        """Only the daemon can change its table, but the rules go by the link's name."""
        lines = [
            f"link set {prober.link} down",
            f"link set {prober.link} name bare{prober.link[-4:]}",
        ]
        lines += [f"link set bare{prober.link[-4:]} up"]
        lines += [f"address replace fe80::1/64 dev bare{prober.link[-4:]} nodad"]
        host.run("ip", "-batch", "-", stdin="\n".join(lines) + "\n")

    def test_each_end_alone_stops_all_but_the_proxy(self):
        host = self.own_host()
        supervisor = self.start_on(host)
        inside, neighbour = Prober(supervisor, host), Prober(supervisor, host)
        probes = self.surroundings(host, inside, neighbour)
        proxy = {"proxy": ("tcp", inside.host_address, PROXY_PORT)}
        refused = {k: "EPERM" if v[0] == "udp" else "ECONNREFUSED" for k, v in probes.items()}
        self.assertEqual(inside.attempt(probes), refused)

        # The host's rules alone, which a flush does not remove.
        sandbox_rules = inside.run("nft", "list", "ruleset")
        for each in (inside, neighbour):
            each.run("nft", "flush", "ruleset")
        host.run("nft", "flush", "ruleset")
        self.assertEqual(inside.attempt(probes, patience=1), dict.fromkeys(probes, "silence"))
        self.assertEqual(inside.attempt(proxy), {"proxy": "through"})

        # No rules. The other lease's listener is tied to its link, so a decoy stands in for it.
        for each in (inside, neighbour):
            self.lift_host_rules(host, each)
        with entered(host.namespace), socket.socket() as decoy:
            decoy.setsockopt(
                socket.SOL_SOCKET, socket.SO_BINDTODEVICE, f"bare{inside.link[-4:]}".encode()
            )
            decoy.bind((neighbour.host_address, PROXY_PORT))
            decoy.listen()
            self.assertEqual(inside.attempt(probes), dict.fromkeys(probes, "through"))

        # The sandbox's rules alone.
        (rules := self.folder() / "rules").write_text(sandbox_rules)
        inside.run("nft", "--file", rules)
        self.assertEqual(inside.attempt(probes), refused)
        for each in (inside, neighbour):
            self.assert_ok(each.end(), egress=[])
        self.assertEqual(host.leftovers(), [])

    @guest_only
    def test_a_decoy_at_a_metadata_address(self):
        host, address = self.own_host(), "169.254.169.254"
        host.run("ip", "address", "add", address, "dev", "lo")
        decoy = host.serve(address, 80, host.http.handler)
        host.resolver.names[f"metadata.{ORIGIN}"] = [address]
        spellings = [address, "2852039166", f"[::ffff:{address}]", f"metadata.{ORIGIN}"]
        profile = {"egress": [f"{s}:80" for s in spellings], "privateRanges": ["0.0.0.0/0"]}
        supervisor = self.start_on(host, profiles={"online": profile})
        result = supervisor.run(
            online(exec_argv(["curl", "-sS", *(f"http://{s}/" for s in spellings)]))
        )
        self.assertEqual(result["stdout"].count("(metadata_address)"), len(spellings), result)

        inside, probe = Prober(supervisor, host), {"metadata": ("tcp", address, 80)}
        self.assertEqual(inside.attempt(probe), {"metadata": "ECONNREFUSED"})
        inside.run("nft", "flush", "ruleset")
        self.assertEqual(inside.attempt(probe, patience=1), {"metadata": "silence"})
        self.assertEqual(decoy.connections, 0)
        self.lift_host_rules(host, inside)
        self.assertEqual(inside.attempt(probe), {"metadata": "through"})
        self.assert_ok(inside.end())

    @host_only
    def test_the_proxys_death_opens_nothing_and_loses_no_decision(self):
        host, arrived = self.own_host(), threading.Event()

        def never_answer(stream):
            arrived.set()
            while stream.recv(4096):
                pass

        host.serve(ORIGIN_ADDRESS, 81, never_answer)
        supervisor = self.start_on(
            host, profiles={"online": {"egress": [f"{ORIGIN}:80", f"{ORIGIN}:81"]}}
        )
        urls = ["http://unlisted.test/", f"http://{ORIGIN}:81/", f"http://{ORIGIN}/hello.txt"]
        script = f"""import os, time, urllib.request
for url in {urls}:
    try: print(urllib.request.urlopen(url).read())
    except OSError as error: print(getattr(error, "code", "cut"))
open("/tmp/done", "w")
while not os.path.exists("/tmp/end"): time.sleep(0.02)"""
        dispatch = online(python(script))
        running = supervisor.submit(dispatch)
        wait_for(arrived.is_set, "the second request")
        tmp = supervisor.workspace(supervisor.wait_for_program("python3")) / "tmp"
        host.proxy.signal(signal.SIGKILL)
        wait_for((tmp / "done").exists, "the third request")
        with entered(host.namespace), self.assertRaises(OSError) as taken:
            socket.create_server(("0.0.0.0", PROXY_PORT)).close()
        self.assertEqual(taken.exception.errno, errno.EADDRINUSE)
        (tmp / "end").touch()
        self.assert_ok(result := running.result(), stdout="403\ncut\ncut\n")
        self.assertEqual(decisions(result)[0], ("unlisted.test:80", False, "not_listed"))
        self.assertEqual(decisions(result)[-1], ("*:0", False, "proxy_lost"))
        self.assertEqual((host.http.connections, host.leftovers()), (0, []))


class Leases(NetworkScenario):
    def test_thirty_two_at_once(self):
        everyone = threading.Barrier(32)

        def answer_together(stream):
            stream.recv(4096)
            everyone.wait(240)
            stream.sendall(b"HTTP/1.0 200 OK\r\n\r\n")

        self.host.serve(ORIGIN_ADDRESS, 81, answer_together)
        request = f"GET http://{ORIGIN}:81/ HTTP/1.0"
        script = f"""address=${{http_proxy#http://}}; exec 3<>/dev/tcp/${{address/://}}
            printf '{request}\\r\\n\\r\\n' >&3; read -r line <&3; echo "${{line%?}}" """
        supervisor = self.start_on(
            self.host, profiles={"online": {"egress": [f"{ORIGIN}:81"]}}, **self.changes
        )
        running = [
            supervisor.submit(online(exec_argv(["bash", "-c", script])), None) for _ in range(32)
        ]
        results = [each.result() for each in running]
        for result in results:
            self.assert_ok(result, stdout="HTTP/1.0 200 OK\n")
        for key in ("lease", "hostIp", "sandboxIp"):
            self.assertEqual(len({result["proxy"][key] for result in results}), 32)
        supervisor.assert_nothing_remains()

    def test_a_restart_sweeps_a_link_that_outlived_its_daemon(self):
        supervisor = self.start_on(self.host, config=NO_POOL)
        supervisor.submit(online(exec_argv(["sleep", "600"])))
        # A veth pair lasts while anything holds its namespace.
        with open(f"/proc/{supervisor.wait_for_program('sleep').pid}/ns/net"):
            supervisor.stop(signal.SIGKILL)
            self.assertNotEqual(self.host.leftovers(), [])
            supervisor.start().health()
            self.assertEqual(self.host.leftovers(), [])
        self.assert_ok(supervisor.run(hello()), stdout="hello\n")


class Unavailable(NetworkScenario):
    changes = {"config": {"network": {"leasePool": "169.254.128.0/30"}}}

    def assert_unavailable(self, supervisor, why):
        result = supervisor.run(online(exec_argv(["echo", "ran"])))
        self.assert_result(
            result,
            status="denied",
            reason="proxy_only_unavailable",
            effectiveNetwork=None,
            proxy=None,
            exitCode=None,
            stdoutBytes=0,
        )
        self.assertIn(why, result["message"])
        self.assert_cleaned_up(result)
        report = supervisor.health()
        self.assertEqual(report["proxyOnly"], "NO_GO")
        self.assertEqual(report["status"], "NO_GO" if supervisor.development else "GO")
        self.assert_ok(supervisor.run(exec_argv(["true"])))

    def assert_available(self):
        return self.run_ok(hello(), stdout="hello\n")

    @host_only
    def test_no_endpoint(self):
        supervisor = self.start_on(self.host, config={"network": None})
        self.assert_unavailable(supervisor, "network.proxyEndpoint")

    def test_no_proxy(self):
        self.host.proxy.close()
        self.assert_unavailable(self.supervisor, "does not answer")
        self.host.start_proxy()
        self.assert_available()

    @needs("setpriv")
    def test_no_capability(self):
        if self.supervisor.development:
            without = {"wrapper": ["setpriv", "--bounding-set=-net_admin"]}
        else:
            without = {"unit": ["CapabilityBoundingSet=~CAP_NET_ADMIN"]}
        self.assert_unavailable(self.start_on(self.host, **without), "CAP_NET_ADMIN")

    def test_an_empty_pool(self):
        holder = online(exec_argv(["sleep", "600"]))
        running = self.supervisor.submit(holder)
        self.supervisor.wait_for_program("sleep")
        self.assert_unavailable(self.supervisor, "no lease")
        self.supervisor.cancel(holder)
        self.assert_result(running.result(), status="cancelled")
        self.assert_available()

    @host_only
    def test_an_address_or_a_route_in_the_pool(self):
        for kind, what in (
            ("address", "169.254.128.2/32 dev lo"),
            ("route", "blackhole 169.254.0.0/16"),
        ):
            self.host.run("ip", kind, "add", *what.split())
            self.assert_unavailable(self.supervisor, f"the host's {kind} 169.254.")
            self.host.run("ip", kind, "del", *what.split())
            self.assert_available()

    @host_only
    def test_a_table_with_the_leases_name_is_left_alone(self):
        holder = online(exec_argv(["sleep", "600"]))
        running = self.supervisor.submit(holder)
        self.supervisor.wait_for_program("sleep")
        table = self.host.run("nft", "list", "tables").split()
        self.supervisor.cancel(holder)
        running.result()
        self.host.run("nft", "add", *table)
        self.assert_unavailable(self.supervisor, "exists already")
        self.host.run("nft", "delete", *table)
        self.assert_available()

    @host_only
    def test_a_firewall_that_keeps_the_proxy_out(self):
        chain = "chain input { type filter hook input priority 0; iif != lo reject; };"
        self.host.run("nft", f"table inet firewall {{ {chain} }}")
        self.assert_unavailable(self.supervisor, "firewall")
        self.host.run("nft", "delete table inet firewall")
        self.assert_available()
        self.assertEqual(self.supervisor.health()["proxyOnly"], "GO")
