"""Throughput from logs, saved and live."""

import itertools
import json
import lzma
import random
import re
import shlex

from harness import READERS, ROOT, Case, findings, python, rate, readers, stepping, timing_slack

LOGS = ROOT / "tests/fixtures/logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())
STAMP = b"2026-03-02T10:00:01.123456789Z "


def fixture(name):
    return (LOGS / f"{name}.log").read_bytes()


def shared_bar(ends_s, ranks, every_s, rng):
    """The draws of ranks that step together, each by tqdm's rule and at moments of its own, on one line."""
    draws = []
    for _ in range(ranks):
        drawn, drawn_s, steps, seconds, wait_s = 0, 0, 0, 0, every_s * rng.uniform(1, 2)
        for done, now_s in enumerate(ends_s, 1):
            if now_s - drawn_s >= wait_s:
                steps, seconds = 0.3 * (done - drawn) + 0.7 * steps, 0.3 * (now_s - drawn_s) + 0.7 * seconds
                drawn, drawn_s, wait_s = done, now_s, every_s * rng.uniform(1, 1.1)
                draws.append((done, f"{int(now_s) // 60:02}:{int(now_s) % 60:02}", f"{steps / seconds:.2f}"))
    draws = [(0, "00:00", "?")] * ranks + sorted(draws)
    return "".join(f"\r1%|#| {done}/{len(ends_s)} [{clock}<00:01, {speed}it/s]" for done, clock, speed in draws)


def prefixed(*prefixes):
    """Every line from each of several ranks, in turn."""
    return lambda log: b"".join(prefix + line + b"\n" for line in log.split(b"\n")[:-1] for prefix in prefixes)


