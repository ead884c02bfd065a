"""SIGKILL workers and supervisors at seeded moments, and resume: `python benchmarks/random_kills.py [KILLS]`.

Kills are spread over quantizing, training and saving, four to a run. Every run must end with the store and the
adapter of a run that was never killed.
"""

import json
import os
import random
import shutil
import signal
import sys
import time
from itertools import cycle

from common import print_machine, print_row, random_checkpoint

import fsdpqlora
from fsdpqlora.machine import home
from fsdpqlora.testing import quietly, scratch, sums, use_scratch_home, wait_until
from fsdpqlora.weights.writer import digest

OPTIONS = {"world_size": 2, "max_steps": 14, "save_steps": 1, "lora_rank": 16, "lora_dropout": 0.1, "device": "cpu"}


def status(run, rank):
    path = run.path / f"logs/rank{rank}.status"
    return json.loads(path.read_text()) if path.exists() else {}


def kill_during(run, phase, victim, rng):
    """Kill `victim` a random moment after the run enters `phase`, and say where that found it."""
    wait_until(lambda: status(run, 1))
    if phase != "quantize":  # Let it get on a little, so that there is a checkpoint to go back to
        step = wait_until(lambda: status(run, 0).get("step")) + rng.randrange(3)
        wait_until(lambda: status(run, 0)["step"] >= step)
    wait_until(lambda: status(run, 0).get("phase") == phase)
    time.sleep(rng.uniform(0, {"quantize": 0.1, "train": 0.8, "save": 0.1}[phase]))
    found = status(run, 0)
    pid = int((run.path / "logs/supervisor.pid").read_text()) if victim == "supervisor" else status(run, victim)["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: run.state != "running")
    return found["phase"], found.get("step", "-")


def result(run):
    return digest(run.path / "adapter_model.safetensors"), digest(*sorted(home().glob("stores/*/tensors/*")))


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    model, rng, victims = random_checkpoint("1b", 1, vocabulary=512), random.Random(0), cycle([0, "supervisor", 1])
    with quietly():
        expected = result(fsdpqlora.train(model, sums(40), output_dir=scratch(), **OPTIONS))
        for _ in range(int(sys.argv[1] if sys.argv[1:] else 20) // 4):
            shutil.rmtree(home() / "stores")
            run = fsdpqlora.train(model, sums(40), output_dir=scratch(), detach=True, **OPTIONS)
            for phase in ["quantize", *rng.sample(["train", "save", rng.choice(["train", "save"])], 3)]:
                victim = next(victims)
                print_row(victim, *kill_during(run, phase, victim, rng), run.state, run.diagnosis["cause"])
                run.resume(detach=True)
            assert result(run.wait()) == expected and [line["step"] for line in run.metrics] == list(range(1, 15))
            print_row("the same store and adapter")
