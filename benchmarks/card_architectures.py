"""Every architecture that `architectures.py` trains, on simulated cards: a streamed step, and generation over two.

Both are in float32, beside a CPU's. Give names to try only those.
"""

import multiprocessing
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import transformers
from architectures import NAMES, described

from fsdpqlora.base.opening import open_base
from fsdpqlora.config import Config
from fsdpqlora.config.settings import Settings
from fsdpqlora.simulation.machine import simulated_cards
from fsdpqlora.testing import on_ranks, tiny_model, use_scratch_home
from fsdpqlora.testing.architectures import tiny_architecture
from fsdpqlora.testing.cards import beside_cpu, step_gradients


def outcome(name):
    try:
        folder = tiny_architecture(name)
        open_base(Config(str(folder)))
    except Exception as error:
        return "not trained on a CPU either", described(error)
    try:
        with simulated_cards():
            [found] = on_ranks(1, partial(beside_cpu, folder))
    except Exception as error:
        return "fails", str(error)
    return "matches" if found["error"] < 1e-3 and found["same replies"] else "differs", found


def main(names):
    use_scratch_home()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    step_gradients(open_base(Config(str(tiny_model()))), Settings())  # So that the workers inherit every import
    counts = Counter()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        for name, (verdict, detail) in zip(names, pool.map(outcome, names), strict=True):
            counts[verdict] += 1
            print(f"{name}: {verdict}: {detail}", flush=True)
    print(dict(counts))
    return bool(counts["fails"] or counts["differs"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
