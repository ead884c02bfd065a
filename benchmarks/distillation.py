"""Distillation: what it gains over the same rows alone, and the teacher's memory and speed at 7B shape.

python benchmarks/distillation.py quality GSM8K
python benchmarks/distillation.py memory
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from common import deep_store, peak_held_gib, print_machine, print_row
from transformers import AutoTokenizer

import fsdpqlora
from fsdpqlora.commands.teaching import Scoring
from fsdpqlora.example import Example
from fsdpqlora.testing import flags, plain_stack, quietly, scratch, stock_model, use_scratch_home

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M"


@torch.no_grad()
def reply_log_probs(model, tokenizer, row):
    """The model's whole distribution at each token of a row's reply."""
    chat = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids
    ids = tokenizer.apply_chat_template(chat).input_ids[:-1]  # The template ends with a newline, which no model writes
    return model(torch.tensor([ids])).logits[0, len(prompt) - 1 : -1].log_softmax(dim=1)


def quality(dataset):
    """The KL divergence from the unquantized teacher, by stock transformers and PEFT over the whole vocabulary."""
    rows = [json.loads(line) for line in Path(dataset).read_text().splitlines()]
    training, prompts, held_out = rows[:96], [{"question": row["question"]} for row in rows[96:144]], rows[-16:]
    with quietly():
        alone = fsdpqlora.train(STUDENT, training, chat_template=TEACHER, output_dir=scratch())
        taught = fsdpqlora.train(STUDENT, training, teacher=TEACHER, output_dir=scratch())
        options = {"init_adapter": alone.path, "max_new_tokens": 48, "examples_per_step": 6}
        on_policy = fsdpqlora.train(STUDENT, prompts, teacher=TEACHER, output_dir=scratch(), **options)
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    teacher = stock_model(TEACHER)
    targets = [reply_log_probs(teacher, tokenizer, row) for row in held_out]
    students = {
        "untuned": None,
        "96 rows, no teacher": alone.path,
        "96 rows and the teacher": taught.path,
        "96 rows, no teacher; then 48 prompts on-policy": on_policy.path,
    }
    print_row("student", "KL a token", "its standard error over rows")
    for name, adapter in students.items():
        model = plain_stack(STUDENT, adapter)
        pairs = zip(held_out, targets, strict=True)
        by_row = torch.stack(
            [(p.exp() * (p - reply_log_probs(model, tokenizer, row))).sum(1).mean() for row, p in pairs]
        )
        print_row(name, f"{by_row.mean():.3f}", f"{by_row.std() / len(by_row) ** 0.5:.3f}")


def memory():
    """One step on 128 random tokens. The teacher's pass is timed once it is loaded, as a step is."""
    large, small = deep_store("7b", 32), deep_store("1b", 22)
    options = {"dataset": "dummy", "dataset_samples": 2, "context_length": 64, "examples_per_step": 2}
    runs = {"7B alone": (large, {}), "1B alone": (small, {}), "7B teaches 1B": (small, {"teacher": large})}
    print_row("run", "forecast GiB", "held GiB")
    for name, (model, more) in runs.items():
        forecast = fsdpqlora.plan(model, **options, **more).to_dict()["host_gib"]
        print_row(name, forecast, peak_held_gib("train", model, *flags(output_dir=scratch(), **options, **more)))

    with quietly():
        [step] = fsdpqlora.train(large, output_dir=scratch(), **options).metrics
    run_spec = fsdpqlora.plan(small, teacher=large, **options).run_spec
    scoring = Scoring(run_spec)
    scoring.trainer = scoring._load()
    scoring.confirm_store()
    started = time.monotonic()
    scoring.score([Example(run_spec.corpus.sides(row)) for row in range(2)])
    seconds = time.monotonic() - started
    print(f"Scoring took {seconds:.1f} s, and training {step['seconds']:.1f} s: {step['seconds'] / seconds:.1f} times.")


if __name__ == "__main__":
    use_scratch_home()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print_machine()
    {"quality": quality, "memory": memory}[sys.argv[1]](*sys.argv[2:])
