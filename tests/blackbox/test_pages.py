"""The pages in a real browser."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from urllib.parse import urlencode

from browser import MARKUP, InBrowser, browser, expect
from harness import AGENT, TRAINMETER, children, python, stepping, wait_for
from standin import gpus


@browser
class Pages(InBrowser):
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

        node = self.result("first")["attempts"][0]["node"]
        page.goto(f"{site}/?sort=-throughput")
        self.look("login")
        for token in ("wrong", "token-of-team-a"):
            self.assertNotIn("first", page.content())
            page.get_by_label("Token").fill(token)
            page.get_by_role("button").click()
        expect(page.locator("a.id")).to_have_text(["first", "second", "third"])
        self.assertEqual(page.evaluate("document.cookie"), "")
        self.look("runs")
        page.get_by_label("Search").fill("pace=0.02")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator("a.id")).to_have_text(["second"])
        page.get_by_role("link", name="second", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("link", name="result/result.json").click()
        self.assertEqual(download.value.path().read_bytes(), self.stored("second/result/result.json"))
        self.assertEqual(download.value.suggested_filename, "second-result-result.json")
        page.get_by_role("link", name="Trend").click()
        expect(page.locator(".chart a circle")).to_have_count(2)
        self.look("trend")
        page.goto(f"{site}/compare?baseline=first&candidate=second")
        self.assertRegex(page.inner_text("main"), "(?s)REGRESSION.*-50.0%")
        self.look("compare")
        for path in (
            "/",
            f"/trend?{urlencode({'name': MARKUP})}",
            "/table",
            "/usage?by=id",
            "/nodes",
            f"/nodes/{node}",
        ):
            self.assertEqual((page.goto(site + path).status, "hidden" in page.inner_text("main")), (200, False), path)
            self.look(re.sub(r"\W", "", path)[:8] or "list")
        for path in ("/runs/hidden", "/runs/hidden/output", "/compare?baseline=first&candidate=hidden"):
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
        site = self.serve()
        self.page.goto(site)
        self.page.get_by_role("link", name="it", exact=True).click()
        self.assertIn("100.0 steps/s", self.page.inner_text(".tiles"))
        self.assertEqual(self.page.goto(f"{site}/no/such").status, 404)
        self.assertIn("there is nothing at /no/such", self.page.inner_text("main"))
        request = self.page.request
        self.assertEqual(request.get(f"{site}/api/v1/runs", headers={"host": "other.test"}).status, 403)
        self.assertEqual(request.put(f"{site}/api/v1/runs/it/attachments/a.json", data="{}").status, 404)
        self.assertEqual(request.get(f"{site}/api/v1/runs/it/files/..%2Freport.csv").status, 404)
        self.assertIn(b"--token-file", self.trainmeter("serve", "--listen", "192.0.2.1:1", code=2).stderr)


@browser
class ManyRuns(InBrowser):
    def night(self, run, step_s, *labels):
        flags = [word for label in labels for word in ("--label", label)]
        job = stepping(40, step_s, samples=8, loss=1.5)
        self.trainmeter("run", "--run-id", run, "--name", "bert,large", *flags, "--", *job)

    def assert_verdict(self, verdict, code):
        """The page says so, and so does the command that it names."""
        expect(self.page.locator("#verdict")).to_have_text(verdict)
        self.trainmeter(*shlex.split(self.page.inner_text("#command"))[1:], code=code)

    def test_a_trend_keeps_its_filter_marks_a_drop_and_agrees_with_gate(self):
        for night, step_s in enumerate([0.009, 0.009, 0.009, 0.01]):
            self.night(f"main-{night}", step_s, "branch=main", f"commit=c0ffee{night}")
        self.night("other", 0.009, "branch=an other")
        (self.folder / "log").write_text("".join(f"Iter #{n}: 50.0 img/sec per GPU\n" for n in range(9)))
        self.trainmeter("parse", "log", "--store", self.store, "--run-id", "unlike", "--name", "bert,large")
        page, site = self.page, self.serve()
        page.goto(site)
        self.assertRegex(page.inner_text("#run-unlike"), r"stored \d{4}-")
        page.locator("#run-other").get_by_role("link", name="trend").click()
        expect(page.locator("a.id")).to_have_text(["other"])
        page.go_back()
        page.get_by_label("Search").fill("branch=main")
        page.keyboard.press("Enter")
        expect(page.locator("a.id")).to_have_count(4)
        page.get_by_role("link", name="trend").first.click()
        self.assert_verdict("REGRESSION", 4)
        self.assertIn("slower from main-3, commit c0ffee3", page.inner_text("#changes"))
        self.assertEqual(page.locator("text.flag").all_text_contents(), ["slower"])
        self.look("trend-with-a-drop")
        page.locator(".plot").press("End")
        self.assertRegex(page.inner_text(".readout"), "^main-3, commit c0ffee3: 800")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Compare with earlier runs").click()
        self.assert_verdict("REGRESSION", 4)
        page.goto(f"{site}/trend?name=bert,large")
        self.assertIn("another unit or other work: 1 run", page.inner_text("#unlike"))
        page.get_by_role("link", name="main-1, commit c0ffee1").click()
        expect(page).to_have_url(f"{site}/runs/main-1")

    def test_picked_runs_are_compared_and_tabled_and_back_restores_the_form(self):
        for run, step_s, size in [("a", 0.01, 8), ("b", 0.0102, 16), ("c", 0.01, 32)]:
            self.night(run, step_s, f"size={size}", *(f"k{number}=v" for number in range(8)))
        self.night("damaged", 0.01)
        for path in [*(self.store / "damaged/records").glob("*.zst"), self.store / "damaged/result/result.json"]:
            path.write_bytes(path.read_bytes()[:150])
        shutil.copytree(self.store / "damaged/result", self.store / "bare/result")
        page, site = self.page, self.serve()
        page.set_viewport_size({"width": 390, "height": 700})
        page.goto(site)
        self.assertEqual(page.inner_text("#run-damaged .unknown").split()[0], "damaged")
        self.assertRegex(page.inner_text("#damaged"), "bare cannot be read: .*cut short")
        self.assertEqual(page.locator("#run-a .label").count(), 9)
        for part in ("#run-c .run", "#run-c .rate"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
        for run in "ab":
            page.get_by_label(f"Pick {run}").press("Space")
        page.get_by_role("button", name="Make a table").click()
        self.assertEqual(page.locator(".grid td:first-child").all_inner_texts(), ["8", "16"])
        self.look("table")
        page.go_back()
        for run in "ab":
            page.get_by_label(f"Pick {run}").check()
        page.get_by_role("button", name="Compare").click()
        self.assertEqual(page.locator("#chart-0 .line").count(), 2)
        for tolerance, verdict, code in [("0.05", "PASS", 0), ("0.05%", "REGRESSION", 4)]:
            page.get_by_label("Tolerance").fill(tolerance)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            self.assert_verdict(verdict, code)

        page.goto(f"{site}/?q=size=8")
        page.get_by_label("Search").fill("size=16")
        page.keyboard.press("Enter")
        expect(page.locator("a.id")).to_have_text(["b"])
        page.go_back()
        expect(page.locator("a.id")).to_have_text(["a"])
        expect(page.get_by_label("Search")).to_have_value("size=8")


@browser
class LivePages(InBrowser):
    def test_the_list_keeps_focus_and_ticks_and_says_when_it_is_stale(self):
        self.measure(["true"])
        self.page.goto(self.serve())
        tick = self.page.get_by_label("Pick it")
        tick.press("Space")
        self.trainmeter("run", "--run-id", "later", "--", "true")
        expect(self.page.locator("a.id")).to_have_text(["later", "it"])
        self.assertTrue(tick.is_checked() and tick.evaluate("tick => tick === document.activeElement"))
        self.server.kill()
        expect(self.page.locator("#stale")).to_contain_text("the server does not answer")
        expect(self.page.locator("#stale")).to_be_in_viewport()

    def test_a_run_goes_on_under_a_selection_and_after_it_was_lost(self):
        collector, url = self.collector("--http", "127.0.0.1:0", "--lease", "4s")
        flags = ["--collector", url, "--run-id", "it", "--label", "a=b"]
        agent = self.start(AGENT, "run", *flags, "--", *stepping(100_000, 0.05))
        self.wait_for_status("running")
        page = self.page
        page.goto(f"{self.http_url(collector)}/runs/it")
        steps = page.locator(".tile", has_text=re.compile("^Steps")).locator("strong")
        expect(page.locator("#chart-rate")).to_be_visible()
        page.locator(".label").select_text()
        expect(steps).not_to_have_text(steps.inner_text())
        self.assertEqual(page.evaluate("String(getSelection())"), "a=b")
        steps.select_text()
        expect(page.locator("#stale")).to_contain_text("selected is out of date")
        page.evaluate("getSelection().empty()")

        (recorder,) = children(agent.pid, "record")
        os.kill(recorder, signal.SIGSTOP)
        try:
            expect(page.locator(".badge")).to_have_text("lost")
            expect(page.locator("#stale")).to_contain_text("no agent has been heard")
        finally:
            os.kill(recorder, signal.SIGCONT)
        expect(page.locator(".badge")).to_have_text("running")
        expect(page.locator("#stale")).to_be_hidden()
        agent.terminate()
        agent.wait()

    def test_all_output_of_every_member_and_attempt_is_read_searched_and_followed(self):
        collector, url = self.collector("--http", "127.0.0.1:0")
        run = ["run", "--collector", url, "--run-id", "it", "--agents", "5", "--rank"]
        echo = python("import sys\nfor line in sys.stdin: print(line, end='', flush=True)")
        live = self.start(AGENT, *run, "0", "--", *echo, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        self.call(
            AGENT, *run, "4", "--", "sh", "-c", 'seq 1500; echo "\033[31mNeedle $0"; seq 1500; exit 1', MARKUP, code=1
        )
        for rank in "1234":
            self.call(AGENT, *run, rank, "--", "sh", "-c", 'printf "%05000d fine\\n" 0')

        def say(*lines):
            live.stdin.write("".join(f"{line}\n" for line in lines).encode())
            live.stdin.flush()

        say(*(f"line {number}" for number in range(200)))
        wait_for(
            lambda: b"line 199" in self.trainmeter("logs", "it", "--member", "worker-0", code={0, 1}).stdout, "output"
        )
        page = self.page
        page.goto(f"{self.http_url(collector)}/runs/it/output?member=worker-0")
        say("followed")
        expect(page.locator("#L201")).to_be_in_viewport()
        page.evaluate("scrollTo(0, 300)")
        say(*["not followed"] * 700)
        expect(page.locator("#L901")).to_be_attached()
        self.assertEqual((page.evaluate("scrollY"), page.inner_text("#L1")), (300, "line 0"))

        page.get_by_label("Search all").fill("needle")
        page.keyboard.press("Enter")
        expect(page.locator("h3")).to_contain_text("worker-4, attempt 1")
        self.look("search")
        page.locator(".matches a").click()
        expect(page.locator("#L1501")).to_be_in_viewport()
        self.assertEqual(page.inner_text("#L1501"), f"Needle {MARKUP}")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        self.assertEqual(download.value.suggested_filename, "it-worker-4-1.log")
        self.assertEqual(download.value.path().read_text().count("\n"), 3001)
        page.get_by_label("Member and attempt").select_option("worker-4/2")
        page.get_by_role("button", name="Show").click()
        expect(page.locator("#L1")).to_have_text("0" * 5000 + " fine")
        self.look("output")
