"""Which of a log's counters is the training, and the forms in which people save logs."""

import gzip
import json
import time

from harness import READERS, Case, findings, python, rate, readers, stepping, timing_slack


def bar(done, total, step_s, label=""):
    minutes, seconds = divmod(int(done * step_s), 60)
    speed = f"{1 / step_s:.2f}it/s" if step_s <= 1 else f"{step_s:.2f}s/it"
    clock = f"{minutes:02}:{seconds:02}<00:01"
    return f"{label}{label and ': '}{100 * done // total}%|#| {done}/{total} [{clock}, {speed}]\n"


def at(seconds):
    return f"2026-05-04T{8 + int(seconds) // 3600:02}:{int(seconds) // 60 % 60:02}:{seconds % 60:06.3f}Z"


def nanogpt(times_ms):
    return "".join(f"iter {step}: loss 2.0, time {ms:.2f}ms\n" for step, ms in enumerate(times_ms, 1))


class Parsing(Case):
    def parse(self, log, *flags):
        log = log.encode() if isinstance(log, str) else log
        return json.loads(self.trainmeter("parse", "-", "--json", *flags, input=log).stdout)

    def assert_rate(self, result, steps_per_s):
        self.assert_near(rate(result, "steps/s")["steady"], steps_per_s, 0.01)

    def assert_absent(self, result, words):
        self.assertEqual(result["throughput"], [])
        self.assertIn(words, result["missing"]["throughput"])


