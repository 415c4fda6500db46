"""Runs the tests of this folder, under boot.py: a few at a time, and then the disruptive ones alone."""

import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "blackbox"))
import kube  # noqa: E402
from harness import chosen  # noqa: E402

AT_ONCE = 3


def run(test):
    outcome = unittest.TestResult()
    test.run(outcome)
    problems = [trace for _, trace in outcome.errors + outcome.failures + outcome.skipped]
    print("\n".join([f"{test.id()} ... {'FAIL' if problems else 'ok'}", *problems]), flush=True)
    return not problems


def main():
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{word}*" for word in sys.argv[1:]] or None
    tests = chosen(loader.discover(str(Path(__file__).parent)))
    kube.install()
    disruptive = [test for test in tests if getattr(test, "is_disruptive", False)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        passed = list(pool.map(run, [test for test in tests if test not in disruptive]))
    passed += map(run, disruptive)
    print(f"{sum(passed)} of {len(passed)} passed on the cluster")
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
