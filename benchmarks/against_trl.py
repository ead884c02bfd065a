"""fsdpqlora beside TRL + PEFT + bitsandbytes, on the CPU or on the GPUs. It needs `pip install trl`.

    python benchmarks/against_trl.py speed MODEL DATASET [STEPS CONTEXT REPEATS COMPILE]   # tokens/s
    python benchmarks/against_trl.py defaults MODEL KIND DATASET ROWS STEPS   # KIND: chats, system or plain
    python benchmarks/against_trl.py memory [SHAPE LAYERS]       # held memory and the time to the first step (7b 32)

Both learn from the same token ids, in the same steps, with the same adapter, type and cores. Only real tokens count.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from common import peak_held_gib, print_machine, print_row, random_checkpoint
from transformers import AutoTokenizer

import fsdpqlora
from fsdpqlora.machine import usable_cores
from fsdpqlora.testing import flags, real_templates, scratch, use_scratch_home, write_jsonl

BATCH, LORA_RANK = 8, 16
AS_PEER = {"lora_rank": LORA_RANK, "lora_alpha": 16, "lr": 2e-4, "lr_scheduler": "constant"}
LEAN = {"gradient_checkpointing": False, "max_length": None}  # By default it would cut rows at 1,024 tokens
TUNINGS = {  # name: (processes, rows in a micro-batch, options)
    "rows paired by length": (1, 2, LEAN),
    "packed": (1, BATCH, LEAN | {"padding_free": True}),
    "2 processes, a row a pass": (2, 1, LEAN),
    "2 processes, packed": (2, BATCH // 2, LEAN | {"padding_free": True}),
}


def ours(model, dataset, metered=False, **options):
    """Each step's metrics, the peak held GiB, and the seconds from the command to the first step."""
    output, started = scratch(), time.time()
    words = flags(dataset=dataset, output_dir=output, **AS_PEER, **options)
    held = peak_held_gib("train", model, *words, metered=metered)
    samples = map(json.loads, (output / "memory.jsonl").read_text().splitlines())
    began = next((sample["time"] for sample in samples if sample["phase"] == "train"), time.time())
    return fsdpqlora.Run(output).metrics, held, began - started


def run_peer(job, processes, metered=False):
    """What `peer_trl.py` notes of each step of `job`, and its peak held GiB."""
    output = scratch()
    (output / "job.json").write_text(json.dumps(job | {"output": str(output), "lora_rank": LORA_RANK}))
    command = ["env", f"OMP_NUM_THREADS={max(1, usable_cores() // processes)}", sys.executable]
    command += ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"] * (processes > 1)
    held = peak_held_gib(Path(__file__).with_name("peer_trl.py"), output / "job.json", command=command, metered=metered)
    return json.loads((output / "steps.json").read_text()), held


def peer(plan, processes, pass_rows, options, metered=False):
    """As `ours`, for the peer, on the steps that `plan` would take."""
    corpus, schedule = plan.run_spec.corpus, plan.run_spec.schedule()
    steps = [sorted(schedule.rows(step), key=corpus.lengths.__getitem__) for step in range(1, schedule.steps + 1)]
    if processes > 1:  # It deals out a micro-batch at a time, so this order gives each process a like share of a step
        order = [*range(0, len(steps[0]), 2), *range(1, len(steps[0]), 2)] if pass_rows > 1 else range(len(steps[0]))
        steps = [[rows[index] for index in order] for rows in steps]
    rows = [corpus[row] for rows in steps for row in rows]
    passes = len(steps[0]) // (processes * pass_rows)
    job = {
        "model": plan.run_spec.config.model_name,
        "dtype": "bfloat16" if plan.settings.precision == "bf16" else "float32",
        "rows": [{"input_ids": ids.tolist(), "labels": (ids * on - 100 * ~on).tolist()} for ids, on in rows],
        "options": options | {"per_device_train_batch_size": pass_rows, "gradient_accumulation_steps": passes},
    }
    job["options"] |= {"max_steps": schedule.steps}
    started = time.time()
    timed, held = run_peer(job, processes, metered)
    tokens = [int(corpus.lengths[rows].sum()) for rows in steps]
    return [line | {"tokens": n} for line, n in zip(timed, tokens, strict=True)], held, timed[0]["began"] - started


def rate(run):
    """Tokens a second, leaving out the first step."""
    return sum(line["tokens"] for line in run[0][1:]) / sum(line["seconds"] for line in run[0][1:])