class Counters(Parsing):
    def test_each_epochs_bar_is_seen_only_at_its_end(self):
        result = self.parse("".join(bar(50, 50, 0.4 if n == 1 else 0.2, f"Epoch {n}") for n in range(1, 7)))
        self.assert_rate(result, 5)
        self.assertEqual((result["steps"]["last"], findings(result)), (300, []))

    def test_an_announced_evaluation_loses_though_it_takes_longer(self):
        self.assert_rate(self.parse((bar(100, 100, 0.5) + "Evaluating...\n" + bar(900, 900, 0.1)) * 4), 2)

    def test_two_bars_that_nothing_tells_apart_give_no_rate_until_one_is_picked(self):
        log = (bar(100, 100, 0.5) + bar(450, 450, 0.1)) * 4
        self.assert_absent(self.parse(log), "tqdm:/100 or tqdm:/450; pick one with --counter")
        self.assert_rate(self.parse(log, "--counter", "/450"), 10)
        self.assert_absent(self.parse(log, "--counter", "/7"), "names none of the counters")

    def test_a_job_that_only_predicts_has_no_rate_unless_asked(self):
        log = "***** Running Prediction *****\n" + "".join(bar(n, 20, 2) for n in range(1, 21))
        self.assert_absent(self.parse(log), "tqdm:/20")
        self.assert_rate(self.parse(log, "--counter", "/20"), 0.5)

    def test_generating_is_part_of_a_step(self):
        steps = (bar(64, 64, 0.25, "Processed prompts") + bar(n, 10, 20, "Episode [1/1]") for n in range(1, 11))
        result = self.parse("".join(steps))
        self.assert_rate(result, 0.05)
        self.assertEqual(findings(result), [])

    def test_a_bar_that_went_stale_or_did_a_chore_gives_way_to_step_lines(self):
        lines = [f"step {n} loss 2.0\n" for n in range(4, 41)]
        timed = "".join(f"{at(4 * n)} {line}" for n, line in enumerate(lines))
        stale = "".join(bar(n, 40, 2, "train") for n in (1, 2, 3))
        for opening in stale, "".join(bar(n, 900, 0.1) for n in (300, 600, 900)):
            result = self.parse(opening + timed)
            self.assert_rate(result, 0.25)
            self.assertEqual((result["steps"]["last"], findings(result)), (40, []))
        self.assert_absent(self.parse(stale + "".join(lines)), "went on after the bar")

    def test_a_tail_that_begins_inside_an_evaluation(self):
        steps = "".join(bar(n, 900, 2) + "{'loss': 1.0}\n" * (n % 5 == 0) for n in range(501, 531))
        self.assert_rate(self.parse(bar(7, 9, 0.1) + steps), 0.5)

    def test_a_trainer_that_halves_its_batch_is_measured_by_its_new_bar(self):
        def steps(last, total, step_s):
            return "".join(bar(n, total, step_s) + "{'loss': 1.0}\n" * (n % 5 == 0) for n in range(1, last + 1))

        result = self.parse(steps(12, 30, 4) + steps(60, 60, 2))
        self.assert_rate(result, 0.5)
        self.assertEqual(findings(result), [])

    def test_a_clock_from_before_the_checkpoint_is_not_this_runs(self):
        lines = (
            f"step:{9000 + 10 * n}/9200 train_time:{4500000 + 2500 * n}ms step_avg:499.00ms\n" for n in range(1, 21)
        )
        result = self.parse("".join(lines))
        self.assert_rate(result, 4)
        self.assertLess(result["goodput"]["training_s"] + result["goodput"]["warmup_s"], 50)

    def test_a_fast_first_part_counts_and_a_few_fast_steps_do_not(self):
        self.assert_rate(self.parse(nanogpt([100] * 40 + [200] * 60)), 100 / 16)
        self.assert_rate(self.parse(nanogpt([20] * 3 + [200] * 97)), 5)

    def test_a_second_phase_is_no_restart_and_the_longer_one_is_measured(self):
        def phase(total, ms):
            return "".join(
                f"step {n}/{total} | loss: 2.0 | dt: {ms}.00ms | tok/sec: {10**6 // ms}\n" for n in range(1, total + 1)
            )

        result = self.parse(phase(60, 500) + phase(20, 100))
        self.assert_rate(result, 2)
        self.assertEqual((len(result["attempts"]), result["goodput"]["redone_s"], findings(result)), (1, 0, []))

    def test_ranks_that_write_whole_buffers_give_a_rate_and_no_restarts(self):
        lines = nanogpt([1000] * 200).splitlines(keepends=True)
        for ranks, held in [(2, 200), (2, 50), (3, 70), (8, 33)]:
            buffers = ["".join(lines[start : start + held]) * ranks for start in range(0, len(lines), held)]
            result = self.parse("".join(buffers))
            self.assert_rate(result, 1)
            self.assertEqual((result["goodput"], result.get("restarts")), (None, None))
            self.assertEqual(result["steps"]["observed"], 200)
            self.assertIn("buffered ranks", result["missing"]["goodput"])
        error = "Traceback (most recent call last):\nRuntimeError: no\n"
        for log in ("".join(lines[:50]) + error) * 3, "".join(lines[:50] * 2 + lines[:60]):
            self.assertEqual(len(self.parse(log)["restarts"]["lost_steps"]), 2)

    def test_a_restart_says_how_many_steps_it_lost(self):
        lines = nanogpt([1000] * 60).splitlines(keepends=True)
        log = "".join(lines[:45] + lines[20:]).encode()
        self.assertEqual(self.parse(log)["restarts"]["lost_steps"], [25])
        stdout = self.trainmeter("parse", "-", input=log).stdout
        self.assertIn(b"25.0 s (29%) redoing steps; steps lost at each restart: 25", stdout)

    def test_a_lasting_fall_is_a_slowdown_and_not_stalls(self):
        result = self.parse(nanogpt([50] * 600 + [500] * 100))
        self.assertEqual((findings(result), result["goodput"]["stalls_s"]), (["slowdown"], 0))
        evidence = result["findings"][0]["evidence"]
        self.assertEqual([evidence[key] for key in ("step", "rate_before", "rate_after")], [601, 20, 2])
        self.assertNotIn("slowdown", findings(self.parse(nanogpt([50] * 300 + [500] * 40 + [50] * 300))))

    def test_an_evaluation_that_any_line_marks_is_no_stall(self):
        lines = (
            f"{at(n + 30 * ((n - 1) // 20))} step {n} loss 2.0\n" + "Running validation\n" * (n % 20 == 0)
            for n in range(1, 101)
        )
        result = self.parse("".join(lines))
        self.assert_rate(result, 1)
        self.assertEqual([result["goodput"][key] for key in ("evaluation_s", "stalls_s")], [120, 0])

    def test_a_clock_that_is_put_forward_or_back_changes_nothing(self):
        for jump_s in 3600, -3600:
            lines = (f"{at(4000 + n + jump_s * (n > 30))} step {n} loss 2.0\n" for n in range(1, 61))
            result = self.parse("".join(lines))
            self.assert_rate(result, 1)
            self.assertEqual(result["goodput"]["stalls_s"], 0)

    def test_times_that_the_clock_contradicts_give_no_rate(self):
        lines = nanogpt([1000] * 20).splitlines(keepends=True)
        log = "".join(f"{at(4 * n)} {line}" for n, line in enumerate(lines))
        self.assert_absent(self.parse(log), "took 4.0 times as long")
        lines = nanogpt([12000] * 20).splitlines(keepends=True)
        log = "".join(f"{at(4 * n)} {line}" for n, line in enumerate(lines))
        self.assert_absent(self.parse(log), "3.0 times as long as the clock allows")

    def test_ultralytics_is_timed_by_its_clock_since_its_rate_rises_from_zero(self):
        draws = (
            f"1/3 640: 9% ━─── {n}/60 {20 * (1 - 0.7 ** (n / 4)):.1f}it/s {n / 20:.1f}s<1.0s\n" for n in range(4, 61, 4)
        )
        self.assert_rate(self.parse("".join(draws)), 20)
        self.assert_rate(self.parse("".join(f"{n}/3 640: 100% ━━━━ 8/8 0.1it/s 1:24\n" for n in (1, 2, 3))), 8 / 84.5)

    def test_lines_of_a_jobs_own_making(self):
        for form in (
            "step={n} loss=2.0",
            "Iter: {n}/400, train_loss: 2.0, lr: 0.1",
            "[1/1][{n}/400] Loss_D: 0.5",
            "| epoch 1 | {n}/ 400 batches | loss 2.0",
            '{{"level": "info", "global_step": {n}, "loss": 2.0}}',
        ):
            with self.subTest(form):
                self.assert_rate(
                    self.parse("".join(f"{at(n / 5)} {form.format(n=n)}\n" for n in range(10, 401, 10))), 5
                )

    def test_lines_that_may_count_something_else(self):
        def log(form, stride):
            return "".join(f"{at(n)} {form.format(n=n * stride)}\n" for n in range(1, 41))

        self.assert_absent(self.parse(log("Step {n}/40 : RUN make", 1)), "general:step/40")
        self.assert_absent(self.parse(log("loss: 2.0 [{n}/256000]", 6400)), "steps or samples")
        result = self.parse(log("Train Epoch: 1 [{n}/25600 (3%)] Loss: 2.0", 640))
        self.assertEqual([(entry["unit"], entry["steady"]) for entry in result["throughput"]], [("samples/s", 640)])

    def test_explain_shows_what_each_kind_of_line_was_taken_for(self):
        log = (
            bar(3, 3, 1, "Loading shards")
            + "".join(bar(n, 9, 2, "train") for n in range(1, 10))
            + "Saving hf_"
            + "a1B2" * 9
        )
        stdout = self.trainmeter("parse", "-", "--explain", input=log.encode()).stdout.decode()
        self.assertRegex(stdout, r"tqdm:Loading shards/3, 1 line: other work.*\n +line 1: Loading")
        self.assertRegex(stdout, r"tqdm:train/9, 9 lines: the training\n +line 2: .* 1/9 .*\n +line 10: .* 9/9 ")
        self.assertIn('"saving", 1 line: a checkpoint', stdout)
        self.assertNotIn("a1B2", stdout)


