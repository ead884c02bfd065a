"""Whether the defaults learn as much as a tuned run, and whether a base model learns to stop with them.

python benchmarks/defaults.py grid MODEL DATA.jsonl ROWS [WORKERS]
python benchmarks/defaults.py stops CHATS.jsonl [ROWS]
"""

import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch
from common import print_machine, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer

import fsdpqlora
from fsdpqlora.testing import quietly, scratch, use_scratch_home

HELD_OUT = 32  # The rows after those that are trained
BASE = "HuggingFaceTB/SmolLM2-135M"


def read(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def validation_losses(model_name, rows, held_out, options):
    """Before and after a run with these options. Each run has a core to itself."""
    torch.set_num_threads(1)
    with quietly():
        model = fsdpqlora.load_model(model_name, context_length=2048, use_gradient_checkpointing=False, compile=False)
        metrics = fsdpqlora.fit(model, rows, eval_dataset=held_out, eval_steps=10**6, **options)
    return metrics[0]["eval_loss_before"], metrics[-1]["eval_loss"]


def grid(model_name, file, count, workers=2):
    """The defaults, and every other pairing of half, once and twice their rate and their examples in a step."""
    rows, held_out = read(file)[: int(count)], read(file)[int(count) :][:HELD_OUT]
    chosen = fsdpqlora.plan(model_name, rows).to_dict()["training"]
    default = chosen["examples_per_step"], chosen["lr"]
    sizes = [max(1, default[0] // 2) * factor for factor in (1, 2, 4)]
    rates = [default[1] * factor for factor in (0.5, 1, 2)]
    cells = list(product(sizes, rates))
    options = [{} if cell == default else {"examples_per_step": cell[0], "lr": cell[1]} for cell in cells]
    fsdpqlora.quantize(model_name)
    with ProcessPoolExecutor(int(workers), get_context("spawn")) as pool:
        found = list(pool.map(partial(validation_losses, model_name, rows, held_out), options))
    before = found[0][0]
    after = {cell: loss for cell, (_, loss) in zip(cells, found, strict=True)}
    print_row("examples in a step", *(f"{rate:g}" for rate in rates))
    for size in sizes:
        print_row(size, *(f"{after[size, rate]:.4f}" for rate in rates))
    share = (before - after[default]) / (before - min(after.values()))
    print(f"From {before:.4f}, the defaults {default} get {share:.1%} of the best fall.")


def stops(file, count=-20):
    """The base model, tuned with the Instruct model's template, and then asked the opening of the last 20 chats."""
    rows = read(file)
    with quietly():
        run = fsdpqlora.train(BASE, rows[: int(count)], chat_template=f"{BASE}-Instruct", output_dir=scratch())
        prompts = [row["messages"][:1] for row in rows[-20:]]
        ours = run.generate(prompts, max_new_tokens=100, stream=False)
        merged = run.merge(scratch() / "merged", dtype="float32")
    tokenizer, model = AutoTokenizer.from_pretrained(merged), AutoModelForCausalLM.from_pretrained(merged)
    stopped = 0
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        last = model.generate(**inputs, max_new_tokens=100, do_sample=False)[0, -1]
        stopped += tokenizer.decode(last) == "<|im_end|>"
    print_row("our longest reply, in tokens", "of 20, stock transformers stops on")
    print_row(max(len(tokenizer(reply).input_ids) for reply in ours), stopped)


if __name__ == "__main__":
    use_scratch_home()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print_machine()
    {"grid": grid, "stops": stops}[sys.argv[1]](*sys.argv[2:])
