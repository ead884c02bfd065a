"""DPO: whether it learns, its speed beside TRL's `DPOTrainer`, and its memory beside supervised training.

python benchmarks/preferences.py learning GSM8K.jsonl [PAIRS HELD_OUT]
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
from against_trl import AS_PEER, BATCH, LEAN, run_peer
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


def learning(file, count=96, held_out=40):
    """DPO with no option, judged by stock transformers and PEFT."""
    chance = random.Random(0)
    pairs = [with_wrong_result(row, chance) for row in read(file)[: int(count) + int(held_out)]]
    with quietly():
        run = fsdpqlora.train(MODEL, pairs[: int(count)], output_dir=scratch())
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), plain_stack(MODEL, run.path)

    def log_probs():
        sides = [(one["prompt"], one[side]) for one in pairs[int(count) :] for side in ("chosen", "rejected")]
        return torch.tensor([log_prob(model, tokenizer, *side) for side in sides]).view(-1, 2)

    after = log_probs()
    with model.disable_adapter():
        before = log_probs()
    rewards = 0.1 * (after - before)
    margins = rewards[:, 0] - rewards[:, 1]
    print_row("steps", "held-out pairs won", "mean margin", "chosen replies' log-probability, before", "after")
    figures = [(margins > 0).float(), margins, before[:, 0], after[:, 0]]
    print_row(len(run.metrics), *(figure.mean().item() for figure in figures))


def ours(pairs):
    """Pairs a second, from the start of the reference pass to the end of the last step."""
    output, batch = scratch(), BATCH // (torch.cuda.device_count() or 1)
    words = flags(dataset=write_jsonl(pairs), output_dir=output, batch_size=batch, **AS_PEER)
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
        peak_held_gib(
            "train", store, *flags(dataset=write_jsonl(rows), output_dir=scratch(), batch_size=len(rows), lora_rank=64)
        )
        for rows in (sides, [one])
    ]
    print_row("supervised, held GiB", "DPO", "DPO over supervised")
    print_row(*held, held[1] / held[0])


if __name__ == "__main__":
    use_scratch_home()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print_machine()
    {"learning": learning, "speed": speed, "memory": memory}[sys.argv[1]](*sys.argv[2:])
