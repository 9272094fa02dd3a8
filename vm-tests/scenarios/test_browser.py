"""`browser_action` with the real Chromium, against pages that the scenario serves."""

import json
import struct

from harness import deadline, dispatch, host_only, needs, slow_in_guest
from harness.network import EGRESS, ORIGIN, ORIGIN_ADDRESS, NetworkScenario, decisions

BROWSER = "/usr/bin/chromium"
PAGES = {
    "greeter.html": """<!doctype html><meta charset="utf-8"><title>Greeter</title>
        <body style="font: 24px sans-serif"><h1>Greeter</h1><script>
        document.body.insertAdjacentHTML("beforeend",
            '<input id="name"> <button id="greet">Greet</button>');
        greet.onclick = async (event) => {
            const body = document.getElementById("name").value;
            const echoed = await (await fetch("/echo", {method: "POST", body})).json();
            const outside = await fetch("//unlisted.test/").then(() => "read", () => "refused");
            const answer = Object.assign(document.createElement("p"), {id: "answer"});
            answer.innerText = `Hello, ${echoed.body}! ${event.isTrusted} ${outside}`;
            document.body.append(answer);
        };</script>""",
    "form.html": """<!doctype html><meta charset="utf-8">
        <form action="/echo"><input name="q" value="a"></form>
        <button id="ask" onclick="this.innerText = confirm('Sure?')">Ask</button>
        <p hidden id="hidden">x</p><div style="height: 3000px"></div>
        <a href="/hello.txt">Far below</a>""",
    "keys.html": """<!doctype html><meta charset="utf-8"><input><p style="height: 9000px"><script>
        onkeydown = (key) => document.querySelector("p").append(
            `${key.keyCode}:${key.code}${key.shiftKey ? "+" : ""} `);</script>""",
    "long.html": '<!doctype html><meta charset="utf-8"><p>' + '"ü" ' * 20_000,
}


def answering(status, header, body):
    def serve(stream):
        stream.recv(1 << 16)
        head = f"HTTP/1.1 {status}\r\n{header}\r\nContent-Type: text/html\r\nConnection: close"
        stream.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    return serve


def step(action, **fields):
    return {"action": action, **fields}


def goto(page):
    return step("goto", url=f"http://{ORIGIN}/{page}")


def browse(*steps, **fields):
    fields = {"allow": [BROWSER], "network": "proxy-only", **fields}
    return dispatch("browser_action", steps=list(steps), **fields)


@needs(BROWSER)
class BrowserScenario(NetworkScenario):
    changes = {"profiles": {"browser": {"egress": [*EGRESS, f"{ORIGIN}:81", f"{ORIGIN}:82"]}}}

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        for name, text in PAGES.items():
            (cls.host.site / name).write_text(text)


class Journey(BrowserScenario):
    @slow_in_guest
    @deadline(700)
    def test_a_page_that_needs_javascript(self):
        self.host.resolver.names["unlisted.test"] = [ORIGIN_ADDRESS]
        journey = browse(
            goto("greeter.html"),
            step("type", selector="#name", text='Zoë "<b>"'),
            step("click", selector="#greet"),
            step("waitFor", selector="#answer"),
            step("text", selector="#answer"),
            step("screenshot", path="shots/page.png"),
            step("pdf", path="page.pdf"),
            timeoutMs=600_000,
        )
        result = self.run_ok(journey, effectiveNetwork="proxy-only", stdout="", stderr="")
        steps = result["payload"]["steps"]
        self.assertEqual([each["ok"] for each in steps], [True] * 7)
        self.assert_result(steps[0], action="goto", title="Greeter", status=200)
        self.assertEqual(steps[4]["text"], 'Hello, Zoë "<b>"! true refused')
        # Nothing of Chromium's own is among them.
        self.assertEqual(
            decisions(result),
            [(f"{ORIGIN}:80", True, None), ("unlisted.test:80", False, "not_listed")],
        )
        self.assertEqual([a["path"] for a in result["artifacts"]], ["page.pdf", "shots/page.png"])
        picture = self.supervisor.download(journey["runId"], "shots/page.png")
        self.assertEqual(struct.unpack_from("!4s12xII", picture), (b"\x89PNG", 1280, 800))
        document = self.supervisor.download(journey["runId"], "page.pdf")
        # A font is embedded only if text was drawn with it.
        self.assertRegex(document, rb"(?s)^%PDF-.*/FontFile")


