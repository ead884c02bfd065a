"""The plan's step time beside that of whole runs, once the self-check has measured the machine.

The forecast must be within 25%.
"""

import json
import statistics
import sys

from common import deep_store, peak_held_gib, print_machine, print_row

from fsdpqlora import Config, Run
from fsdpqlora.commands.checking import self_checked
from fsdpqlora.planning.resources import find_resources
from fsdpqlora.testing import flags, scratch, use_scratch_home

COLUMNS = ("width", "layers", "vocabulary", "context", "batch", "ranks", "checkpointed")
RUNS = [("135m", 30, 49152, 256, 1, 2, False), ("1b", 4, 32000, 512, 1, 1, True), ("7b", 2, 8000, 128, 2, 1, True)]
# The constants for CPUs were set on those three, and not on these
RUNS += [("135m", 12, 8000, 1024, 1, 1, False), ("0.5b", 8, 32000, 256, 2, 2, True), ("3b", 3, 8000, 512, 1, 2, False)]


def compare(shape, layers, vocabulary, context, batch, ranks, checkpointed):
    """The forecast and the median of three steps after the first, in seconds."""
    output, options = scratch(), flags(context_length=context, batch_size=batch, world_size=ranks, lora_rank=16)
    options += flags(dataset="dummy", max_steps=4, use_gradient_checkpointing=checkpointed, output_dir=output)
    peak_held_gib("train", deep_store(shape, layers, vocabulary), *options, metered=False)
    forecast = json.loads((output / "run.json").read_text())["plan"]["estimated_step_seconds"]
    return forecast, statistics.median(line["seconds"] for line in Run(output).metrics[1:])


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    config = Config("any")
    print(
        {
            name: f"{rate:.2g}"
            for name, rate in self_checked(find_resources(config), config, ["matmul"]).check.rates.items()
        }
    )
    print_row(*COLUMNS, "forecast, s", "measured, s", "error")
    errors = []
    for run in RUNS:
        forecast, measured = compare(*run)
        errors.append(forecast / measured - 1)
        print_row(*run, forecast, measured, f"{errors[-1]:+.0%}")
    sys.exit(max(map(abs, errors)) > 0.25)
