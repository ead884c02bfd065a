"""The host RAM forecast beside the measured peak of whole runs on CPU ranks.

The forecast must never be below the peak, and at most 20% + 0.3 GiB above it.
Three of the forecast's constants were adjusted with these runs in view, so they are no independent test of it.
"""

import json
import random
import sys

from common import deep_store, peak_held_gib, print_machine, print_row

from fsdpqlora.testing import flags, scratch, use_scratch_home, write_jsonl

COLUMNS = ("width", "layers", "vocabulary", "context", "batch", "adapter rank", "ranks", "steps")
RUNS = [
    ("135m", 2, 8000, 64, 1, 8, 1, 2),
    ("135m", 12, 8000, 256, 2, 64, 2, 2),
    ("135m", 4, 128000, 512, 1, 16, 1, 2),
    ("135m", 6, 8000, 2048, 1, 8, 1, 2),
    ("135m", 8, 8000, 64, 1, 256, 3, 2),
    ("135m", 3, 8000, 96, 1, 32, 4, 2),
    ("1b", 60, 8000, 8, 1, 8, 2, 2),
    ("1b", 2, 8000, 128, 4, 32, 1, 2),
    ("1b", 6, 32000, 32, 1, 128, 2, 2),
    ("1b", 3, 8000, 256, 1, 8, 2, 2),
    ("7b", 1, 8000, 256, 1, 16, 1, 2),
    ("70b", 1, 8000, 64, 1, 64, 1, 2),
    ("70b", 3, 8000, 8, 1, 16, 2, 2),
    ("135m", 8, 8000, 512, 2, 16, 2, 60),
]


def uneven_rows(context):
    lengths = random.Random(0).choices(range(1, context // 2), k=400)
    return write_jsonl([{"question": "Shout.", "answer": "!" * length} for length in lengths])


def compare(shape, layers, vocabulary, context, batch, lora_rank, ranks, steps):
    """The forecast and the peak of a run, in GiB. A short run's rows fill the context, and a long one's vary."""
    dataset = "dummy" if steps == 2 else uneven_rows(context)
    store, output = deep_store(shape, layers, vocabulary), scratch()
    options = flags(context_length=context, batch_size=batch, lora_rank=lora_rank, world_size=ranks, output_dir=output)
    peak = peak_held_gib("train", store, *options, *flags(dataset=dataset, max_steps=steps, device="cpu"))
    return json.loads((output / "run.json").read_text())["plan"]["host_gib"], peak


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    print_row(*COLUMNS, "forecast", "measured", "within")
    misses = 0
    for run in RUNS:
        forecast, peak = compare(*run)
        within = peak <= forecast <= 1.2 * peak + 0.3
        print_row(*run, forecast, peak, "yes" if within else "NO")
        misses += not within
    sys.exit(misses > 0)
