"""The report and the pages in headless Chromium. SCREENSHOTS names a folder to keep pictures of them in."""

import contextlib
import os
import re
import shutil
import sys

from harness import AGENT, TOOLS, TRAINMETER, Case, python, stepping, tier, wait_for
from standin import gpus

sys.path.extend(str(path) for path in TOOLS.glob("readers/lib/*/site-packages"))
try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    sync_playwright = None

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
]
MARKUP = "<img src=x onerror=alert(1)></pre></title><script>alert(2)</script>"
TRAINING = """
    import json, math, os, time
    with open(os.environ["TRAINMETER_EVENTS"], "a", buffering=1) as events:
        time.sleep(1)
        due = time.time()
        for step in range(1, 121):
            due += 0.06 * (1 + 2 * math.exp(-step / 3) + 0.02 * math.sin(step * step)) + 0.7 * (step % 30 == 29)
            time.sleep(max(0, due - time.time()))
            print(json.dumps({"step": step, "time": due, "tokens": 262144, "loss": 9 / math.sqrt(step)}), file=events)
            print(f"step {step}: loss {9 / math.sqrt(step):.3f}")
"""


@tier("browser", CHROMIUM and sync_playwright, "chromium, and playwright from pip")
class Pages(Case):
    def setUp(self):
        super().setUp()
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=CHROMIUM, args=QUIET)
        stack.callback(browser.close)
        self.page, self.requests, self.troubles = browser.new_page(viewport={"width": 1120, "height": 800}), [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", self.troubles.append)
        self.page.on("dialog", self.troubles.append)
        self.page.on(
            "console", lambda message: "Content Security" in message.text and self.troubles.append(message.text)
        )
        expect.set_options(timeout=60_000)

    def look(self, name):
        """In both themes and on a phone, nothing is wider than the page and no text has become an element."""
        backgrounds = set()
        for theme, width in [("light", 400), ("dark", 1120), ("light", 1120)]:
            self.page.emulate_media(color_scheme=theme)
            self.page.set_viewport_size({"width": width, "height": 800})
            self.assertLessEqual(self.page.evaluate("document.documentElement.scrollWidth"), width, name)
            backgrounds.add(self.page.evaluate("getComputedStyle(document.body).backgroundColor"))
            if folder := os.environ.get("SCREENSHOTS"):
                self.page.screenshot(path=f"{folder}/{name}-{theme}-{width}.png", full_page=True)
        self.assertEqual((len(backgrounds), self.troubles, self.page.locator("img, main script").count()), (2, [], 0))

    def open_report(self, run="it"):
        report = self.store / run / "result/report.html"
        self.page.goto(report.as_uri())
        self.assertEqual(self.requests[-1:], [report.as_uri()])
        self.assertEqual(self.trainmeter("report", run).stdout, report.read_bytes())

    def test_a_report_with_no_gpu_and_markup_everywhere(self):
        job = ["sh", "-c", 'echo "$0"; echo "{\\"$0\\": \\"$0\\"}" > m.json; "$@"; exit 3', MARKUP, *stepping(50)]
        self.trainmeter(
            "run",
            "--run-id",
            "it",
            "--name",
            MARKUP,
            "--label",
            f"a={MARKUP}",
            "--result-file",
            "m.json",
            "--",
            *job,
            env={"TRAINMETER_NODE": MARKUP},
            code=3,
        )
        self.open_report()
        self.assertEqual(self.page.title(), "it · trainmeter")
        for place in ("h1", ".label", "#metrics", "#environment", "#output pre"):
            self.assertIn(MARKUP, self.page.inner_text(place))
        self.assertRegex(self.page.inner_text("main"), r"(?s)failed.*exit code 3.*100.0 steps/s.*GPUs\s+None: ")
        self.look("no-gpu")

    def test_a_report_with_one_gpu_marks_warm_up_and_stalls_on_one_time_axis(self):
        self.measure(python(TRAINING), "--interval", "200ms", env=gpus("healthy=1 gpus=1"))
        self.open_report()
        self.assertEqual(
            [self.page.locator(f"#throughput [fill='{mark}']").count() for mark in ("#000101", "#000102")], [1, 4]
        )
        self.assertIn("every 30 steps", self.page.inner_text("#findings"))
        stalls = self.page.locator(".chart").evaluate_all(
            "charts => charts.map(c => c.querySelector('[fill=\"#000102\"]').getAttribute('x'))"
        )
        self.assertEqual((len(stalls), len(set(stalls))), (7, 1))
        self.look("one-gpu")

    def test_one_bad_gpu_among_512_is_on_the_first_screen_and_in_the_map(self):
        _, url = self.collector()
        agents = []
        for node in reversed(range(64)):
            env = {
                **gpus(f"healthy=1 gpus=8 node={node}" + " slow=5" * (node == 41)),
                "TRAINMETER_NODE": f"node-{node:02}",
            }
            flags = [
                "--collector",
                url,
                "--run-id",
                "it",
                "--name",
                "llama-8b",
                "--rank",
                str(node),
                "--flush-timeout",
                "60s",
                "--quiet",
            ]
            job = ["--", "sleep", "600"] if node else ["--lead", "--flops-per-token", "5e10", "--", *python(TRAINING)]
            agents.append(self.start(AGENT, "run", *flags, *job, env=env))
            if node == 1:
                wait_for(
                    lambda: (self.store / "it/result/result.json").exists() and len(self.result()["gpus"]) == 504,
                    "the workers",
                )
        self.finish(agents[-1])
        for agent in agents[:-1]:
            agent.terminate()
        for agent in agents[:-1]:
            agent.wait()
        self.trainmeter("rebuild", "it")
        self.page.goto((self.store / "it/result/report.html").as_uri())
        first = self.page.locator(".finding").first
        self.assertRegex(first.inner_text(), "slow_gpu .* on node-41 ran at 1,290 MHz")
        self.assertLess(first.bounding_box()["y"], 400)
        clocks = self.page.locator(".map").first
        self.assertEqual(
            (clocks.locator("i").count(), clocks.locator("i:not(.s0)").get_attribute("title")),
            (512, "node-41 GPU 5: 1,290"),
        )
        self.look("512-gpus")

    def test_logging_in_filtering_a_live_page_the_trend_a_comparison_and_a_download(self):
        (self.folder / "tokens").write_text("token-of-team-a a\ntoken-of-team-b b\n")
        collector, url = self.collector("--http", "127.0.0.1:0", "--token-file", "tokens", "--lease", "8s")
        site, page = self.http_url(collector), self.page
        for team in "ab":
            (self.folder / team).write_text(f"token-of-team-{team}")
        run = ["run", "--collector", url, "--name", MARKUP, "--token-file"]
        for name, team, step_s in [("first", "a", 0.01), ("second", "a", 0.02), ("hidden", "b", 0.01)]:
            self.trainmeter(*run, team, "--run-id", name, "--label", f"pace={step_s}", "--", *stepping(40, step_s))
        live = self.start(
            TRAINMETER, *run, "a", "--run-id", "third", "--", *stepping(100_000, 0.05), env=gpus("healthy=1")
        )

        page.goto(f"{site}/?sort=-throughput")
        self.look("login")
        for token in ("wrong", "token-of-team-a"):
            self.assertNotIn("first", page.content())
            page.get_by_label("Token").fill(token)
            page.get_by_role("button").click()
        expect(page.locator("td:first-child a")).to_have_text(["first", "second", "third"])
        self.assertEqual(page.evaluate("document.cookie"), "")
        self.look("runs")
        page.get_by_label("Search").fill("pace=0.02")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("td:first-child a")).to_have_text(["second"])
        page.get_by_role("link", name="second").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="result/result.json").click()
        self.assertEqual(download.value.path().read_bytes(), self.stored("second/result/result.json"))
        page.get_by_role("link", name="Trend").click()
        expect(page.locator(".chart circle")).to_have_count(2)
        self.look("trend")
        page.goto(f"{site}/compare?baseline=first&candidate=second")
        self.assertRegex(page.inner_text("main"), "(?s)REGRESSION.*-50.0%")
        self.look("compare")
        for path in ("/runs/hidden", "/compare?baseline=first&candidate=hidden"):
            page.goto(site + path)
            self.assertIn("there is no run hidden", page.inner_text("main"))

        page.goto(f"{site}/runs/third")
        page.get_by_text("Every rate").click()
        steps = page.locator(".tile", has_text="Steps").nth(1).locator("strong")
        expect(steps).not_to_have_text(steps.inner_text())
        self.assertIsNotNone(page.locator("#rates").get_attribute("open"))
        self.look("live")
        live.terminate()
        expect(page.locator(".badge")).to_have_text("failed")
        page.get_by_role("button", name="Log out").click()
        self.assertEqual(page.goto(f"{site}/runs/third").status, 401)

    def test_serve_on_a_store_only_reads_and_only_under_its_own_name(self):
        self.measure(stepping(30))
        server = self.start(TRAINMETER, "serve", "--listen", "127.0.0.1:0")
        site = re.search(r"http\S+", server.stderr.readline().decode())[0]
        self.page.goto(site)
        self.page.get_by_role("link", name="it", exact=True).click()
        self.assertIn("100.0 steps/s", self.page.inner_text(".tiles"))
        request = self.page.request
        self.assertEqual(request.get(f"{site}/api/v1/runs", headers={"host": "other.test"}).status, 403)
        self.assertEqual(request.put(f"{site}/api/v1/runs/it/attachments/a.json", data="{}").status, 404)
        self.assertEqual(request.get(f"{site}/api/v1/runs/it/files/..%2Freport.csv").status, 404)
        self.assertIn(b"--token-file", self.trainmeter("serve", "--listen", "192.0.2.1:1", code=2).stderr)
