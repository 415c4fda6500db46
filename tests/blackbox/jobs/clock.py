"""The clock that a test job keeps for itself: when each step ended, and which followed an evaluation."""

import json
import os
import time


class Clock:
    def __init__(self):
        self.ends, self.after_evaluation = [], []

    def step(self):
        self.ends.append(time.time())

    def evaluation(self):
        self.after_evaluation.append(len(self.ends) + 1)

    def save(self):
        if os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK", "0")) == "0":
            with open("clock.json", "w") as file:
                json.dump(vars(self), file)
