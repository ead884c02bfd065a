"""Streaming over a link of a chosen speed: `python benchmarks/simulated_link.py`.

A step with resident weights gives the compute time. The link is then set so that a step's copies take half of that,
all of it and twice it. The step must take at most 1.1 times the larger of the two. One core computes, as a card
would, and the other is the host's.
"""

import statistics
import sys
import time
from unittest.mock import patch

import numpy as np
import torch
from common import deep_store, print_machine, print_row

from fsdpqlora.config.settings import Settings
from fsdpqlora.data.batching import collate
from fsdpqlora.model.adapters import fresh_values
from fsdpqlora.parallel.assembly import assemble
from fsdpqlora.testing import SimulatedLink, tiny_spec, use_scratch_home
from fsdpqlora.training.loss import summed_loss
from fsdpqlora.weights.store import Store

BLOCKS, TOKENS = 20, 128


def step_seconds(model):
    started = time.perf_counter()
    summed_loss(model, collate([(np.arange(TOKENS), np.arange(TOKENS) > 0)]), gradient_scale=1)
    return time.perf_counter() - started


def main(recomputed):
    store, link, within = Store(deep_store("135m", BLOCKS, 512)), SimulatedLink(), True
    with patch("fsdpqlora.parallel.policy.link_to", return_value=link):
        resident, streamed = (
            assemble(store, tiny_spec(store.path), fresh_values(0), Settings(recomputed_blocks=recomputed, **source))
            for source in ({}, {"weight_source": "streamed", "offloaded_blocks": BLOCKS})
        )
    for _ in range(2):
        link.n_bytes, compute = 0, step_seconds(resident)
        step_seconds(streamed)
    n_bytes = link.n_bytes
    for share in (0.5, 1, 2):
        rounds = []
        for _ in range(5):  # In turn, since the machine's own speed drifts
            compute = step_seconds(resident)
            link.seconds = lambda size, rate=share * compute / n_bytes: size * rate
            step = step_seconds(streamed)
            rounds.append((compute, share * compute, step, step / (max(1, share) * compute)))
        medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
        print_row("yes" if recomputed else "no", *medians)
        within &= medians[-1] <= 1.1
    return within


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    torch.set_num_threads(1)
    print_row("checkpointed", "compute, s", "link, s", "streamed step, s", "over the larger")
    sys.exit(not all([main(BLOCKS), main(0)]))
