"""Runs the black-box tests, and names each tier that could not run."""

import os
import sys
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import flatten


def split(suite, is_aside):
    tests = flatten(suite)
    return [unittest.TestSuite(test for test in tests if is_aside(test) == wanted) for wanted in (False, True)]


def main():
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{word}*" for word in sys.argv[1:]] or None
    # The cluster's tests mostly wait, so they run beside the others.
    rest, cluster = split(loader.discover(str(Path(__file__).parent)), lambda test: "test_cluster." in test.id())
    with ThreadPoolExecutor() as pool:
        aside = pool.submit(cluster.run, unittest.TestResult())
        outcome = unittest.TextTestRunner(verbosity=2).run(rest)
    for test, trace in aside.result().failures + aside.result().errors:
        print(f"FAIL: {test.id()}\n{trace}")
        outcome.failures.append((test, trace))
    outcome.skipped += aside.result().skipped
    outcome.testsRun += aside.result().testsRun

    for reason, count in Counter(reason for _, reason in outcome.skipped).items():
        print(f"SKIPPED {count} tests of the tier {reason}")
    broken = {getattr(test, "test_case", test).id() for test, _ in outcome.failures + outcome.errors}
    skipped = len(outcome.skipped)
    print(f"{outcome.testsRun - len(broken) - skipped} passed, {len(broken)} failed, {skipped} skipped")
    if skipped and os.environ.get("CI") == "true":
        sys.exit("under CI=true every tier must run")
    sys.exit(1 if broken or not outcome.testsRun else 0)


if __name__ == "__main__":
    main()
