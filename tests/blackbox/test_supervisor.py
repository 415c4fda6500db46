"""The job is not harmed."""

import fcntl
import hashlib
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import time

from harness import AGENT, PATIENCE_S, TRAINMETER, Case, children, python, succeeds, tier, wait_for

WRAP = (TRAINMETER, "run", "--run-id", "it", "--quiet", "--")
FORWARDED = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"]

# Prints each signal as it comes. They are taken one by one, so that two never merge.
SIGNAL_LOGGER = python(f"""
    import signal
    watched = [getattr(signal, name) for name in {FORWARDED}] + [signal.SIGRTMIN]
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    print("ready")
    while (number := signal.sigwaitinfo(watched).si_signo) != signal.SIGRTMIN:
        print(signal.Signals(number).name)
""")

PID_NAMESPACE = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child")
namespaces = tier("namespaces", succeeds(*PID_NAMESPACE, "true"), "unshare and user namespaces")


class Passthrough(Case):
    def test_arguments_arrive_untouched(self):
        words = [b"", b"--", b"--store", b"a b", b"$HOME", b"'\"*", b"\xff\xfe", b"line\nbreak", b"--help"]
        job = ["printf", r"%s\0", *words]
        for wrapper in (WRAP, WRAP[:-1]):
            self.assertEqual(self.call(*wrapper, *job).stdout.split(b"\0")[:-1], words)

    def test_the_environment_gains_only_our_variables(self):
        env = {"ODD": "a=b\nc", "TRAINMETER_LEAD": "1", "TRAINMETER_NAME": "", "LD_PRELOAD": "libm.so.6"}
        seen = dict(
            pair.split("=", 1) for pair in self.call(*WRAP, "env", "-0", env=env).stdout.decode().split("\0")[:-1]
        )
        others = {name: value for name, value in seen.items() if not name.startswith("TRAINMETER_")}
        self.assertEqual(others, {**self.env, "ODD": "a=b\nc", "LD_PRELOAD": "libm.so.6", "PYTHONUNBUFFERED": "1"})
        self.assertEqual(seen["TRAINMETER_RUN_ID"], "it")
        self.assertNotIn("TRAINMETER_LEAD", seen)

    def test_pythonunbuffered_is_left_alone_if_set(self):
        self.assertEqual(self.call(*WRAP, "printenv", "PYTHONUNBUFFERED", env={"PYTHONUNBUFFERED": ""}).stdout, b"\n")

    def test_stdin_and_extra_descriptors_are_the_jobs_alone(self):
        reader, writer = os.pipe()
        job = python(f"""
            import os, sys
            os.write({writer}, str(sorted(map(int, os.listdir("/proc/self/fd")))).encode())
            os.close({writer})
            sys.stdout.buffer.write(sys.stdin.buffer.read())
        """)
        process = self.start(*WRAP, *job, stdin=subprocess.PIPE, pass_fds=[writer])
        os.close(writer)
        # This ends while the job still waits for its input, so nobody else holds the pipe.
        with open(reader) as pipe:
            descriptors = json.loads(pipe.read())
        self.assertEqual(self.finish(process, input=b"\0in\xff").stdout, b"\0in\xff")
        self.assertEqual(len(descriptors), 5, "three standard ones, the pipe, and the listing's own")

    def test_binary_output_is_exact_and_kept_apart(self):
        out, err = os.urandom(3_000_000), os.urandom(2_000_000)
        (self.folder / "out").write_bytes(out)
        (self.folder / "err").write_bytes(err)
        done = self.call(*WRAP, "sh", "-c", "cat out & cat err >&2; wait")
        self.assertTrue(done.stdout == out and done.stderr == err)

    def test_two_streams_into_one_pipe_do_not_tear_each_others_lines(self):
        job = python(
            "import os\nfor _ in range(30000): os.write(1, b'o' * 99 + b'\\n'); os.write(2, b'e' * 99 + b'\\n')"
        )
        process = self.start(*WRAP, *job, stderr=subprocess.STDOUT)
        time.sleep(0.5)
        self.assertEqual(set(self.finish(process).stdout.split()), {b"o" * 99, b"e" * 99})

    def test_a_line_of_100_mb(self):
        done = self.call(*WRAP, *python("print('x' * 100_000_000); print('the end')"))
        expected = hashlib.sha256(b"x" * 100_000_000 + b"\nthe end\n")
        self.assertEqual(hashlib.sha256(done.stdout).digest(), expected.digest())
        kept = self.stored("it/output/worker-0.log")
        self.assertTrue(kept.endswith(b"x\nthe end\n") and len(kept) < 9 << 20)

    def test_a_slow_reader_gets_everything_after_the_job_has_ended(self):
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        job = ["sh", "-c", "head -c 120000 /dev/zero; touch ended"]
        process = self.start(TRAINMETER, "run", "--flush-timeout", "500ms", "--", *job, stdout=writer)
        os.close(writer)
        wait_for((self.folder / "ended").exists, "the job's end")
        time.sleep(1)
        with open(reader, "rb") as pipe:
            self.assertEqual(len(pipe.read()), 120000)
        self.finish(process)

    def test_a_reader_that_leaves_gives_the_job_its_sigpipe(self):
        process = self.start(*WRAP, "yes")
        process.stdout.close()
        self.assertEqual(process.wait(PATIENCE_S), 128 + signal.SIGPIPE)

    def test_a_full_disk_behind_stdout_does_not_stop_the_job(self):
        with open("/dev/full", "wb") as full:
            self.call(*WRAP, "sh", "-c", "head -c 1000000 /dev/zero; exit 3", stdout=full, code=3)

    def test_our_summary_starts_on_a_line_of_its_own(self):
        done = self.trainmeter("run", "--", "sh", "-c", "printf 50%% >&2")
        self.assertRegex(done.stderr, rb"^50%\ntrainmeter: sh-\d{12}-[0-9a-z]{4} succeeded")
        self.assertEqual(done.stdout, b"")


