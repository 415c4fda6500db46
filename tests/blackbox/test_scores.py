"""A job's losses, scores and files: none is hidden, taken from another job, or left unjudged."""

import json
from xml.etree import ElementTree

from harness import Case, findings, python


class Scores(Case):
    def parsed(self, events, run="it", *flags):
        text = "".join(f"{line}\n" for line in events).encode()
        flags = ["--store", self.store, "--run-id", run, *flags, "--json"]
        return json.loads(self.trainmeter("parse", "-", *flags, input=text).stdout)

    def scored(self, run, scores, *flags):
        job = python(f"open('scores.json', 'w').write({json.dumps(scores)!r})")
        self.trainmeter("run", "--run-id", run, "--result-file", "scores.json", *flags, "--", *job)

    def test_a_nan_loss_is_seen_however_json_says_it(self):
        for run, spelling in enumerate(["NaN", "null", '"nan"', "Infinity", '"tensor(nan)"']):
            losses = ["2.5"] * 20 + [spelling] * 20
            result = self.parsed((f'{{"step": {step}, "loss": {loss}}}' for step, loss in enumerate(losses)), f"r{run}")
            self.assertIn("nan_loss", findings(result), spelling)
            self.assertNotEqual(result["metrics"].get("loss"), 2.5, spelling)

    def test_a_validation_loss_is_judged_where_there_is_no_training_loss(self):
        nan = float("nan")
        for run, (metrics, has_diverged) in enumerate(
            [
                (lambda step: {"val_loss": 2.5 if step < 20 else nan}, True),
                (lambda step: {"valLoss": 2.5 if step < 20 else nan}, True),
                (lambda step: {"val_loss": float("inf"), "train_ppl": 20}, False),
                (lambda step: {"val_loss": 2.5 if step < 20 else nan, "loss": 2.5}, False),
                (lambda step: {"val_loss": nan if step % 10 else 2.5}, False),
                (lambda step: {"val/empty/loss": nan, "val/wiki/loss": 2.5}, False),
            ]
        ):
            result = self.parsed((json.dumps({"step": step, **metrics(step)}) for step in range(40)), f"r{run}")
            self.assertEqual("nan_loss" in findings(result), has_diverged, run)
        self.scored("alone", {"eval_loss": nan})
        self.scored("beside", {"eval_loss": nan, "train_loss": 2.5})
        self.assertEqual([findings(self.result(run)) for run in ("alone", "beside")], [["nan_loss"], []])

    def test_a_result_file_hides_no_nan_in_a_list_and_is_named_if_it_cannot_be_read(self):
        for run, (text, found, is_complete) in enumerate(
            [
                ('{"train": {"loss": [1, NaN]}}', ["nan_loss"], True),
                ('{"train": {"loss": [NaN, 1]}}', [], True),
                ('{"loss": 1e999}', [], False),
                ('{"loss": 0.5, "acc', [], False),
                ('// scores\n{"loss": 0.5}', [], False),
                ("", [], False),
                ("[\n{}\n]", [], True),
                ('{"step": 1}\n{"step": 2}', [], True),
            ]
        ):
            job = ["sh", "-c", 'printf %s "$0" > kept/result/r.json', text]
            self.trainmeter("run", "--run-id", f"r{run}", "--collect", "kept", "--", *job)
            result = self.result(f"r{run}")
            self.assertEqual((findings(result), result["completeness"]["complete"]), (found, is_complete), text)

    def test_a_handled_error_spoils_only_a_run_that_has_not_shown_its_end(self):
        lines = [f"{step}\timages/sec: 100.0 +/- 0.0 (jitter = 0.0)\t7.5" for step in (1, 10, 20)]
        handles = "try: 1 / 0\nexcept Exception: import traceback; traceback.print_exc()"
        for run, (end, is_early) in enumerate([([], True), (["total images/sec: 100.00"], False)]):
            job = python(f"print({chr(10).join(lines + end)!r})\nimport time; time.sleep(0.3)\n{handles}")
            self.trainmeter("run", "--run-id", f"r{run}", "--", *job)
            self.assertEqual("ended_early" in findings(self.result(f"r{run}")), is_early)

    def test_past_the_limit_of_metrics_the_loss_is_kept_and_the_rest_is_told(self):
        norms = {f"a_norm/{layer}": 1 for layer in range(1000)}
        result = self.parsed(json.dumps({"step": step, **norms, "loss": 1 / step}) for step in range(1, 11))
        self.assertEqual(result["metrics"]["loss"], 0.1)
        self.assertRegex(result["missing"]["metrics"], "a_norm/.* more")

    def test_a_data_loaders_traceback_at_exit_spoils_no_run(self):
        noise = """Exception ignored in: <function _MultiProcessingDataLoaderIter.__del__ at 0x7f>
Traceback (most recent call last):
  File "torch/utils/data/dataloader.py", line 1479, in __del__
AssertionError: can only test a child process"""
        self.assertEqual(findings(self.measure(["echo", noise])), [])

    def test_a_death_behind_a_pipe_is_seen(self):
        group = (
            "  + Exception Group Traceback (most recent call last):\n  |   File t.py\n  | ExceptionGroup: two failed"
        )
        for last_words in ("Killed", group):
            self.assertIn("ended_early", findings(self.measure(["echo", last_words])))

    def test_nested_scores_are_judged(self):
        self.scored("old", {"results": {"mmlu": {"acc": 0.8, "acc_stderr": 0.01}}})
        self.scored("new", {"results": {"mmlu": {"acc": 0.4, "acc_stderr": 0.01}}})
        self.assertIn(b"results.mmlu.acc", self.trainmeter("compare", "old", "new", code=4).stdout)

    def test_every_run_must_reach_the_least_rate(self):
        for run, speed in enumerate([480, 480, 299]):
            events = (json.dumps({"step": step, "samples": 1, "time": 1e9 + step / speed}) for step in range(1, 99))
            self.parsed(events, f"r{run}")
        self.assertIn(b"r2", self.trainmeter("compare", "r0,r1,r2", "--min", "400", code=4).stdout)
        self.trainmeter("compare", "r0,r1", "--min", "400")

    def test_a_job_that_wrote_nothing_gets_no_earlier_jobs_scores(self):
        writes = ["sh", "-c", """echo '{"accuracy": 0.9}' > kept/result/scores.json"""]
        for run, job, metrics in [
            ("a", writes, {"accuracy": 0.9}),
            ("b", ["true"], {}),
            ("c", writes, {"accuracy": 0.9}),
        ]:
            self.trainmeter("run", "--run-id", run, "--collect", "kept", "--", *job)
            self.assertEqual(self.result(run)["metrics"], metrics)

    def test_collected_files_keep_their_names_and_what_is_left_out_is_named(self):
        names = ["参数.txt", "模型.txt", "a b.txt", "a_b.txt", "a/b.txt", "a-b.txt", "x" * 200]
        job = python(f"""
            import os
            os.mkdir("kept/output/a")
            for name in {names!r}:
                open("kept/output/" + name, "w").write(ascii(name))
            open("kept/output/model.pt", "w").truncate(40 << 20)
        """)
        result = self.measure(job, "--collect", "kept", env={"PYTHONUTF8": "1"})
        for name in names:
            self.assertEqual(self.stored(f"it/output/worker-0/{name}").decode(), ascii(name))
        self.assert_one_warning(self.last.stderr, "output/model.pt")
        self.assertIn("output/model.pt", result["completeness"]["gaps"][0]["reason"])

    def test_a_file_reads_alike_in_every_encoding(self):
        self.measure(["true"])
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be"):
            mark = "\ufeff" * encoding.endswith("be")
            (self.folder / "scores.json").write_bytes(f'{mark}{{"{encoding}": 1}}\r\n'.encode(encoding))
            self.trainmeter("attach", "it", "scores.json")
            self.assertEqual(self.result()["metrics"][encoding], 1)

    def test_input_past_a_limit_is_refused_before_it_is_read_whole(self):
        self.measure(["true"])
        for command in (["attach", "it"], ["submit", "--dry-run", "-f"], ["inject", "--collector", "a:1", "-f"]):
            self.assertIn(b"larger than", self.trainmeter(*command, "/dev/zero", code=1).stderr)

    def test_no_name_steers_a_terminal_or_breaks_a_document(self):
        name = "a\x1b[2J\x07\x9b\u202e\ufffe<&|b"
        for run in ("old", "new"):
            self.scored(run, {name: name, f"{name}_acc": 1}, "--name", name, "--label", f"{name}={name}{run}")
        commands = [["list"], ["show", "new"], ["show", "new", "--json"], ["watch", "new", "--json"], ["report", "new"]]
        commands += [["gate", name, "--format", style] for style in ("text", "json", "markdown", "junit")]
        outputs = [self.trainmeter(*command).stdout for command in commands]
        for output in [*outputs, self.stored("report.csv")]:
            self.assertNotRegex(output.decode(), "[\x1b\x07\x9b\u202e\ufffe]")
        self.assertEqual(json.loads(outputs[2])["name"], name)
        ElementTree.fromstring(outputs[-1])