@host_only
class Steps(BrowserScenario):
    def assert_failed(self, result, index, why):
        self.assert_result(result, status="error", reason="step_failed")
        *earlier, last = result["payload"]["steps"]
        self.assertEqual([each["ok"] for each in (*earlier, last)], [True] * index + [False])
        self.assertIn(why, last["error"])
        self.assertIn(f"steps[{index}] ({last['action']})", result["message"])

    def test_forms_links_and_dialogs(self):
        result = self.run_ok(
            browse(
                goto("form.html"),
                step("click", selector="#ask"),
                step("text", selector="#ask"),
                step("click", selector="a"),
                step("text"),
                goto("form.html"),
                step("type", selector="input", text="b c\n"),
                step("text"),
                goto("missing.html"),
            )
        )
        steps = result["payload"]["steps"]
        self.assertEqual((steps[2]["text"], steps[4]["text"].strip()), ("true", "hello"))
        self.assertIn("GET /echo?q=ab+c ", steps[7]["text"])
        self.assertEqual(steps[8]["status"], 404)

    def test_a_page_without_scripts_and_one_that_asks_for_a_password(self):
        page = f'<input type="checkbox"><input id="q"><a href="//{ORIGIN}:82/">On</a>'
        self.host.serve(
            ORIGIN_ADDRESS, 81, answering("200 OK", "Content-Security-Policy: sandbox", page)
        )
        self.host.serve(
            ORIGIN_ADDRESS, 82, answering("401 No", 'WWW-Authenticate: Basic realm="r"', "Who?")
        )
        result = self.run_ok(
            browse(
                step("goto", url=f"http://{ORIGIN}:81/"),
                step("click", selector="input"),
                step("waitFor", selector=":checked"),
                step("type", selector="#q", text="typed"),
                step("text", selector="#q"),
                step("click", selector="a"),
                step("text"),
                step("goto", url=f"http://{ORIGIN}:82/again"),
                step("text"),
                timeoutMs=60_000,
            )
        )
        steps = result["payload"]["steps"]
        self.assertEqual(
            [each["text"] for each in steps if "text" in each], ["typed", "Who?", "Who?"]
        )
        self.assertEqual(steps[7]["status"], 401)

    def test_keys_have_their_codes_and_a_screenshot_fits_a_model(self):
        typing = browse(
            goto("keys.html"),
            step("type", selector="input", text="aZ 1!.\n"),
            step("text", selector="p"),
            step("text", selector="input"),
            step("screenshot", path="high.png"),
        )
        steps = self.run_ok(typing)["payload"]["steps"]
        keys = "65:KeyA 90:KeyZ+ 32:Space 49:Digit1 49:Digit1+ 190:Period 13:Enter"
        self.assertEqual((steps[2]["text"].strip(), steps[3]["text"]), (keys, "aZ 1!."))
        picture = self.supervisor.download(typing["runId"], "high.png")
        self.assertEqual(struct.unpack_from("!16xII", picture), (1280, 8000))

    def test_a_failed_step_names_itself_and_keeps_the_earlier_results(self):
        failing = browse(
            goto("greeter.html"),
            step("text", selector="h1"),
            step("screenshot", path="before.png"),
            step("click", selector="#absent"),
            step("pdf", path="never.pdf"),
        )
        result = self.supervisor.run(failing)
        self.assert_failed(result, 3, "no element matches")
        self.assertEqual(result["payload"]["steps"][1]["text"], "Greeter")
        self.assertEqual([each["path"] for each in result["artifacts"]], ["before.png"])

    def test_a_selector_stays_text(self):
        result = self.supervisor.run(browse(step("click", selector='"); alert(`')))
        self.assert_failed(result, 0, "not valid CSS")

    def test_goto_an_unlisted_host(self):
        for url, port, why in (("http", 80, "not_listed"), ("https", 443, "unlisted.test:443")):
            result = self.supervisor.run(browse(step("goto", url=f"{url}://unlisted.test/")))
            self.assert_failed(result, 0, "")
            self.assertIn(why, result["message"])
            self.assertEqual(decisions(result), [(f"unlisted.test:{port}", False, "not_listed")])

    def test_certificates_are_checked(self):
        result = self.supervisor.run(browse(step("goto", url=f"https://{ORIGIN}/hello.txt")))
        self.assert_failed(result, 0, "ERR_CERT_AUTHORITY_INVALID")
        self.assertEqual(decisions(result), [(f"{ORIGIN}:443", True, None)])

    def test_a_policy_of_the_hosts_adds_an_authority(self):
        etc = self.folder()
        (etc / "policies/managed").mkdir(parents=True)
        authority = "".join(self.host.certificate.read_text().splitlines()[1:-1])
        (etc / "policies/managed/ca.json").write_text(json.dumps({"CACertificates": [authority]}))
        script = 'mount --bind "$0" /etc/chromium && exec "$@"'
        wrapper = ["unshare", "--mount", "sh", "-c", script, etc]
        supervisor = self.start_on(self.host, wrapper=wrapper, **self.changes)
        result = supervisor.run(
            browse(step("goto", url=f"https://{ORIGIN}/hello.txt"), step("text"))
        )
        self.assert_ok(result)
        self.assertEqual(result["payload"]["steps"][1]["text"].strip(), "hello")
        self.assertEqual(decisions(result), [(f"{ORIGIN}:443", True, None)])

    def test_long_text_is_cut_to_fit(self):
        result = self.run_ok(browse(goto("long.html"), step("text"), stdioMaxBytes=8192))
        read = result["payload"]["steps"][1]
        self.assertTrue(read["truncated"])
        self.assertTrue(('"ü" ' * 20_000).startswith(read["text"]) and len(read["text"]) > 2000)

    def test_goto_takes_only_http_and_https(self):
        for url in ("file:///etc/passwd", "javascript:1", "chrome://gpu", "data:,x", ORIGIN):
            answer = self.supervisor.post(browse(step("goto", url=url)))
            self.assert_refused(answer, 400, "invalid_request", "args.steps[0].url")

    def test_it_needs_proxy_only_and_the_browser_listed(self):
        for changes, reason in (
            ({"network": "off"}, "network_not_permitted"),
            ({"allow": []}, "executable_not_allowed"),
        ):
            result = self.supervisor.run(browse(goto("greeter.html"), **changes))
            self.assert_result(result, status="denied", reason=reason)
