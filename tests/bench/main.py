"""Runs the benchmarks whose names contain one of the given words, or all."""

import resource
import sys

import of_agent
import of_collector
import of_store
from measure import Bench

BENCHMARKS = [
    of_agent.footprint,
    of_agent.threads,
    of_agent.million_steps,
    of_agent.delay,
    of_agent.relay,
    of_agent.slowdown,
    of_agent.inside,
    of_agent.parse,
    of_collector.ingest,
    of_collector.fleet,
    of_collector.long_run,
    of_store.requests,
    of_store.no_service,
    of_store.many_runs,
    of_store.usage,
]

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print("| Work | Measured | Target | |\n|---|---|---|---|")
    for benchmark in BENCHMARKS:
        if any(word in benchmark.__name__ for word in sys.argv[1:] or [""]):
            with Bench() as bench:
                benchmark(bench)