class Exports(Parsing):
    ENTRIES = tuple((at(n / 2), f"step {n} loss 2.0") for n in range(1, 101))

    def test_compressed_reversed_and_wrapped_logs_read_like_the_plain_one(self):
        plain = "".join(f"{stamp} {line}\n" for stamp, line in self.ENTRIES)
        cloudwatch = [
            {"timestamp": 1777881600000 + 500 * n, "message": line} for n, (_, line) in enumerate(self.ENTRIES)
        ]
        forms = {
            "two gzip members": gzip.compress(plain[:999].encode()) + gzip.compress(plain[999:].encode()),
            "newest first": "".join(reversed(plain.splitlines(keepends=True))),
            "docker": "".join(json.dumps({"log": line + "\n", "time": stamp}) + "\n" for stamp, line in self.ENTRIES),
            "cloudwatch": json.dumps({"events": cloudwatch}, indent=2).encode("utf-16"),
            "gcloud": json.dumps([{"textPayload": line, "timestamp": stamp} for stamp, line in reversed(self.ENTRIES)]),
        }
        for name, log in forms.items():
            with self.subTest(name):
                result = self.parse(log)
                self.assert_rate(result, 2)
                self.assertEqual(result["steps"]["observed"], 100)

    def test_newest_first_with_no_timestamps_names_the_fix(self):
        log = "".join(reversed([f"step {n} loss 2.0\n" for n in range(100, 120)]))
        self.assert_absent(self.parse(log), "tac")

    def test_an_events_file_may_begin_with_lines_that_are_no_events(self):
        events = (json.dumps({"step": n, "time": 1e9 + n / 4}) + "\n" for n in range(1, 41))
        result = self.parse('{"config": 1}\n' * 4 + "oops\n" + "".join(events))
        self.assertEqual((rate(result, "steps/s")["source"], result["steps"]["observed"]), ("events", 40))

    def test_a_trainers_state(self):
        history = [{"loss": 2.0, "step": 10 * n, "train_runtime": 5.0 * n + 0.25} for n in range(1, 21)]
        final = {
            "step": 200,
            "train_runtime": 100.25,
            "train_samples_per_second": 63.84,
            "train_steps_per_second": 1.995,
        }
        result = self.parse(json.dumps({"global_step": 200, "log_history": [*history, final]}, indent=2))
        self.assert_rate(result, 2)
        self.assertEqual(rate(result, "samples/s")["reported"], 63.84)


