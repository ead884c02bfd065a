"""The tuned path beside the plain one: `python benchmarks/tuned_path.py MODEL DATASET [STEPS]`.

Two ranks train in float32: compiled, checkpointed and streamed, then the same again, then with `--fast_paths false`.
"""

import json
import os
import statistics
import sys
from unittest.mock import patch

import torch
from common import print_machine, print_row

import fsdpqlora
from fsdpqlora.config.settings import Settings
from fsdpqlora.inference.tuned import load_for_generation, open_tuned
from fsdpqlora.machine import home
from fsdpqlora.testing import plain_stack, scratch, use_scratch_home


def built_kernels():
    return {(file, file.stat().st_mtime_ns) for file in (home() / "compiled").rglob("*.so")}


def compare_paths(model, dataset, steps=8, **options):
    """What the three runs show."""
    options = {"world_size": 2, "batch_size": 2, "precision": "fp32", "use_gradient_checkpointing": True} | options
    tuned = {"compile": True, "weight_source": "streamed"}

    def train(**more):
        with patch.dict(os.environ, TORCH_LOGS="recompiles"):
            return fsdpqlora.train(model, dataset, output_dir=scratch(), max_steps=int(steps), **options, **more)

    first, kernels = train(**tuned), built_kernels()
    second, plain = train(**tuned), train(fast_paths=False)
    plan = fsdpqlora.plan(model, dataset, max_steps=int(steps), **options)
    schedule, settings = (
        plan.run_spec.schedule(),
        json.loads((first.path / "run.json").read_text())["plan"]["settings"],
    )
    assert settings["compile"] and settings["offloaded_blocks"] and not settings["plain_paths"], settings
    assert "compile failed" not in "".join(file.read_text() for file in first.path.glob("logs/notices*"))

    ids = torch.tensor([plan.run_spec.corpus[0][0].tolist()])
    with torch.no_grad():
        own, stock = load_for_generation(open_tuned(first.path), Settings(), []), plain_stack(model, first.path)
        logit_error = (own(ids).logits - stock(ids).logits).abs().max().item()
    pairs = [pair for run in (first, second) for pair in zip(run.metrics, plain.metrics, strict=True)]
    runs = {"tuned": first, "tuned again": second, "plain": plain}
    return {
        "different lengths": len(
            {n for step in range(int(steps)) for n in plan.run_spec.corpus.lengths[schedule.rows(step + 1)]}
        ),
        "loss error": max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs),
        "logit error": logit_error,  # Against the result as transformers and PEFT load it
        "recompiles": sum(log.read_text().count("Recompiling function") for log in first.path.glob("logs/rank*.log")),
        "kernels built": len(kernels),
        "kernels built again": len(built_kernels() - kernels),
        "first step, seconds": {name: round(run.metrics[0]["seconds"], 1) for name, run in runs.items()},
        "later steps, seconds": {
            name: round(statistics.mean(line["seconds"] for line in run.metrics[1:]), 2) for name, run in runs.items()
        },
        "run": first.path,
    }


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    for name, value in compare_paths(*sys.argv[1:]).items():
        print_row(name, f"{value:.1e}" if isinstance(value, float) else value)
