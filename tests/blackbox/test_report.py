"""report.html in a real browser."""

import re

from browser import MARKUP, TRAINING, InBrowser, browser
from harness import AGENT, python, stepping, wait_for
from standin import gpus


@browser
class Report(InBrowser):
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

    def test_charts_are_read_zoomed_and_switched_by_pointer_and_by_keyboard(self):
        self.measure(python(TRAINING), "--interval", "200ms", env=gpus("healthy=1 gpus=4 slow=2"))
        self.open_report()
        page, rate, loss = self.page, self.page.locator("#chart-rate"), self.page.locator("#chart-metric-0")
        self.assertEqual([rate.locator(f"[data-name={name}]").count() for name in ("warm-up", "stall")], [1, 4])
        self.assertEqual(rate.locator("text.flag").all_text_contents(), ["periodic_stalls"])
        self.assertIn("CPU, cores", page.inner_text("#hosts"))
        self.look("faulty")

        def ticks():
            charts = page.locator(".chart:visible").all()
            (shared,) = {tuple(chart.locator(".tick").all_text_contents()) for chart in charts}
            return shared

        whole = ticks()
        rate.locator(".plot").hover()
        self.assertRegex(loss.locator(".readout").inner_text(), r"^at [\d.]+ s.*: 1\.\d+")
        box = rate.locator(".plot").bounding_box()
        page.mouse.down()
        page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 50, steps=3)
        page.mouse.up()
        self.assertEqual((whole[0], float(ticks()[0].split()[0]) > 4), ("0 s", True))
        page.get_by_role("button", name="Zoom out").click()
        self.assertEqual(ticks(), whole)

        page.get_by_label("Axis").select_option("steps")
        self.assertIn("step 100", ticks())
        loss.locator(".plot").focus()
        page.keyboard.press("End")
        self.assertRegex(loss.locator(".readout").inner_text(), r"^step 1(19|20).*: 0\.82")
        for key in ("Shift+ArrowLeft", "+", "+"):
            page.keyboard.press(key)
        step, value = re.match(r"step (\d+).*?: ([\d.]+)", loss.locator(".readout").inner_text()).groups()
        self.assertAlmostEqual(float(value), 9 / int(step) ** 0.5, delta=0.01)
        self.assertNotIn("step 20", ticks())

        page.get_by_role("button", name="Show in the charts").click()
        page.keyboard.press("ArrowLeft")
        self.assertRegex(page.inner_text("#chart-gpu-1 .readout"), r"\(1,290 to 1,755\) · GPU 2 on \S+ 1,290$")
        self.assertEqual(self.troubles, [])

        plain = self.browser.new_page(java_script_enabled=False, viewport={"width": 390, "height": 700})
        plain.goto(page.url)
        self.assertGreater(plain.locator("#chart-metric-0 svg polyline").count(), 0)
        self.assertGreaterEqual(self.smallest_label_px(plain), 11)
        self.assertFalse(plain.locator("#chart-controls").is_visible())

    def test_a_saved_log_of_nccl_tests_and_a_run_with_much_of_everything_lose_nothing(self):
        sizes = [8 * size for size in range(1, 81)]
        rows = [f"{size} {size // 4} float sum -1 9.0 1.0 {size / 8:.2f} 0 9.0 1.0 1.50 0" for size in sizes]
        head = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
        (self.folder / "log").write_text("\n".join([head, *rows, "# Avg bus bandwidth : 21"]) + "\n")
        self.trainmeter("parse", "log", "--store", self.store, "--run-id", "sizes")
        self.open_report("sizes")
        self.assertRegex(self.page.inner_text(".tiles"), r"80.00 GB/s\s+the best of all sizes; their average is 21.00")
        self.assertEqual((self.page.locator("#sizes tr").count(), self.page.locator("#gpus").count()), (81, 0))
        self.page.locator("#chart-collectives .plot").press("End")
        self.assertEqual(self.page.inner_text(".readout"), "640 B: out of place 80 · in place 1.5")
        self.look("nccl")

        labels = [word for number in range(70) for word in ("--label", f"k{number}=v")]
        job = ["sh", "-c", '"$@"; printf "%01000d" 7', "-", *stepping(5, **{f"m{n}": n for n in range(120)})]
        self.measure(job, *labels)
        self.open_report()
        self.assertEqual([self.page.locator(part).count() for part in (".label", "#metrics tr")], [70, 120])
        self.assertIn("[600 more characters]", self.page.inner_text("#output"))

    def test_the_trainers_losses_are_at_their_steps_live_and_in_a_saved_log(self):
        script = """
            import time
            for step in range(1, 41):
                time.sleep(0.06)
                print(f"\\r{step * 100 // 40}%|#| {step}/40 [00:{step * 6 // 100:02}<00:01, 16.67it/s]", end="")
                if step % 10 == 0:
                    print("\\n" + str({"loss": 40 / step, "learning_rate": 0.001, "epoch": step / 40}))
        """
        self.measure(python(script))
        self.trainmeter("parse", self.store / "it/output/worker-0.log", "--store", self.store, "--run-id", "saved")
        for run in ("it", "saved"):
            self.open_report(run)
            if run == "it":
                self.page.get_by_label("Axis").select_option("steps")
            self.page.locator("#chart-metric-0 .plot").press("End")
            self.assertEqual(self.page.inner_text("#chart-metric-0 .readout"), "step 40: 1", run)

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
        clocks.locator("i:not(.s0)").click()
        self.assertEqual(self.page.inner_text("#chart-gpu-1 .readout"), "The pink line is GPU 5 on node-41.")
        self.look("512-gpus")