def in_cri_parts(log):
    def records(line):
        cut = len(line.decode()[: len(line.decode()) // 2].encode())
        cut = cut if b"\x1b" not in line else 0
        return (
            STAMP
            + b"stdout P "
            + line[:cut]
            + b"\n"
            + STAMP
            + b"stderr F noise\n"
            + STAMP
            + b"stdout F "
            + line[cut:]
            + b"\n"
        )

    return b"".join(map(records, log.split(b"\n")[:-1]))


def with_tags_in_mid_line(log):
    def chunks(line):
        head, space, tail = line.rpartition(b" ")
        return b"[1,0]<stdout>:" + head + b"[1,1]<stderr>:noise 12\n[1,0]<stdout>:" + space + tail + b"\n"

    return b"".join(map(chunks, log.split(b"\n")[:-1]))


DISGUISES = {
    "mpirun": prefixed(b"[1,0]<stdout>:", b"[1,1]<stdout>:"),
    "mpirun with timestamps": prefixed(b"Mon Mar  2 10:00:01 2026[1,5]<stdout>:"),
    "mpirun, mid-line": with_tags_in_mid_line,
    "torchrun": prefixed(b"[default0]:", b"[default1]:[rank1]:"),
    "srun": prefixed(b" 7: ", b"12: "),
    "pdsh": prefixed(b"node-4: ", b"10.0.0.5: "),
    "ray": prefixed(b"\x1b[36m(RayTrainWorker pid=41, ip=10.0.0.9)\x1b[0m "),
    "kubectl": prefixed(b"[pod/a-0/main] " + STAMP, b"[pod/a-1/main] " + STAMP),
    "cri": in_cri_parts,
    "kubebench": prefixed(b"INFO|2026-03-02T10:00:01|/opt/runner.py|27| "),
    "a stack": prefixed(STAMP + b"stdout F [1,0]<stdout>: 3: [rank3]:"),
    "crlf and a bom": lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\r\n"),
    "invalid utf-8": lambda log: log.replace(b"\n", b"\n\xff\xfe\x00 junk\n"),
    "colours": prefixed(b"\x1b[1;32m"),
    "utf-16": lambda log: log.decode().encode("utf-16"),
    "copied from a web page": lambda log: log.replace(b" ", "\N{NO-BREAK SPACE}".encode()),
    "no last newline": lambda log: log[:-1],
}


class Saved(Case):
    def parse(self, log, *flags):
        return json.loads(self.trainmeter("parse", "-", "--json", *flags, input=log).stdout)

    def assert_as_expected(self, result, expected):
        entries = {f"{entry['unit']} {entry['scope']}": entry for entry in result["throughput"]}
        for key, steady in expected["steady"].items():
            self.assert_near(entries.get(key, {}).get("steady"), steady, 0.01)
        self.assertEqual(set(entries) & set(expected.get("absent", [])), set())
        headline = result["throughput"][0]
        self.assertEqual((headline["source"], headline["reported"]), (expected["source"], expected.get("reported")))
        self.assertEqual((findings(result), len(result["attempts"])), (expected.get("findings", []), 1))

    def test_every_format_under_every_launcher(self):
        self.assertEqual(set(EXPECTED), {path.stem for path in LOGS.glob("*.log")})
        for name, expected in EXPECTED.items():
            for disguise, apply in {"plain": bytes, **DISGUISES}.items():
                with self.subTest(name=name, disguise=disguise):
                    log = apply(fixture(name))
                    # Two ranks that each say they are the whole benchmark are two copies of it.
                    copies = {"findings": ["independent_copies"]} if log.count(b"replicated") > 1 else {}
                    self.assert_as_expected(self.parse(log), expected | copies)

    def test_a_live_job_gives_the_same_though_its_lines_come_in_one_burst(self):
        for name, expected in EXPECTED.items():
            with self.subTest(name):
                self.trainmeter("run", "--run-id", name, "--", "cat", LOGS / f"{name}.log")
                live, saved = self.result(name), self.parse(fixture(name))
                self.assert_as_expected(live, expected)
                self.assertEqual((live["throughput"], live["steps"]), (saved["throughput"], saved["steps"]))

    def test_kubebenchs_keys(self):
        expected = {
            "total_images/sec": "1568.63",
            "tensorflow": "1.15",
            "model": "resnet50",
            "dataset": "imagenet (synthetic)",
            "mode": "training",
            "singlesess": "False",
            "batch_size": "256 global",
            "num_batches": "50",
            "num_epochs": "0.01",
            "data_format": "NCHW",
            "optimizer": "sgd",
            "variables": "replicated",
        }
        for apply in (bytes, DISGUISES["kubebench"], DISGUISES["mpirun"]):
            result = self.parse(apply(fixture("tf_cnn_benchmarks")))
            self.assertEqual({key: result.get(key) for key in [*expected, "sync"]}, {**expected, "sync": None})
        self.assertNotIn("model", self.parse(fixture("horovod")))

    def test_the_table_of_nccl_tests(self):
        rows = self.parse(fixture("nccl_tests"))["collectives"]
        self.assertEqual(
            [(row["size_bytes"], row["out_of_place"]["busbw_gb_per_s"], row["out_of_place"]["wrong"]) for row in rows],
            [(1 << 20, 35, 0), (1 << 24, 175, 12), (1 << 27, 168, 0)],
        )

    def test_bars_of_other_work_are_no_throughput(self):
        labels = [
            "Evaluating",
            "Downloading shards",
            "Map",
            "Saving the dataset (1/1 shards)",
            "Fetching 3 files",
            "Testing DataLoader 0",
        ]
        log = "".join(f"\r{label}: {n}0%|#| {n}/9 [00:0{n}<00:01,  1.00it/s]" for label in labels for n in range(10))
        stdout = self.trainmeter("parse", "-", input=log.encode()).stdout.decode()
        self.assertRegex(stdout, r"throughput +none: nothing was recognised.*--pattern.*\$TRAINMETER_EVENTS")

    def test_flags_add_what_the_log_lacks(self):
        result = self.parse(
            fixture("torchtitan_2024"), "--gpus", "16", "--flops-per-token", "5e10", "--peak-tflops", "290"
        )
        self.assertEqual((rate(result, "tokens/s")["steady"], result["efficiency"]["mfu"]), (46400, 0.5))
        self.assertEqual(self.parse(fixture("megatron"), "--peak-tflops", "950")["efficiency"]["mfu"], 0.4)
        self.assertEqual(rate(self.parse(fixture("mmengine"), "--samples-per-step", "64"), "samples/s")["steady"], 160)

    def test_a_window_of_steps(self):
        log = "".join(f"iter {n}: loss 1.0, time {100 if 35 <= n <= 44 else 500}.00ms\n" for n in range(100)).encode()
        self.assertEqual(rate(self.parse(log, "--steps", "35..44"), "steps/s")["steady"], 10)
        self.assertIn("--steps", self.parse(log, "--steps", "200..")["missing"]["throughput"])

    def test_a_private_format(self):
        log = "".join(f"[rank0]:it={n} took 250ms, 1,024 tok/s/gpu, acc 0.{n}\n" for n in range(1, 9)).encode()
        pattern = (
            r"^it=(?<step>\d+) took (?P<step_time_ms>\d+)ms, (?<tokens_per_s_per_device>[\d,]+) .*acc (?<accuracy>\S+)"
        )
        result = self.parse(log, "--pattern", pattern)
        self.assertEqual(
            [(entry["unit"], entry["scope"], entry["steady"]) for entry in result["throughput"]],
            [("tokens/s", "device", 1024), ("steps/s", "job", 4)],
        )
        self.assertEqual(result["metrics"], {"accuracy": 0.8})

    def test_a_restart_or_a_resumed_counter_begins_an_attempt_and_inflates_nothing(self):
        for steps in ([*range(1, 40), *range(20, 60)], [*range(1, 40), *range(5000, 5040)]):
            log = "".join(
                f"2026-03-02 10:{2 * at // 60:02}:{2 * at % 60:02}.5 step {n}\n" for at, n in enumerate(steps)
            )
            result = self.parse(log.encode(), "--pattern", r"step (?<step>\d+)")
            self.assertEqual((rate(result, "steps/s")["steady"], len(result["attempts"])), (0.5, 2))
            self.assertEqual(result["steps"]["observed"], len(set(steps)))

    def test_a_bar_that_resumes_from_a_checkpoint_is_a_restart_and_not_an_epoch(self):
        def bar(first, last):
            speeds = {n: "?it/s" if n == first else " 2.00it/s" for n in range(first, last + 1)}
            return "".join(
                f"\r{n}%|#| {n}/100 [00:{(n - first) // 2:02}<00:01, {speed}]" for n, speed in speeds.items()
            )

        result = self.parse(f"{bar(0, 70)}\n{bar(50, 100)}\n".encode())
        self.assertEqual((len(result["attempts"]), result["steps"]["last"], result["steps"]["observed"]), (2, 100, 100))
        self.assertEqual((rate(result, "steps/s")["steady"], result["goodput"]["redone_s"]), (2, 10))

    def test_ranks_that_draw_on_one_line_and_speed_up_have_not_restarted(self):
        for seed, (ranks, step_s, every_s) in enumerate(itertools.product([3, 8], [0.004, 0.03, 0.06], [0.1, 1])):
            rng, stretch = random.Random(seed), int(10 * every_s / step_s)
            paces = [step_s * pace for _ in range(40) for pace in [rng.choice([0.5, 1, 1])] * stretch]
            ends_s = list(itertools.accumulate(paces))
            with self.subTest(ranks=ranks, step_s=step_s, every_s=every_s):
                result = self.parse(shared_bar(ends_s, ranks, every_s, rng).encode())
                self.assertEqual(len(result["attempts"]), 1)
                trained = paces[result["steps"]["warmup"] :]
                self.assert_near(rate(result, "steps/s")["steady"], len(trained) / sum(trained), 0.01)

    def test_a_bar_that_skips_ahead_inflates_nothing(self):
        for before, skipped in ((0, 5), (0, 500), (40, 500)):
            log = "\r0%|#| 0/999 [00:00<?, ?it/s]"
            steps = seconds = 0
            for tick in range(1, 101):
                gained = 1 + skipped * (tick == before + 1)
                steps, seconds = 0.3 * gained + 0.7 * steps, 0.3 * 0.5 + 0.7 * seconds
                done = tick + skipped * (tick > before)
                log += f"\r1%|#| {done}/999 [00:{tick // 2:02}<00:01, {steps / seconds:.2f}it/s]"
            result = self.parse(log.encode())
            self.assert_near(rate(result, "steps/s")["steady"], 2, 0.005)
            self.assertEqual(result["steps"]["observed"], 100)

    def test_a_log_that_stops_short_or_crashes_ended_early(self):
        lines = fixture("megatron").splitlines(keepends=True)
        self.assertEqual(findings(self.parse(b"".join(lines[:-4]))), ["ended_early"])
        traceback = b'Traceback (most recent call last):\n  File "t.py", line 1\n'
        traceback += b"    raise ValueError(x)\nValueError: bad batch\n"
        self.assertIn(
            'crashed with "ValueError: bad batch"', self.parse(b"".join(lines) + traceback)["findings"][0]["message"]
        )
        self.assertEqual(findings(self.parse(traceback + b"".join(lines))), [], "training went on after it")
        self.assertEqual(findings(self.parse(b"".join(lines) + b"Exception ignored in: <function>\n" + traceback)), [])

    def test_deaths_that_are_not_pythons_and_words_that_are_no_deaths(self):
        for line, expected in {
            "run.sh: line 4:  811 Killed                  python train.py": ["ended_early"],
            "terminate called after throwing an instance of 'c10::Error'": ["ended_early"],
            "mpirun noticed that process rank 3 with PID 0 on node n1 exited on signal 9 (Killed).": [
                "crash",
                "ended_early",
            ],
            "sample: what does a Segmentation fault mean?": [],
        }.items():
            result = self.parse(fixture("megatron") + f"{line}\n".encode())
            self.assertEqual((line, findings(result)), (line, expected))

    def test_a_header_that_comes_again_is_a_restart_and_another_setup_is_named(self):
        log = fixture("megatron")
        again = self.parse(log[: log.index(b"iteration       60/")] + b"\n" + log)
        self.assertEqual((len(again["attempts"]), findings(again)), (2, []))
        self.assertEqual(rate(again, "tokens/s")["steady"], 655360)
        changed = self.parse(log + log.replace(b"4096", b"8192"))
        self.assertEqual(findings(changed), ["setup_changed"])
        self.assertNotIn("tokens/s", [entry["unit"] for entry in changed["throughput"]])

    def test_forks_and_old_versions(self):
        neox = " samples/sec: 16.000 | iteration {n}/ 8 | elapsed time per iteration (ms): 2000.0 | lm_loss: 4.2E+00 |"
        nanochat = "step {n:05}/00008 (1.00%) | loss: 4.2 | lrm: 1.00 | dt: 500.00ms | tok/sec: 1,048,576 | mfu: 40.1"
        keras = "Epoch {n}/8\n60000/60000 [======] - 30s 500us/sample - loss: 0.3"
        for line, unit, steady in [
            (neox, "samples/s", 16),
            (nanochat, "tokens/s", 1048576),
            (keras, "samples/s", 2000),
        ]:
            log = "".join(line.format(n=n) + "\n" for n in range(1, 9))
            self.assert_near(rate(self.parse(log.encode()), unit)["steady"], steady, 0.001)

    def test_a_value_in_a_label_does_not_make_a_bar_an_evaluation(self):
        for label in ("Training generator", "val loss 0.31", "Epoch 1 test_acc 0.9"):
            log = "".join(f"\r{label}: {n}0%|#| {n}/9 [00:0{n}<00:01,  1.00it/s]" for n in range(10))
            self.assertEqual((label, rate(self.parse(log.encode()), "steps/s")["steady"]), (label, 1))

    def test_a_fast_bar_drawn_again_around_a_line_keeps_its_speed(self):
        log, now_s, steps, seconds = "\r0%|#| 0/200 [00:00<?, ?it/s]", 0, 0, 0
        for done in range(4, 201, 4):
            pause_s = 0.8 * (done % 48 == 0)
            now_s, steps, seconds = now_s + 0.125 + pause_s, 1.2 + 0.7 * steps, 0.3 * (0.125 + pause_s) + 0.7 * seconds
            log += "\n{'eval_loss': 1.0}\n" * bool(pause_s)
            for shown in [done, done + 3] if done % 48 == 4 else [done]:
                log += f"\r1%|#| {shown}/200 [00:{int(now_s):02}<00:01, {steps / seconds:.2f}it/s]"
        self.assert_near(rate(self.parse(log.encode()), "steps/s")["steady"], 32, 0.005)

    def test_a_late_closing_draw_of_another_rank_does_not_lead(self):
        draws = "".join(f"\r{n}%|#| {n}/20 [00:{n:02}<00:01,  1.00it/s]" for n in range(21))
        log = f"[1,1]<stderr>: {draws}\n[1,0]<stderr>: \r100%|#| 20/20 [00:22<00:00,  1.10s/it]\n"
        self.assertEqual(rate(self.parse(log.encode()), "steps/s")["steady"], 1)

    def test_a_rich_bar_that_begins_an_epoch_with_the_last_ones_clock(self):
        log = "GPU available: False\n" + "".join(
            f"\rEpoch {epoch}/2 ━━ {n}/40 0:00:{n // 4 if n else 10 * (epoch > 0):02} • 0:00:01 {4 * (n > 1)}.00it/s"
            for epoch in range(3)
            for n in range(41)
        )
        result = self.parse(log.encode())
        self.assertEqual((len(result["attempts"]), result["steps"]["observed"]), (1, 120))
        self.assert_near(rate(result, "steps/s")["steady"], 4, 0.01)

    def test_an_evaluation_before_training_is_not_part_of_it(self):
        def bar(step_s):
            return "".join(f"\r{n}%|#| {n}/20 [00:{n * step_s:02}<00:01,  {step_s}.00s/it]" for n in range(21)) + "\n"

        result = self.parse(f"{bar(1)}{{'eval_runtime': 20.0}}\n{bar(2)}{{'loss': 1.5}}\n".encode())
        self.assertEqual((rate(result, "steps/s")["steady"], result["steps"]["observed"]), (0.5, 20))

    def test_into_a_store(self):
        log = LOGS / "megatron.log"
        printed = json.loads(
            self.trainmeter("parse", log, "--store", "trainmeter-runs", "--run-id", "it", "--json").stdout
        )
        self.assertEqual(printed, self.result())
        self.assertEqual(
            (printed["status"], printed["throughput"]), ("unknown", self.parse(log.read_bytes())["throughput"])
        )
        self.assertEqual(self.stored("it/output/log-0.log"), log.read_bytes())

    def test_a_file_that_cannot_be_read_says_why(self):
        self.assertIn(b"absent.log: No such file", self.trainmeter("parse", "absent.log", code=1).stderr)
        self.assertIn(b"xzcat", self.trainmeter("parse", "-", input=lzma.compress(fixture("tqdm")), code=1).stderr)


class Live(Case):
    def test_events_outrank_the_output_and_a_finding_says_so(self):
        result = self.measure(["sh", "-c", 'cat "$0"; "$@"', LOGS / "deepspeed.log", *stepping(40, samples=8)])
        self.assertEqual((result["throughput"][0]["source"], findings(result)), ("events", ["sources_disagree"]))
        self.assert_near(result["throughput"][0]["steady"], 800, 0.001)

    def test_a_restart_that_loses_few_steps_or_none_is_no_part_of_the_rate(self):
        death = "E1231 06:28:50.1 9 api.py:874] failed (exitcode: -9) local_rank: 0 (pid: 7) of binary: python"
        error = "Traceback (most recent call last):\nRuntimeError: Connection reset by peer"
        for run, (words, first, attempts) in enumerate(
            [(death, 41, 2), (death, 38, 2), (error, 38, 2), (error, 41, 1)]
        ):
            with self.subTest(words=words, first=first):
                before, after = (shlex.join(stepping(40, 0.02, start)) for start in (1, first))
                script = f"{before}; echo {shlex.quote(words)}; sleep 2; {after}"
                self.trainmeter("run", "--run-id", f"r{run}", "--", "sh", "-c", script)
                result = self.result(f"r{run}")
                self.assert_near(rate(result, "steps/s")["steady"], 50, 0.001)
                self.assertEqual(len(result["attempts"]), attempts)

    def test_events_without_a_time_are_timed_by_their_arrival(self):
        job = python("""
            import os, time
            with open(os.environ["TRAINMETER_EVENTS"], "a", buffering=1) as events:
                ends = {}
                for step in range(10, 610, 10):
                    time.sleep(0.05)
                    ends[step] = time.time()
                    for rank in range(3):
                        events.write('{"step": %d, "tokens": 100}\\n' % step)
            print([ends[step] - ends[step - 10] for step in range(20, 610, 10)])
        """)
        result = self.measure(job, "--steps", "11..600")
        times_s = json.loads(self.last.stdout)
        self.assert_near(rate(result, "tokens/s")["steady"], 590 * 100 / sum(times_s), 0.03 + timing_slack(times_s))
        self.assertEqual(result["steps"]["observed"], 60)

    def test_events_that_come_in_one_burst_give_no_rate(self):
        result = self.measure(["sh", "-c", 'seq -f \'{"step": %g}\' 500 >> "$TRAINMETER_EVENTS"'])
        self.assertEqual((result["throughput"], result["steps"]["observed"]), ([], 500))
        self.assertIn("flush after each", result["missing"]["throughput"])

    def test_events_go_on_after_the_job_has_cleaned_its_temporary_folder(self):
        job = 'for n in $(seq 40); do echo "{\\"step\\": $n}" >> "$TRAINMETER_EVENTS"; sleep 0.02; '
        job += '[ $n != 20 ] || rm -r "$TMPDIR"/*; done'
        self.assertEqual(self.measure(["sh", "-c", job])["steps"]["observed"], 40)

    def test_a_time_that_is_a_duration_is_not_taken_for_a_clock(self):
        job = python("""
            import json, os, random, time
            began = time.time()
            with open(os.environ["TRAINMETER_EVENTS"], "a", buffering=1) as events:
                for step in range(100):
                    time.sleep(max(0, began + step / 50 - time.time()))
                    print(json.dumps({"step": step, "time": random.uniform(0.01, 0.03)}), file=events)
        """)
        self.assert_near(rate(self.measure(job), "steps/s")["steady"], 50, 0.05)

    def test_the_events_file_does_not_fill_its_disk(self):
        job = """seq -f "{\\"step\\": %g, \\"note\\": \\"$0\\"}" 4000 >> "$TRAINMETER_EVENTS"
            until [ "$(du -k "$TRAINMETER_EVENTS" | cut -f1)" -lt 1100 ]; do sleep 0.1; done
            wc -c < "$TRAINMETER_EVENTS"
        """
        self.assertEqual(self.measure(["sh", "-c", job, "x" * 1000])["steps"]["observed"], 4000)
        self.assertGreater(int(self.last.stdout), 4_000_000)

    def test_a_bad_event_is_named_once_and_the_rest_count(self):
        result = self.measure(["sh", "-c", 'printf "oops\\n{}\\n" >> "$TRAINMETER_EVENTS"; "$@"', "sh", *stepping(30)])
        self.assert_one_warning(self.last.stderr, "line 1 of $TRAINMETER_EVENTS: it is not JSON")
        self.assertEqual((result["steps"]["observed"], result["completeness"]["gaps"][0]["kind"]), (30, "events"))

    @readers
    def test_a_real_tqdm_bar_between_unlabelled_ones(self):
        job = """if True:
            import time, tqdm
            times_s = []
            for epoch in tqdm.trange(3):
                last_s = time.time()
                for _ in tqdm.trange(100, leave=False):
                    time.sleep(0.01)
                    times_s.append(time.time() - last_s)
                    last_s += times_s[-1]
                for _ in tqdm.trange(150, leave=False):
                    time.sleep(0.002)
            print(times_s)
        """
        result = self.measure([READERS, "-c", job], "--samples-per-step", "32")
        times_s = json.loads(self.last.stdout)[result["steps"]["warmup"] :]
        own = 32 * len(times_s) / sum(times_s)
        self.assert_near(rate(result, "samples/s")["steady"], own, 0.03 + timing_slack(times_s))

    def test_followed_files_count_and_an_earlier_jobs_lines_do_not(self):
        (self.folder / "logs").mkdir()
        old = "".join(f"iter {n}: loss 1.0, time 10.00ms\n" for n in range(1, 200))
        lines = "seq -f 'iter %g: loss 1.0, time 250.00ms' 300"
        for run, job in {
            "appended": f"{lines} >> logs/a.log",
            "rewritten": f"{lines} > logs/a.log",
            "new": f"{lines} > logs/b.log",
        }.items():
            (self.folder / "logs/a.log").write_text(old)
            self.trainmeter("run", "--run-id", run, "--follow", "logs/*.log", "--", "sh", "-c", job)
            result = self.result(run)
            self.assertEqual((run, rate(result, "steps/s")["steady"], result["steps"]["observed"]), (run, 4, 300))
        self.assert_one_warning(self.trainmeter("run", "--follow", "absent/*", "--", "true").stderr, "matched no file")

    def test_a_result_file_joins_the_metrics_unless_it_is_stale(self):
        job = ["sh", "-c", """printf '\\357\\273\\277{"accuracy": 0.9, "model": "v2"}\\r\\n' > metrics.json"""]
        result = self.measure(job, "--result-file", "metrics.json")
        self.assertEqual(result["metrics"], {"accuracy": 0.9, "model": "v2"})
        self.assertEqual(self.stored("it/result/worker-0.metrics.json"), (self.folder / "metrics.json").read_bytes())
        stderr = self.trainmeter("run", "--result-file", "metrics.json", "--", "true").stderr
        self.assertTrue(re.search(rb"warning: .* this job did not write it", stderr), stderr)