class Exit(Case):
    def outcome(self, job, code):
        result = self.measure(job, code=code)
        self.assertEqual(result["exit_code"], code)
        return result["status"], result["end_reason"]

    def test_the_code_is_the_jobs(self):
        self.assertEqual(self.outcome(["sh", "-c", "exit 42"], 42), ("failed", "exited"))

    def test_a_signal_gives_128_and_its_number(self):
        for number in (signal.SIGKILL, signal.SIGUSR1, signal.SIGRTMIN + 1):
            job = python(f"import os; os.kill(os.getpid(), {int(number)})")
            self.assertEqual(self.outcome(job, 128 + number), ("failed", "signal"))

    def test_127_and_126(self):
        self.assertEqual(self.outcome(["no-such-program"], 127), ("failed", "not_started"))
        self.assertIn(b"cannot run no-such-program: command not found", self.last.stderr)
        (self.folder / "plain").write_text("true")
        self.assertEqual(self.outcome(["./plain"], 126), ("failed", "not_started"))

    def test_a_job_of_5_ms_gets_a_result_and_leaves_nothing_behind(self):
        result = self.measure(["sh", "-c", "echo hello; sleep 0.005"])
        self.assertEqual((result["status"], result["completeness"]["complete"]), ("succeeded", True))
        self.assertEqual(self.stored("it/output/worker-0.log"), b"hello\n")
        self.assertEqual(list((self.folder / "tmp").iterdir()), [])

    def test_a_grandchild_neither_delays_the_exit_nor_dies_of_it(self):
        # It outlives us, since it waits for a file that is made only after we have returned.
        loop = "for _ in $(seq 6000); do [ -e go ] && break; echo waiting; sleep 0.02; done"
        process = self.start(*WRAP, "sh", "-c", f"({loop}; echo late) & echo early")
        self.assertEqual(process.wait(PATIENCE_S), 0)
        (self.folder / "go").touch()
        self.assertRegex(process.stdout.read(), b"(?s)early.*late")

    def test_a_survivors_output_still_reaches_a_file(self):
        log = self.folder / "log"
        with log.open("wb") as stdout:
            self.call(*WRAP, "sh", "-c", "(sleep 1; echo late) & echo early", stdout=stdout)
        wait_for(lambda: log.read_bytes() == b"early\nlate\n", "the late line")

    def test_a_bad_flag_exits_2_before_the_job_starts(self):
        for flags in (
            ["--no-such-flag"],
            ["--label", "team"],
            ["--samples-per-step", "0"],
            ["--tokens-per-step", "nan"],
            ["--agents", "0"],
            ["--interval", "soon"],
            ["--run-id", "../out"],
            ["--store", "ftp://bucket"],
            ["--collector", "ftp://host"],
            ["--store", "here", "--collector", "127.0.0.1:1"],
            ["--pattern", "(unclosed"],
            ["--pattern", "no groups"],
            ["--steps", "9..3"],
        ):
            with self.subTest(flags):
                self.assertIn(flags[0].encode(), self.trainmeter("run", *flags, "--", "touch", "ran", code=2).stderr)
        self.trainmeter("run", "--", "touch", "ran", env={"TRAINMETER_AGENTS": "many"}, code=2)
        self.call(AGENT, "run", "--", "touch", "ran", code=2)
        self.assertEqual([path.name for path in self.folder.iterdir()], ["tmp"])


