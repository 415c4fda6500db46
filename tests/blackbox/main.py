"""Runs the black-box tests whose names contain one of the given words, and names each tier that could not run.

Most tests wait more than they compute, so several classes run at once, each in a process of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from harness import chosen

AT_ONCE = int(os.environ.get("TEST_AT_ONCE", "3"))
# These fill the processors, and would slow the clocks and timeouts that other tests check. Each list has a turn.
HUNGRY = [
    ["test_delivery.Chaos", "test_logs.Saved", "test_pages.Pages", "test_report.Report"],
    ["test_frameworks.Frameworks"],
    ["test_inside.Meter", "test_inside.Faults", "test_inside.Tuning"],
    ["test_accept.Slurm", "test_accept.Nodes"],
    ["test_cluster.Cluster"],
    ["test_nfs.Nfs"],
    ["test_arm64.Arm64"],
]


def run_here(report, tests):
    outcome = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(tests))
    broken = {getattr(test, "test_case", test).id() for test, _ in outcome.failures + outcome.errors}
    Path(report).write_text(json.dumps([sorted(broken), [reason for _, reason in outcome.skipped]]))


def run_apart(name):
    """What a class has printed, its tests that failed, and the reasons of those that were skipped."""
    began = time.monotonic()
    with tempfile.NamedTemporaryFile() as report, tempfile.TemporaryFile() as log:
        env = {**os.environ, "TEST_CLASS": name, "TEST_REPORT": report.name}
        subprocess.call([sys.executable, "-B", *sys.argv], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        log.seek(0)
        printed = f"--- {name}, {time.monotonic() - began:.0f} s\n{log.read().decode(errors='replace')}"
        broken, skipped = json.loads(report.read() or json.dumps([[f"{name}, which crashed"], []]))
    print(printed, flush=True)
    return printed, broken, skipped


def main():
    loader, classes = unittest.TestLoader(), defaultdict(list)
    loader.testNamePatterns = [f"*{word}*" for word in sys.argv[1:]] or None
    for test in chosen(loader.discover(str(Path(__file__).parent))):
        classes[test.id().rpartition(".")[0]].append(test)
    if "TEST_CLASS" in os.environ:
        return run_here(os.environ["TEST_REPORT"], classes[os.environ.pop("TEST_CLASS")])

    outcomes = []
    for turn in [sorted(classes.keys() - set(chain(*HUNGRY))), *HUNGRY]:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            outcomes += pool.map(run_apart, [name for name in turn if name in classes])

    # Failures once more, where people look.
    print(*(printed for printed, broken, _ in outcomes if broken), sep="\n")
    broken = [name for _, names, _ in outcomes for name in names]
    skipped = Counter(reason for _, _, reasons in outcomes for reason in reasons)
    for reason, count in skipped.items():
        print(f"SKIPPED {count} tests of the tier {reason}")
    passed = sum(map(len, classes.values())) - len(broken) - skipped.total()
    print(
        *(f"FAILED {name}\n" for name in broken),
        f"{passed} passed, {len(broken)} failed, {skipped.total()} skipped",
        sep="",
    )
    if skipped and os.environ.get("CI") == "true":
        sys.exit("under CI=true every tier must run")
    sys.exit(1 if broken or not classes else 0)


if __name__ == "__main__":
    main()
