"""What every black-box test uses: the real binaries, in a folder of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
import unittest
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARIES = Path(os.environ.get("TEST_BINARIES", ROOT / "target/debug")).resolve()
TRAINMETER = str(BINARIES / "trainmeter")
AGENT = str(BINARIES / "trainmeter-agent")
TOOLS = Path(os.environ.get("TEST_TOOLS", Path.home() / ".cache/trainmeter-tests"))

# Only ever reached when something is broken.
PATIENCE_S = int(os.environ.get("TEST_PATIENCE_S", "300"))
# For tests that wait it out. Less would leave a debug build on a busy machine no time for its last records.
BRIEF_FLUSH = "--flush-timeout=4s"
# It refuses connections, and unlike a free port it is given to no other test.
NOWHERE = "127.0.0.1:1"

# `nohup` and `&` leave these ignored, and jobs would inherit that. A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def tool(path):
    """A program that tests/install-tools has installed, or else one on the PATH."""
    return str(TOOLS / path) if (TOOLS / path).exists() else shutil.which(Path(path).name)


def tier(name, is_available, needs):
    return unittest.skipUnless(is_available, f"{name}: it needs {needs}")


def slow(test):
    """Marks a test or a class that does not fit in CI's half hour. Each has a quicker relative that does."""
    test.is_slow = True
    return test


def is_slow(test):
    return any(hasattr(marked, "is_slow") for marked in (test, getattr(test, test._testMethodName)))


def chosen(suite):
    """Without the slow ones, unless `tests/run --all` asks for them. Those that are left out are named."""
    tests = flatten(suite)
    if os.environ.get("TEST_SLOW"):
        return tests
    left_out = [test for test in tests if is_slow(test)]
    if left_out and "TEST_CLASS" not in os.environ:
        print(*(f"LEFT OUT, for `tests/run --all`: {test.id()}" for test in left_out), sep="\n", flush=True)
    return [test for test in tests if test not in left_out]


def flatten(suite):
    return [test for part in suite for test in (flatten(part) if isinstance(part, unittest.TestSuite) else [part])]


def succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    except (OSError, TypeError):
        return False


READERS = tool("readers/bin/python")
readers = tier(
    "readers",
    succeeds(READERS, "-c", "import duckdb, jsonschema, pandas, pyarrow, tqdm, yaml"),
    "duckdb, pyarrow and more from pip",
)


OPENSSL = tool("services/bin/openssl")
openssl = tier("openssl", OPENSSL, "openssl")

namespaces = tier("namespaces", succeeds("unshare", "-rm", "true"), "user namespaces")
users = tier("users", os.geteuid() == 0 and shutil.which("setpriv") and shutil.which("zstd"), "root, setpriv and zstd")


def python(source):
    """The argv of a job written in Python."""
    return [sys.executable, "-c", textwrap.dedent(source)]


def stepping(steps, step_s=0.01, first=1, **fields):
    """A job that reports each step with an exact time, at that pace."""
    return python(f"""
        import json, os, time
        began = time.time()
        with open(os.environ["TRAINMETER_EVENTS"], "a", buffering=1) as events:
            for done in range(1, {steps} + 1):
                due = began + done * {step_s}
                time.sleep(max(0, due - time.time()))
                print(json.dumps({{"step": {first} + done - 1, "time": due, **{fields!r}}}), file=events)
    """)


