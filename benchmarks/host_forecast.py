"""The host RAM forecast beside the measured peak of whole runs on CPU ranks: `host_forecast.py SEED [COUNT]`.

The forecast must never be below the peak, and at most 20% + 0.3 GiB above it. The settings are drawn by the seed, so a
seed that nobody has tried is an independent test.
"""

import json
import random
import shutil
import sys

from common import SHAPES, peak_held_gib, print_machine, print_row, random_checkpoint

from fsdpqlora import quantize
from fsdpqlora.testing import flags, scratch, use_scratch_home, write_jsonl

CHOICES = {
    "architecture": ["llama", "qwen3", "gemma2"],
    "width": ["135m", "0.5b", "1b", "7b"],
    "layers": [2, 4, 8, 12],
    "vocabulary": [8000, 32000, 128000, 256000],
    "context": [64, 256, 1024, 2048, 4096],
    "batch": [1, 2, 4],
    "adapter rank": [8, 16, 64, 128],
    "ranks": [1, 2, 3],
    "steps": [2, 2, 24],
}
MOST_WORK = 1.2e12  # Weights times tokens, which two cores get through in about a minute


def draw(generator):
    """Settings that do not take too long."""
    while True:
        run = {name: generator.choice(values) for name, values in CHOICES.items()}
        hidden, mlp, *_ = SHAPES[run["width"]]
        weights = hidden * (run["layers"] * (4 * hidden + 3 * mlp + 4 * run["context"]) + run["vocabulary"])
        if weights < 8e8 and weights * run["context"] * run["batch"] * run["ranks"] * run["steps"] < MOST_WORK:
            return run


def uneven_rows(context):
    lengths = random.Random(0).choices(range(1, context // 2), k=400)
    return write_jsonl([{"question": "Shout.", "answer": "!" * length} for length in lengths])


def compare(architecture, shape, layers, vocabulary, context, batch, lora_rank, ranks, steps):
    """The plan and the peak of a run, in GiB. A short run's rows fill the context, and a long one's vary."""
    dataset = "dummy" if steps == 2 else uneven_rows(context)
    model, output = random_checkpoint(shape, layers, vocabulary, architecture), scratch()
    options = flags(context_length=context, batch_size=batch, lora_rank=lora_rank, world_size=ranks, output_dir=output)
    peak = peak_held_gib("train", model, *options, *flags(dataset=dataset, max_steps=steps, device="cpu"))
    plan = json.loads((output / "run.json").read_text())["plan"]
    for folder in (quantize(model), model, output):
        shutil.rmtree(folder)
    return plan, peak


def main(seed, count=10):
    use_scratch_home()
    print_machine()
    print_row(*CHOICES, "forecast", "measured", "within")
    generator, misses = random.Random(seed), 0
    for run in (draw(generator) for _ in range(count)):
        plan, peak = compare(*run.values())
        within = peak <= plan["host_gib"] <= 1.2 * peak + 0.3
        print_row(*run.values(), plan["host_gib"], peak, "yes" if within else "NO")
        misses += not within
    return misses > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
