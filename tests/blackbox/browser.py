"""Headless Chromium, for the report and the pages. SCREENSHOTS names a folder to keep pictures of them in."""

import contextlib
import os
import re
import shutil
import sys

from harness import PATIENCE_S, TOOLS, TRAINMETER, Case, tier

sys.path.extend(str(path) for path in TOOLS.glob("readers/lib/*/site-packages"))
try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    expect = sync_playwright = None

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


browser = tier("browser", CHROMIUM and sync_playwright, "chromium, and playwright from pip")


class InBrowser(Case):
    def setUp(self):
        super().setUp()
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        self.browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=CHROMIUM, args=QUIET)
        stack.callback(self.browser.close)
        self.page = self.browser.new_page(viewport={"width": 1120, "height": 800})
        self.requests, self.troubles = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", self.troubles.append)
        self.page.on("dialog", self.troubles.append)
        self.page.on(
            "console", lambda message: "Content Security" in message.text and self.troubles.append(message.text)
        )
        expect.set_options(timeout=1000 * min(PATIENCE_S, 60))

    def look(self, name):
        """In both themes and on a phone, nothing is wider than the page and no text has become an element."""
        backgrounds = set()
        for theme, width in [("light", 400), ("dark", 1120), ("light", 1120)]:
            self.page.emulate_media(color_scheme=theme)
            self.page.set_viewport_size({"width": width, "height": 800})
            self.page.evaluate("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
            self.assertLessEqual(self.page.evaluate("document.documentElement.scrollWidth"), width, name)
            self.assertGreaterEqual(self.smallest_label_px(self.page), 11, name)
            backgrounds.add(self.page.evaluate("getComputedStyle(document.body).backgroundColor"))
            if folder := os.environ.get("SCREENSHOTS"):
                self.page.evaluate("scrollTo(0, 0)")
                self.page.screenshot(path=f"{folder}/{name}-{theme}-{width}.png", full_page=True)
        self.assertEqual((len(backgrounds), self.troubles, self.page.locator("img, main script").count()), (2, [], 0))

    def smallest_label_px(self, page):
        labels = page.locator(".chart text").all()[:12]
        return min(
            (box["height"] for box in (label.bounding_box() for label in labels) if box and box["width"]), default=99
        )

    def serve(self):
        self.server = self.start(TRAINMETER, "serve", "--listen", "127.0.0.1:0")
        return re.search(r"http\S+", self.server.stderr.readline().decode())[0]

    def open_report(self, run="it"):
        report = self.store / run / "result/report.html"
        self.page.goto(report.as_uri())
        self.assertEqual(self.requests[-1:], [report.as_uri()])
        self.assertEqual(self.trainmeter("report", run).stdout, report.read_bytes())