def speed(model, dataset, steps=3, context=512, repeats=3, compile="auto", tunings=TUNINGS):
    """One run of each tuning picks the peer's best. Then ours, that and its defaults run in turn."""
    ranks = torch.cuda.device_count() or 1
    options = {
        "context_length": int(context),
        "batch_size": BATCH // ranks,
        "max_steps": int(steps),
        "compile": compile,
    }
    plan = fsdpqlora.plan(model, dataset, **options)
    possible = [name for name, tuning in tunings.items() if tuning[0] <= (torch.cuda.device_count() or 2)]
    tried = {name: peer(plan, *tunings[name]) for name in possible if possible[1:]}
    for name, run in tried.items():
        print_row(f"TRL, {name}", f"{rate(run):.0f} tokens/s in one run")
    best = max(tried, key=lambda name: rate(tried[name]), default=possible[0])
    runs = {"fsdpqlora": [], f"TRL, {best}": [], "TRL, defaults": []}
    for _ in range(int(repeats)):
        found = ours(model, dataset, **options), peer(plan, *tunings[best]), peer(plan, ranks, BATCH // ranks, {})
        for earlier, run in zip(runs.values(), found, strict=True):
            earlier.append(run)
    print_row("", "tokens/s", "each run", "ours over this", "losses")
    medians = {name: statistics.median(map(rate, found)) for name, found in runs.items()}
    for name, found in runs.items():
        losses = ", ".join(f"{line['loss']:.3f}" for line in found[0][0])
        print_row(
            name,
            round(medians[name]),
            [round(rate(run)) for run in found],
            medians["fsdpqlora"] / medians[name],
            losses,
        )


def data_of_kind(model, kind, dataset, n_rows):
    """A file of rows, and the options for them: eight-turn chats, or Alpaca's rows with a system prompt or without."""
    text = Path(dataset).read_text()
    if kind == "chats":
        chats = [chat for chat in map(json.loads, text.splitlines()) if len(chat["messages"]) == 16]
        return write_jsonl(chats[:n_rows]), {"chat_template": str(real_templates()["qwen3"])}
    rows = json.loads(text)
    options = {}
    if kind == "system":
        tokenizer = AutoTokenizer.from_pretrained(model)
        prose = " ".join(row["output"] for row in rows[-100:])
        options["system_prompt"] = tokenizer.decode(tokenizer(prose).input_ids[:1000])
    return write_jsonl(rows[:n_rows]), options


def defaults(model, kind, dataset, n_rows, steps):
    """The first steps of a run with default options, before and after each of the peer's tunings has taken them."""
    data, options = data_of_kind(model, kind, dataset, int(n_rows))
    options["max_steps"] = int(steps)
    plan = fsdpqlora.plan(model, data, **options)
    print_row(*(f"{name} {value}" for name, value in plan.to_dict()["training"].items() if "step" in name))
    # Without flash attention, a packed micro-batch costs the peer the square of its length
    names = [name for name in TUNINGS if kind != "system" or "packed" not in name]
    own = [ours(model, data, **options)]
    theirs = {name: peer(plan, *TUNINGS[name]) for name in names}
    own.append(ours(model, data, **options))

    print_row("trainer", "tokens/s", "largest difference from our loss")
    runs = [("fsdpqlora", run) for run in own] + [(f"TRL, {name}", run) for name, run in theirs.items()]
    for name, run in runs:
        difference = max(abs(one["loss"] - two["loss"]) for one, two in zip(own[0][0], run[0], strict=True))
        print_row(name, round(rate(run)), f"{difference:.3f}")
    print(f"{statistics.harmonic_mean(map(rate, own)) / max(map(rate, theirs.values())):.1f} times TRL at its best.")


def memory(shape="7b", layers=32):
    """Our first run includes quantizing. The others find the store built; the peer quantizes every time."""
    model = random_checkpoint(shape, int(layers))
    print_row("", "ranks", "held GiB", "seconds to the first step", "steps, s")
    for ranks in (1, 2)[: torch.cuda.device_count() or 2]:
        options = {"context_length": 8, "batch_size": 1, "world_size": ranks, "max_steps": 2}
        plan = fsdpqlora.plan(model, "dummy", **options)
        found = {
            "fsdpqlora": ours(model, "dummy", metered=True, **options),
            "TRL": peer(plan, ranks, 1, {}, metered=True),
        }
        for name, (steps, held, start) in found.items():
            print_row(name, ranks, held, round(start), [round(line["seconds"]) for line in steps])


if __name__ == "__main__":
    use_scratch_home()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print_machine()
    {"speed": speed, "defaults": defaults, "memory": memory}[sys.argv[1]](*sys.argv[2:])