class Signals(Case):
    def assert_each_arrives_once(self, send):
        process = self.start(*WRAP, *SIGNAL_LOGGER, start_new_session=True, bufsize=0)
        self.assertEqual(process.stdout.readline(), b"ready\n")
        for name in FORWARDED * 2:
            send(process.pid, getattr(signal, name))
            self.assertEqual(process.stdout.readline().decode(), f"{name}\n")
            time.sleep(0.1)
        process.send_signal(signal.SIGRTMIN)
        self.assertEqual(self.finish(process).stdout, b"")

    def test_a_signal_to_us_is_forwarded_once(self):
        self.assert_each_arrives_once(os.kill)

    def test_a_signal_to_the_whole_group_arrives_once(self):
        self.assert_each_arrives_once(os.killpg)

    def test_a_job_may_take_longer_than_the_flush_timeout_to_stop(self):
        job = ["sh", "-c", "trap 'sleep 7; echo saved; exit 7' TERM; echo ready; while :; do sleep 0.05; done"]
        process = self.start(TRAINMETER, "run", "--run-id", "it", "--flush-timeout", "6s", "--", *job, bufsize=0)
        process.stdout.readline()
        process.terminate()
        self.assertEqual(self.finish(process, code=7).stdout, b"saved\n")
        self.assertEqual(self.result()["end_reason"], "terminated")

    def test_ignored_and_blocked_signals_are_inherited(self):
        def prepare():
            for number in (signal.SIGHUP, signal.SIGPIPE, signal.SIGCHLD):
                signal.signal(number, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

        job = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
        for setup in (prepare, lambda: None):
            self.assertEqual(self.call(*WRAP, *job, preexec_fn=setup).stdout, self.call(*job, preexec_fn=setup).stdout)

    def test_a_hangup_under_nohup_is_not_why_the_job_ended(self):
        process = self.start("nohup", *WRAP, "sh", "-c", "echo ready; sleep 0.5; exit 1")
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        self.finish(process, code=1)
        self.assertEqual(self.result()["end_reason"], "exited")

    def test_we_are_suspended_and_resumed_with_the_job(self):
        for send in (os.kill, os.killpg):
            process = self.start(
                *WRAP, "sh", "-c", "echo $$; exec cat", stdin=subprocess.PIPE, preexec_fn=os.setpgrp, bufsize=0
            )
            job = int(process.stdout.readline())
            send(process.pid, signal.SIGTSTP)
            self.assertEqual(os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]), signal.SIGTSTP)
            self.assertTrue(succeeds("grep", "-q", "T (stopped)", f"/proc/{job}/status"))
            send(process.pid, signal.SIGCONT)
            self.assertEqual(self.finish(process, input=b"awake").stdout, b"awake")

    def test_killing_us_kills_the_job_and_still_leaves_a_result(self):
        process = self.start(*WRAP, "sh", "-c", "echo $$; exec sleep 600")
        job = int(process.stdout.readline())
        wait_for(lambda: (self.folder / "trainmeter-runs/it/records").exists(), "the first records")
        process.kill()
        result = self.wait_for_status("failed")
        self.assertEqual((result["end_reason"], result["exit_code"]), ("killed", None))
        wait_for(lambda: not succeeds("grep", "-q", "sleep", f"/proc/{job}/cmdline"), "the job's death")
        wait_for(lambda: not any((self.folder / "tmp").iterdir()), "the recorder to clean up")

    @namespaces
    def test_as_pid_1_we_reap_orphans_and_forward_signals(self):
        job = python("""
            import os, signal, subprocess, time
            assert os.getppid() == 1
            orphans = subprocess.check_output("for _ in 1 2 3; do sleep 0.1 & echo $!; done", shell=True).split()
            while any(os.path.exists(b"/proc/" + pid) for pid in orphans):
                time.sleep(0.02)
            print("reaped")
            signal.pause()
        """)
        process = self.start(*PID_NAMESPACE, *WRAP, *job)
        self.assertEqual(process.stdout.readline(), b"reaped\n")
        os.kill(children(process.pid, "run")[0], signal.SIGTERM)
        self.finish(process, code=128 + signal.SIGTERM)
        self.assertEqual(self.result()["exit_code"], 128 + signal.SIGTERM)