@readers
class RealWriters(Parsing):
    TENSORBOARD = """if True:
        import time, tensorboardX
        writer, ends = tensorboardX.SummaryWriter("runs/one"), []
        for step in range(1, 101):
            time.sleep(0.025)
            ends.append(time.time())
            writer.add_scalar("train/loss", 1 / step, step)
            writer.add_scalar("val/loss", 1, step // 50)
            writer.add_text("sample", "x" * 100_000 * (step == 7), step)
        writer.close()
        print([later - earlier for earlier, later in zip(ends, ends[1:])])
    """

    def assert_agrees(self, result, times_s):
        times_s = times_s[max(result["steps"]["warmup"] - 1, 0) :]
        self.assert_near(rate(result, "steps/s")["steady"], len(times_s) / sum(times_s), 0.03 + timing_slack(times_s))

    def test_tensorboard_files_are_found_followed_and_parsed(self):
        for run, flags in ("open", []), ("told", ["--follow", "runs"]):
            job = [READERS, "-c", self.TENSORBOARD]
            done = self.trainmeter("run", "--run-id", run, "--interval", "200ms", *flags, "--", *job)
            result, times_s = self.result(run), json.loads(done.stdout)
            self.assertEqual((result["throughput"][0]["source"], result["steps"]["observed"]), ("tensorboard", 100))
            self.assert_agrees(result, times_s)
        self.assert_agrees(self.parse(max(self.folder.glob("runs/one/*")).read_bytes()), times_s)

    def test_a_resumed_bar_that_jumps_and_is_cut_to_the_terminals_width(self):
        job = """if True:
            import time, tqdm
            bar, times_s = tqdm.tqdm(total=1000, ncols=70), []
            time.sleep(0.11)
            bar.update(850)
            last_s = time.time()
            for step in range(150):
                time.sleep(0.02)
                bar.update()
                bar.set_postfix(loss=0.5, accuracy=0.123456, learning_rate=0.000123, grad_norm=1.2345)
                times_s.append(time.time() - last_s)
                last_s += times_s[-1]
            print(times_s)
        """
        result = self.measure([READERS, "-c", job])
        self.assertNotIn(b"grad_norm=1.23", self.last.stderr)
        self.assert_agrees(result, json.loads(self.last.stdout))
        self.assertEqual((result["steps"]["last"], "ended_early" in findings(result)), (1000, False))


class LiveLines(Parsing):
    def test_the_wait_between_attempts_is_told_apart_from_the_restart(self):
        self.measure(stepping(30))
        time.sleep(1)
        result = self.measure(["sh", "-c", 'sleep 0.5; exec "$@"', "sh", *stepping(30, first=21)])
        goodput, restarts = result["goodput"], result["restarts"]
        self.assertTrue(1 <= restarts["queued_s"] <= goodput["restarts_s"] - 0.4, goodput)
        self.assertEqual(restarts["lost_steps"], [10])

    def test_a_plain_line_is_timed_by_its_arrival(self):
        job = python("""
            import time
            ends = []
            for step in range(1, 61):
                time.sleep(0.04)
                ends.append(time.time())
                print("train step", step, "loss 2.0", flush=True)
            open("times.json", "w").write(str([later - earlier for earlier, later in zip(ends, ends[1:])]))
        """)
        result = self.measure(job, "--no-output", "--steps", "2..60")
        times_s = json.loads((self.folder / "times.json").read_text())
        self.assert_near(rate(result, "steps/s")["steady"], 59 / sum(times_s), 0.03 + timing_slack(times_s))
