"""Trains a small network to tell two interleaved spirals apart, in plain Python.

    trainmeter run -- python3 examples/train.py

The only line for trainmeter is the one that writes to $TRAINMETER_EVENTS.
"""

import argparse
import json
import math
import os
import random
import time

HIDDEN = 32
BATCH = 128
LEARNING_RATE = 0.5

Point = tuple[float, float]


def spiral_example(rng: random.Random) -> tuple[Point, int]:
    label = rng.randrange(2)
    radius = rng.uniform(0.2, 2.0)
    angle = 2.5 * radius + math.pi * label + rng.gauss(0, 0.2)
    return (radius * math.cos(angle), radius * math.sin(angle)), label


class Network:
    """One hidden layer. Each unit has two input weights, a bias and an output weight."""

    def __init__(self, rng: random.Random) -> None:
        self.units = [[rng.gauss(0, scale) for scale in (2, 2, 2, 0.1)] for _ in range(HIDDEN)]

    def train_step(self, batch: list[tuple[Point, int]]) -> float:
        """Takes one step of gradient descent and returns the batch's mean loss."""
        gradients = [[0.0] * 4 for _ in self.units]
        loss = 0.0
        for (x, y), label in batch:
            hidden = [math.tanh(wx * x + wy * y + bias) for wx, wy, bias, _ in self.units]
            logit = sum(h * unit[3] for h, unit in zip(hidden, self.units, strict=True))
            probability = 0.5 + 0.5 * math.tanh(logit / 2)
            loss -= math.log(max(probability if label else 1 - probability, 1e-12))
            error = probability - label
            for h, unit, gradient in zip(hidden, self.units, gradients, strict=True):
                inner = error * unit[3] * (1 - h * h)
                for index, slope in enumerate((inner * x, inner * y, inner, error * h)):
                    gradient[index] += slope
        for unit, gradient in zip(self.units, gradients, strict=True):
            for index, slope in enumerate(gradient):
                unit[index] -= LEARNING_RATE * slope / len(batch)
        return loss / len(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on two spirals.")
    parser.add_argument("--seconds", type=float, default=15, help="how long to train")
    deadline = time.monotonic() + parser.parse_args().seconds

    rng = random.Random(0)
    network = Network(rng)
    step = 0
    with open(os.environ.get("TRAINMETER_EVENTS", os.devnull), "a", buffering=1) as events:
        while time.monotonic() < deadline:
            step += 1
            loss = network.train_step([spiral_example(rng) for _ in range(BATCH)])
            print(json.dumps({"step": step, "samples": BATCH, "loss": loss}), file=events)
            if step == 1 or step % 500 == 0:
                print(f"step {step:5}  loss {loss:.3f}")


if __name__ == "__main__":
    main()
