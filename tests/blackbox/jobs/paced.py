"""Reports steps of a batch at an exact pace: paced.py BATCH STEP_S [STEPS]. It runs out of memory past 500."""

import json
import os
import sys
import time

batch, step_s, steps = int(sys.argv[1]), float(sys.argv[2]), int((*sys.argv, 20)[3])
if batch > 500:
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")
began = time.time()
with open(os.environ["TRAINMETER_EVENTS"], "a", buffering=1) as events:
    for step in range(1, steps + 1):
        time.sleep(max(0, began + step * step_s - time.time()))
        print(json.dumps({"step": step, "samples": batch, "time": began + step * step_s}), file=events)
