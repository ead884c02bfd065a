"""DPO: whether it learns, its speed beside TRL's `DPOTrainer`, and its memory beside supervised training.

python benchmarks/preferences.py learning GSM8K.jsonl
python benchmarks/preferences.py speed GSM8K.jsonl [STEPS REPEATS]
python benchmarks/preferences.py memory [SHAPE LAYERS]
"""

import json
import os
import random
import statistics
import sys
from pathlib import Path

import torch
from against_trl import BATCH, LEAN, LORA_RANK, run_peer
from common import deep_store, peak_held_gib, print_machine, print_row
from transformers import AutoTokenizer

import fsdpqlora
from fsdpqlora.machine import cpu_has_bf16
from fsdpqlora.testing import flags, plain_stack, quietly, scratch, use_scratch_home, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AHEAD = {"precompute_ref_log_probs": True}
TUNINGS = {  # name: (processes, pairs in a micro-batch, options)
    "a pair a pass": (1, 1, LEAN),
    "2 processes, a pair a pass": (2, 1, LEAN),
    "2 processes, 2 pairs a pass": (2, 2, LEAN),
    "2 processes, a pair a pass, reference first": (2, 1, LEAN | AHEAD),
}


def read(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def pair(question, chosen, rejected):
    sides = {"prompt": ("user", question), "chosen": ("assistant", chosen), "rejected": ("assistant", rejected)}
    return {name: [{"role": role, "content": text}] for name, (role, text) in sides.items()}


def with_wrong_result(row, chance):
    """The rejected solution ends on another number."""
    working, _, result = row["answer"].rpartition("#### ")
    wrong = abs(int(result.replace(",", "")) + chance.choice([-3, -2, -1, 1, 2, 3]))
    return pair(row["question"], row["answer"], f"{working}#### {wrong}")


@torch.no_grad()
def log_prob(model, tokenizer, prompt, reply):
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(prompt + reply, return_tensors="pt")["input_ids"]
    return model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[0, start:, None]).sum().item()


def learning(file):
    chance = random.Random(0)
    pairs = [with_wrong_result(row, chance) for row in read(file)[:340]]
    with quietly():
        run = fsdpqlora.train(MODEL, pairs[100:], output_dir=scratch(), batch_size=BATCH, lora_rank=LORA_RANK)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), plain_stack(MODEL, run.path)

    def gaps():
        sides = (
            [log_prob(model, tokenizer, one["prompt"], one[side]) for side in ("chosen", "rejected")]
            for one in pairs[:100]
        )
        return torch.tensor([chosen - rejected for chosen, rejected in sides])

    tuned = gaps()
    with model.disable_adapter():
        margins = 0.1 * (tuned - gaps())
    print_row("steps", "share of 100 held-out pairs whose chosen reply has the higher reward", "mean margin")
    print_row(len(run.metrics), (margins > 0).float().mean().item(), margins.mean().item())


def ours(pairs):
    """Pairs a second, from the start of the reference pass to the end of the last step."""
    output, batch = scratch(), BATCH // (torch.cuda.device_count() or 1)
    words = flags(dataset=write_jsonl(pairs), output_dir=output, lora_rank=LORA_RANK, batch_size=batch)
    peak_held_gib("train", MODEL, *words, metered=False)
    samples = read(output / "memory.jsonl")
    began, ended = (next(one["time"] for one in samples if one["phase"] == name) for name in ("reference", "train"))
    return len(pairs) / (ended - began + sum(line["seconds"] for line in fsdpqlora.Run(output).metrics))


def peer(pairs, processes, pass_rows, options):
    sizes = {"per_device_train_batch_size": pass_rows, "gradient_accumulation_steps": BATCH // (processes * pass_rows)}
    job = {"model": MODEL, "rows": pairs, "options": options | sizes | {"max_steps": len(pairs) // BATCH}}
    job["dtype"] = "bfloat16" if torch.cuda.is_available() or cpu_has_bf16() else "float32"
    steps, _ = run_peer(job, processes)
    before = steps[0]["making_seconds"] * ("precompute_ref_log_probs" in options)
    return len(pairs) / (before + sum(line["seconds"] for line in steps))


def speed(file, steps=3, repeats=3):
    """The rejected reply solves another question, so the two sides share only their prompt."""
    rows = read(file)[: BATCH * int(steps) + 1]
    pairs = [pair(row["question"], row["answer"], other["answer"]) for row, other in zip(rows, rows[1:], strict=False)]
    fsdpqlora.quantize(MODEL)
    tried = {}
    for name, tuning in TUNINGS.items():
        tried[name] = peer(pairs, *tuning)
        print_row(f"TRL, {name}", f"{tried[name]:.2f} pairs/s in one run")
    best = max(tried, key=tried.get)
    runs = [(ours(pairs), peer(pairs, *TUNINGS[best])) for _ in range(int(repeats))]
    now, theirs = map(statistics.median, zip(*runs, strict=True))
    print_row("fsdpqlora", f"TRL, {best}", "ours over this", "each run")
    print_row(now, theirs, now / theirs, [(round(one, 2), round(other, 2)) for one, other in runs])


def memory(shape="7b", layers=32):
    """One step on one pair of about 64 tokens a side, and one on its two sides as supervised rows."""
    store, one = deep_store(shape, int(layers)), pair("Which is it?", "a" * 32, "b" * 32)
    sides = [{"messages": one["prompt"] + one[side]} for side in ("chosen", "rejected")]
    held = [
        peak_held_gib("train", store, *flags(dataset=write_jsonl(rows), output_dir=scratch(), batch_size=len(rows)))
        for rows in (sides, [one])
    ]
    print_row("supervised, held GiB", "DPO", "DPO over supervised")
    print_row(*held, held[1] / held[0])


if __name__ == "__main__":
    use_scratch_home()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print_machine()
    {"learning": learning, "speed": speed, "memory": memory}[sys.argv[1]](*sys.argv[2:])
