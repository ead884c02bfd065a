"""Steps that wait for the store's disk, beside their forecast: `python benchmarks/slow_store.py`.

Half of the streamed blocks are taken not to fit in RAM, and each read of one of those is slowed to a set rate. The
other rates are measured, as the self-check does. The forecast must be within 25%. One core computes, as a card would.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from common import deep_store, print_machine, print_row

import fsdpqlora
from fsdpqlora.model.adapters import fresh_values
from fsdpqlora.parallel.assembly import assemble
from fsdpqlora.parallel.streaming import WeightStream
from fsdpqlora.planning.comparisons import measure_rates
from fsdpqlora.planning.speed import Rates, step_seconds
from fsdpqlora.testing import use_scratch_home
from fsdpqlora.training.loop import accumulate_gradients
from fsdpqlora.training.splits import Split
from fsdpqlora.training.trainer import Trainer

BLOCKS = 10
ROW_TOKENS = 64


@contextmanager
def slowed(stream, disk_rate, send=WeightStream._send):
    """A disk that reads one uncached block at a time. The read-ahead starts a read, and the stream waits for it."""
    disk = ThreadPoolExecutor(1)
    block_of = {part.data_ptr(): index for index, (_, parts) in enumerate(stream.copies) for part in parts.values()}
    reads = {}

    def start_read(index):
        if index in stream.uncached and index not in reads:
            reads[index] = disk.submit(time.sleep, len(stream.copies[index][0]) / disk_rate)

    def send_once_read(stream, index, after):
        start_read(index)
        if index in reads:
            reads.pop(index).result()
        return send(stream, index, after)

    with (
        patch("fsdpqlora.parallel.blocks._touch", lambda tensors: start_read(block_of[tensors[0].data_ptr()])),
        patch.object(WeightStream, "_send", send_once_read),
    ):
        yield


def compare(store, micro_batches):
    """Print a row for each rate of the disk, and return the largest error."""
    options = {"weight_source": "streamed", "use_gradient_checkpointing": True, "device": "cpu", "world_size": 1}
    options |= {"context_length": ROW_TOKENS, "tokens_per_pass": ROW_TOKENS, "examples_per_step": micro_batches}
    plan = fsdpqlora.plan(store, "dummy", **options)
    run_spec = plan.run_spec
    settings = replace(plan.settings, uncached_blocks=BLOCKS // 2)
    with patch.object(WeightStream, "__init__", autospec=True, side_effect=WeightStream.__init__) as made:
        model = assemble(run_spec.base.store(), run_spec.base.spec, fresh_values(0), settings)
    stream = made.call_args.args[0]
    trainer = Trainer(model, run_spec.config, settings)
    examples = next(Split(run_spec.corpus, run_spec.config).steps(run_spec.schedule()))
    accumulate_gradients(trainer, examples)

    uncached = sum(run_spec.base.size.frozen_bytes) / 2
    errors = []
    for disk_rate in (30e6, 10e6):
        rates = Rates(**measure_rates(settings), peer=1e9, disk=disk_rate)
        causes = step_seconds(plan.work, settings, None, 1, uncached, rates)
        times = []
        for _ in range(2):
            started = time.perf_counter()
            with slowed(stream, disk_rate):
                accumulate_gradients(trainer, examples)
            times.append(time.perf_counter() - started)
        forecast = sum(causes.values())
        errors.append(forecast / statistics.median(times) - 1)
        print_row(
            micro_batches,
            round(disk_rate / 1e6),
            forecast,
            causes["disk"],
            statistics.median(times),
            f"{errors[-1]:+.0%}",
        )
    return max(map(abs, errors))


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    torch.set_num_threads(1)
    store = deep_store("0.5b", BLOCKS, 512)
    print_row("micro-batches", "disk, MB/s", "forecast, s", "of which waiting for the disk", "measured, s", "error")
    sys.exit(max(compare(store, count) for count in (1, 4, 16)) > 0.25)
