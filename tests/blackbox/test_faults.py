"""Whatever breaks on our side, the job runs to its end and one warning says what is missing."""

import datetime
import json
import os
import re
import signal
import socket
import subprocess
import time

from harness import AGENT, BRIEF_FLUSH, NOWHERE, TRAINMETER, Case, children, free_port, python, rate, stepping, wait_for

# More than every buffer between the job and the store holds.
FLOOD = ["sh", "-c", "head -c 60000000 /dev/zero; exit 5"]


class Faults(Case):
    def flood(self, *flags, **options):
        done = self.trainmeter("run", "--flush-timeout", "8s", *flags, "--", *FLOOD, code=5, **options)
        self.assertEqual(len(done.stdout), 60_000_000)
        return done.stderr

    def test_a_collector_that_refuses_connections(self):
        self.assert_one_warning(self.flood("--collector", NOWHERE), "Connection refused")

    def test_a_collector_that_never_answers(self):
        with socket.create_server(("127.0.0.1", 0)) as mute:
            self.assert_one_warning(self.flood("--collector", f"127.0.0.1:{mute.getsockname()[1]}"), "no answer")

    def test_what_could_not_be_delivered_can_be_shipped_later(self):
        flags = ["--collector", NOWHERE, BRIEF_FLUSH, "--run-id", "it"]
        stderr = self.call(AGENT, "run", *flags, "--", *stepping(30, samples=8)).stderr
        spool = re.search(rb"trainmeter ship --spool (\S+)`", stderr)[1]
        self.trainmeter("ship", "--spool", spool)
        self.assert_near(rate(self.result(), "samples/s")["steady"], 800, 0.001)
        self.assertTrue(self.result()["completeness"]["complete"])
        self.assertFalse(os.path.exists(spool))

    def test_a_collector_that_starts_late_gets_everything(self):
        port = free_port()
        agent = self.start(AGENT, "run", "--collector", f"127.0.0.1:{port}", "--run-id", "it", "--", *stepping(200))
        self.assertIn(b"cannot deliver", agent.stderr.readline())
        self.collector(port=port)
        self.finish(agent)
        self.assertEqual(self.result()["steps"]["observed"], 200)

    def test_a_store_that_cannot_be_written_is_told_while_the_job_runs(self):
        process = self.start(
            TRAINMETER, "run", "--store", "/proc/nowhere", "--", "cat", stdin=subprocess.PIPE, bufsize=0
        )
        self.assertIn(b"warning: cannot open the store /proc/nowhere", process.stderr.readline())
        done = self.finish(process, input=b"still alive")
        self.assertEqual(done.stdout, b"still alive")
        self.assertRegex(done.stderr, b"^trainmeter: the records are kept")

    def test_a_spool_that_cannot_be_written_costs_no_result(self):
        result = self.measure(stepping(30, samples=8), "--spool", "/proc/nowhere", env={"TMPDIR": "/proc/nowhere"})
        self.assert_one_warning(self.last.stderr, "cannot write the spool")
        self.assert_near(rate(result, "samples/s")["steady"], 800, 0.001)
        self.assertTrue(result["completeness"]["complete"])

    def test_a_spool_that_fills_up_in_mid_run(self):
        _, url = self.collector()
        limited = ["sh", "-c", 'ulimit -f 400; exec "$@"', "sh", AGENT, "run", "--collector", url, "--run-id", "it"]
        done = self.call(*limited, "--", "seq", "200000")
        self.assert_one_warning(done.stderr, "cannot write the spool")
        self.assertTrue(self.stored("it/output/worker-0.log") == done.stdout)

    def test_a_recorder_that_cannot_start(self):
        self.assert_one_warning(self.flood("--helper", "/no/such/program"), "cannot be started")

    def test_a_recorder_that_hangs(self):
        (self.folder / "hang").write_text("exec sleep 600")
        self.assert_one_warning(self.flood("--helper", "sh hang"), "did not finish within 8s")

    def recorder_of(self, process):
        wait_for(lambda: (self.folder / "trainmeter-runs/it/records").exists(), "the first records")
        (recorder,) = children(process.pid, "record")
        return recorder

    def test_a_recorder_that_hears_late_of_the_end_still_has_its_last_word(self):
        flags = ["--collector", NOWHERE, "--flush-timeout", "8s"]
        process = self.start(AGENT, "run", *flags, "--", "cat", stdin=subprocess.PIPE, bufsize=0)
        self.assertIn(b"cannot deliver", process.stderr.readline())
        (recorder,) = children(process.pid, "record")
        os.kill(recorder, signal.SIGSTOP)
        process.stdin.close()
        time.sleep(2)
        os.kill(recorder, signal.SIGCONT)
        self.assertRegex(process.stderr.read(), rb"^trainmeter: the records are kept.*\n$")

    def test_a_recorder_that_is_killed_is_replaced_and_no_event_is_lost(self):
        process = self.start(TRAINMETER, "run", "--run-id", "it", "--", *stepping(300, samples=8))
        os.kill(self.recorder_of(process), signal.SIGKILL)
        self.assert_one_warning(self.finish(process).stderr, "the recorder stopped")
        result = self.result()
        self.assertEqual(
            (result["status"], len(result["attempts"]), result["steps"]["observed"]), ("succeeded", 1, 300)
        )
        self.assertEqual([gap["reason"] for gap in result["completeness"]["gaps"]], ["the recorder was restarted"])

    def test_a_killed_recorders_gap_reaches_back_to_the_first_thing_that_it_had_not_read(self):
        job = python("import time; input(); print('unread'); open('at', 'w').write(str(time.time())); input()")
        process = self.start(TRAINMETER, "run", "--run-id", "it", "--", *job, stdin=subprocess.PIPE, bufsize=0)
        recorder = self.recorder_of(process)
        os.kill(recorder, signal.SIGSTOP)
        process.stdin.write(b"\n")
        wait_for((self.folder / "at").exists, "the job to print")
        time.sleep(4)
        os.kill(recorder, signal.SIGKILL)
        self.finish(process, input=b"\n")
        (gap,) = self.result()["completeness"]["gaps"]
        self.assertNotIn(b"unread", self.stored("it/output/worker-0.log"))
        began = datetime.datetime.fromisoformat(gap["from"].replace("Z", "+00:00"))
        self.assertLessEqual(began.timestamp(), float((self.folder / "at").read_text()))

    def test_output_that_the_recorder_misses_is_a_gap(self):
        job = python("input(); print('x' * 40_000_000); print('the end'); open('printed', 'w'); input()")
        process = self.start(
            TRAINMETER, "run", "--run-id", "it", "--", *job, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0
        )
        recorder = self.recorder_of(process)
        os.kill(recorder, signal.SIGSTOP)
        process.stdin.write(b"\n")
        wait_for((self.folder / "printed").exists, "the job to print")
        os.kill(recorder, signal.SIGCONT)
        self.finish(process, input=b"\n")
        self.assertEqual({gap["kind"] for gap in self.result()["completeness"]["gaps"]}, {"output"})
        self.assertTrue(self.stored("it/output/worker-0.log").endswith(b"the end\n"))

    def test_helpers_have_their_own_session_no_preload_and_outlast_a_signal_to_all(self):
        process = self.start(TRAINMETER, "run", "--run-id", "it", "--", "sleep", "600", env={"LD_PRELOAD": "libm.so.6"})
        recorder = self.recorder_of(process)
        self.assertEqual(os.getsid(recorder), recorder)
        with open(f"/proc/{recorder}/environ", "rb") as environment:
            self.assertNotIn(b"LD_PRELOAD", environment.read())
        os.kill(recorder, signal.SIGTERM)
        process.terminate()
        self.finish(process, code=143)
        self.assertTrue(self.result()["completeness"]["complete"], json.dumps(self.result()["completeness"]))
