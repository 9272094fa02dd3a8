"""Node and Maven through the proxy: the system's, and the newer ones that conda-forge has."""

from harness import bash, command, exec_argv, host_only, machine, needs, slow
from harness.network import ORIGIN, NetworkScenario, decisions, online

CONDA = machine.TOOLS / "conda"
BOTH = [f"http://{ORIGIN}", f"https://{ORIGIN}"]
REACHED = [(f"{ORIGIN}:80", True, None), (f"{ORIGIN}:443", True, None)]

NODE_CLIENTS = """
const read = (library, ...request) => new Promise((resolve, reject) => library
    .request(...request, (answer) => answer.on("data", (data) => resolve(String(data))))
    .on("error", reject).end());
(async () => {
    const proxy = new URL(process.env.https_proxy);
    for (const url of process.argv.slice(1).map((base) => `${base}/hello.txt`)) {
        const library = require(url.split(":")[0]);
        for (const agent of [undefined, false, new library.Agent({ keepAlive: true })]) {
            process.stdout.write(await read(library, url, { agent }));
        }
        process.stdout.write(await (await fetch(url)).text());
        // As axios asks.
        const headers = { host: new URL(url).host };
        const { protocol, hostname, port } = proxy;
        const request = { protocol, hostname, port, path: url, headers };
        process.stdout.write(await read(require("http"), request));
    }
    const { hostname: host } = new URL(process.argv[1]);
    for (const socket of [require("net").connect(80, host), require("tls").connect(443, host)]) {
        socket.write("GET /hello.txt HTTP/1.0\\r\\n\\r\\n");
        process.stdout.write((await socket.toArray()).join("").split("\\r\\n").pop());
    }
    require("net").connect(80, "unlisted.test").on("error", (error) => console.log(error.code));
})();
"""

POM = """<project><modelVersion>4.0.0</modelVersion>{}</project>"""
PARENT = "<groupId>test</groupId><artifactId>parent</artifactId><version>1</version>"
CHILD = f"<parent>{PARENT}<relativePath/></parent><artifactId>child</artifactId>"
MIRROR = f"<mirror><id>own</id><mirrorOf>*</mirrorOf><url>{BOTH[0]}/maven</url></mirror>"


@host_only
class Runtimes(NetworkScenario):
    def start_with(self, *parts):
        """A daemon with a copy of these parts of conda in /opt, since no home is ever mounted."""
        copy = self.folder()
        command("cp", "-a", "--parents", *parts, copy, cwd=CONDA)
        mounts = self.settings["manifest"]["runtimes"]["host"]["mounts"]
        host = {"mounts": [*mounts, {"source": str(copy), "target": "/opt"}]}
        profile = {"executables": ["/usr/bin", "/opt/bin"]}
        return self.start_on(
            self.host, manifest={"runtimes": {"host": host}}, profiles={"online": profile}
        )

    def assert_node_gets_through(self, supervisor, node):
        result = supervisor.run(online(exec_argv([node, "-e", NODE_CLIENTS, *BOTH])))
        self.assert_ok(result, stdout="hello\n" * 12 + "ERR_PROXY_TUNNEL\n")
        self.assertEqual(decisions(result), [*REACHED, ("unlisted.test:80", False, "not_listed")])

    @needs("/usr/bin/node")
    def test_the_systems_node(self):
        self.assert_node_gets_through(self.supervisor, "node")

    @slow
    @needs(str(CONDA / "bin/node"))
    def test_node_24(self):
        libraries = [each.relative_to(CONDA) for each in CONDA.glob("lib/*.so*")]
        self.assert_node_gets_through(self.start_with("bin/node", *libraries), "/opt/bin/node")

    @slow
    @needs(str(CONDA / "opt/maven"), "/usr/bin/java")
    def test_maven_3_9(self):
        parent = self.host.site / "maven/test/parent/1/parent-1.pom"
        parent.parent.mkdir(parents=True)
        parent.write_text(POM.format(f"{PARENT}<packaging>pom</packaging>"))
        script = f"""cat >pom.xml; echo '<settings><mirrors>{MIRROR}</mirrors></settings>' >own.xml
            sh /opt/opt/maven/bin/mvn -B -gs own.xml validate"""
        tools = ["cat", "sh", "java", "dirname", "uname", "ls", "expr", "tr"]
        sent = online(bash(script, allow=tools, stdin=POM.format(CHILD)))
        result = self.start_with("opt/maven").run(sent)
        self.assert_ok(result)
        self.assertEqual(decisions(result), REACHED[:1])