def certificate(folder, name):
    """Makes a CA and a certificate from it for 127.0.0.1, and returns the files of the CA, certificate and key."""
    ca, leaf, key = (folder / f"{name}{end}" for end in ("-ca.pem", ".crt", ".key"))
    new = [OPENSSL, "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
    authority = ["-subj", f"/CN={name} CA", "-addext", "keyUsage=keyCertSign", "-keyout", f"{ca}.key", "-out", ca]
    signed = ["-subj", f"/CN={name}", "-CA", ca, "-CAkey", f"{ca}.key", "-keyout", key, "-out", leaf]
    signed += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:false"]
    for arguments in (authority, signed):
        subprocess.run([*new, *arguments], check=True, capture_output=True)
    return ca, leaf, key


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read()


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def children(pid, word):
    """The children of a process that have this word among their arguments."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            parent = int((process / "stat").read_text().rpartition(") ")[2].split()[1])
            if parent == pid and word.encode() in (process / "cmdline").read_bytes().split(b"\0"):
                found.append(int(process.name))
        except OSError:
            pass
    return found


def warnings(stderr):
    return [line for line in stderr.decode(errors="replace").splitlines() if "trainmeter: warning:" in line]


def rate(result, unit, scope="job"):
    (entry,) = [entry for entry in result["throughput"] if (entry["unit"], entry["scope"]) == (unit, scope)]
    return entry


def timing_slack(step_times_s):
    """How far, as a share, a busy machine may have put a rate out: by its worst delay, at either end."""
    return 2 * (max(step_times_s) - statistics.median(step_times_s)) / sum(step_times_s)


def findings(result):
    return [finding["kind"] for finding in result["findings"]]


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="blackbox-"))
        self.addCleanup(shutil.rmtree, self.folder, ignore_errors=True)
        (self.folder / "tmp").mkdir()
        self.store = self.folder / "trainmeter-runs"
        # Nothing of the machine's own launchers, credentials or GPUs gets in.
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder / "tmp"),
            "CUDA_VISIBLE_DEVICES": "",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self, *command, env=None, **options):
        env = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(command, cwd=self.folder, env=env, **{**pipes, **options})
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def finish(self, process, code=0, input=None):
        stdout, stderr = process.communicate(input, timeout=PATIENCE_S)
        codes = code if isinstance(code, set) else {code}
        self.assertIn(process.returncode, codes, (stderr or b"")[-3000:].decode(errors="replace"))
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def call(self, *command, code=0, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        return self.finish(self.start(*command, **options), code, input)

    def trainmeter(self, *arguments, **options):
        return self.call(TRAINMETER, *arguments, **options)

    def measure(self, job, *flags, **options):
        """Runs a job as the run `it` and returns its result."""
        self.last = self.trainmeter("run", "--run-id", "it", *flags, "--", *job, **options)
        return self.result()

    def result(self, run="it"):
        return json.loads(self.stored(f"{run}/result/result.json"))

    def stored(self, path):
        return (self.store / path).read_bytes()

    def listed(self, *flags):
        return json.loads(self.trainmeter("list", "--json", "--whole", *flags).stdout)

    def only_run(self):
        (result,) = self.listed()
        return result

    def wait_for_status(self, status, run="it"):
        def result():
            with contextlib.suppress(OSError):
                return (result := self.result(run))["status"] == status and result

        return wait_for(result, f"{run} to be {status}")

    def collector(self, *flags, port=0, **options):
        """Starts a collector and returns it and its URL."""
        log = self.folder / f"collector-{time.monotonic_ns()}.log"
        with log.open("wb") as stderr:
            process = self.start(
                TRAINMETER, "collector", "--listen", f"127.0.0.1:{port}", *flags, stderr=stderr, **options
            )
        process.log = log

        def address():
            self.assertIsNone(process.poll(), log.read_text())
            return re.search(r"listening on (\S+)\n", log.read_text())

        return process, f"http://{wait_for(address, 'the collector')[1]}"

    def http_url(self, collector):
        return "http://" + re.search(r"serving HTTP on (\S+)", collector.log.read_text())[1]

    def query(self, sql):
        """Asks DuckDB, in the store's folder."""
        script = "import duckdb, json, sys; print(json.dumps(duckdb.sql(sys.argv[1]).fetchall(), default=str))"
        return json.loads(self.call(READERS, "-c", script, sql).stdout)

    def assert_near(self, found, expected, share):
        self.assertIsNotNone(found)
        self.assertLessEqual(abs(found - expected), abs(expected) * share, f"{found} is not {expected}")

    def assert_one_warning(self, stderr, words):
        self.assertEqual(len(warnings(stderr)), 1, stderr.decode())
        self.assertIn(words, warnings(stderr)[0])