class Terminal(Case):
    def open(self, *job, shell=(), **options):
        self.master, slave = pty.openpty()
        self.addCleanup(os.close, self.master)
        self.resize(40, 132)
        self.screen = b""
        streams = {"stdin": slave, "stdout": slave, "stderr": slave, **options}
        process = self.start(
            *shell,
            *WRAP,
            *job,
            **streams,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self.addCleanup(os.close, slave)
        return process

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, text):
        while text not in self.screen:
            self.assertTrue(select.select([self.master], [], [], PATIENCE_S)[0], self.screen)
            self.screen += os.read(self.master, 65536)

    def test_only_what_was_a_terminal_is_one(self):
        process = self.open(
            *python("import os; print([os.isatty(n) for n in range(3)], end='\\n.\\r')"), stderr=subprocess.PIPE
        )
        self.expect(b".\r")
        self.assertEqual(self.screen, b"[True, True, False]\r\n.\r")
        self.finish(process)

    def test_input_and_the_windows_size_reach_the_job(self):
        job = python("""
            import os, time
            print(input("name? ").upper(), tuple(os.get_terminal_size(1)))
            while os.get_terminal_size(2).columns != 80:
                time.sleep(0.02)
        """)
        process = self.open(*job)
        self.expect(b"name? ")
        os.write(self.master, b"ada\n")
        self.expect(b"ADA (132, 40)")
        self.resize(24, 80)
        self.finish(process)

    def test_ctrl_c_arrives_once(self):
        process = self.open(*SIGNAL_LOGGER)
        self.expect(b"ready")
        os.write(self.master, b"\x03")
        self.expect(b"SIGINT")
        time.sleep(0.3)
        process.send_signal(signal.SIGUSR1)
        self.expect(b"SIGUSR1")
        self.assertEqual(self.screen.count(b"SIGINT"), 1)
        process.send_signal(signal.SIGRTMIN)
        self.finish(process)
        self.assertEqual(self.result()["status"], "succeeded")

    def test_ctrl_c_ends_a_shells_loop(self):
        loop = ["bash", "-c", 'for _ in 1 2; do "$@"; touch went-on; done', "bash"]
        process = self.open("sh", "-c", "echo ready; exec sleep 600", shell=loop)
        self.expect(b"ready")
        os.write(self.master, b"\x03")
        wait_for(lambda: process.poll() is not None or (self.folder / "went-on").exists(), "the shell")
        self.assertEqual((process.poll(), self.result()["exit_code"]), (-signal.SIGINT, 130))
