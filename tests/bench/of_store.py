"""What a store costs: its requests, and its commands as it fills."""

import json
import time

from measure import Bench, row

from harness import AGENT, BINARIES, TRAINMETER, stepping  # isort: skip
import minio  # isort: skip
from proxy import Proxy  # isort: skip
from standin import gpus  # isort: skip

WINDOW_S = 240
FLUSH_TIMEOUT_S = 10


def behind_a_proxy(bench: Bench) -> tuple[Proxy, str]:
    proxy = Proxy(minio.endpoint())
    bench.callback(proxy.close)
    bench.env |= minio.variables() | {"AWS_ENDPOINT_URL": proxy.url}
    return proxy, minio.new_bucket()


def requests(_: Bench) -> None:
    """Of two collectors side by side, after their agents have started. A young run is sealed more often than most."""
    with Bench() as few, Bench() as many:
        proxies = []
        for bench, agents in [(few, 8), (many, 80)]:
            proxy, bucket = behind_a_proxy(bench)
            url, flags = bench.collector("--store", f"s3://{bucket}")[1], "--seconds 600 --batch-seconds 1 --paced"
            bench.start(BINARIES / "trainmeter-load", "--collector", url, "--agents", agents, *flags.split())
            proxies.append(proxy)
        time.sleep(150)
        before = [proxy.requests for proxy in proxies]
        time.sleep(WINDOW_S)
        usual, wide = (
            86_400 // WINDOW_S * (proxy.requests - then) for proxy, then in zip(proxies, before, strict=True)
        )
    row("S3 requests a day, for a live run of 64 and of 640 GPUs", f"{usual:,} and {wide:,}", "20,000", usual <= 20_000)


def no_service(_: Bench) -> None:
    """Each agent runs `sleep`, and they all end together."""
    figures = []
    for count in (16, 128):
        with Bench() as bench:
            proxy, bucket = behind_a_proxy(bench)
            flags = ["--store", f"s3://{bucket}", "--run-id", "it", "--agents", count, "--rank"]
            ends_s = time.time() + 10 + count / 4
            job = ["sh", "-c", f"sleep $(({round(ends_s)} - $(date +%s)))"]
            for agent in [bench.start(TRAINMETER, "run", *flags, rank, "--", *job) for rank in range(count)]:
                agent.wait()
            figures.append((proxy.requests / count, time.time() - ends_s))
            result = json.loads(minio.request("GET", f"{bucket}/it/result/result.json"))
            assert (result["status"], len(result["attempts"])) == ("succeeded", count)
    (few, _), (many, late_s) = figures
    row(
        "S3 requests for each agent with no service, of 16 and of 128",
        f"{few:.0f} and {many:.0f}; the last of the 128 ends {late_s:.0f} s after its job",
        f"the same; {FLUSH_TIMEOUT_S} s",
        many < 1.25 * few and late_s < FLUSH_TIMEOUT_S,
    )


def many_runs(_: Bench) -> None:
    """The runs have a hundred names. Each figure is the middle one of three."""
    figures = []
    for count in (10_000, 100_000):
        with Bench() as bench:
            job = [
                "--name",
                "name-0",
                "--",
                "sh",
                "-c",
                'for s in $(seq 20); do echo "step $s loss 1"; sleep 0.01; done',
            ]
            bench.call(TRAINMETER, "run", "--run-id", "0", *job)
            result = (bench.folder / "trainmeter-runs/0/result/result.json").read_text()
            for number in range(1, count):
                (folder := bench.folder / f"trainmeter-runs/{number}/result").mkdir(parents=True)
                (folder / "result.json").write_text(result.replace("name-0", f"name-{number % 100}"))
            bench.call(TRAINMETER, "run", "--", "true")
            commands = [
                [TRAINMETER, "list"],
                [TRAINMETER, "gate", "name-0"],
                [AGENT, "run", "--collector", bench.collector()[1], "--", "true"],
                [TRAINMETER, "run", "--", "true"],
            ]
            figures.append([sorted(bench.timed_s(*command) for _ in range(3))[1] for command in commands])
    works = ["`list`", "`gate`", "A run's end, through a collector,", "A run's end, with no service,"]
    for work, few_s, many_s in zip(works, *figures, strict=True):
        row(f"{work} in a store of 10,000 and of 100,000 runs", f"{few_s:.2f} and {many_s:.2f} s", "1 s", many_s <= 1)


def usage(bench: Bench) -> None:
    """Of 10,000 runs with 8 GPUs each, in 20 teams and on 500 nodes. Each figure is the middle one of three."""
    bench.env |= gpus("healthy=1 gpus=8") | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "TRAINMETER_NODE": "node-0"}
    bench.call(TRAINMETER, "run", "--run-id", "0", "--label", "team=team-0", "--", *stepping(200))
    result = (bench.folder / "trainmeter-runs/0/result/result.json").read_text()
    for number in range(1, 10_000):
        (folder := bench.folder / f"trainmeter-runs/{number}/result").mkdir(parents=True)
        own = result.replace("team-0", f"team-{number % 20}").replace("node-0", f"node-{number // 20}")
        (folder / "result.json").write_text(own)
    bench.call(TRAINMETER, "run", "--", "true")
    commands = [["usage", "--by", "team"], ["nodes"], ["nodes", "node-7"]]
    times_s = [sorted(bench.timed_s(TRAINMETER, *words, "--since", "30d") for _ in range(3))[1] for words in commands]
    row(
        "`usage`, `nodes` and `nodes NAME` for 10,000 runs",
        "{:.2f}, {:.2f} and {:.2f} s".format(*times_s),
        "1 s",
        max(times_s) <= 1,
    )
