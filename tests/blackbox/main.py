"""Runs the black-box tests, and names each tier that could not run."""

import os
import sys
import unittest
from collections import Counter
from pathlib import Path


def main():
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{word}*" for word in sys.argv[1:]] or None
    outcome = unittest.TextTestRunner(verbosity=2).run(loader.discover(str(Path(__file__).parent)))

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
