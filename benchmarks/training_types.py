"""Every training type on SmolLM2-135M and two ranks: `python benchmarks/training_types.py [TYPE ...]`.

Each takes two steps, is resumed for two more, and is loaded by the stock libraries.
"""

import shutil
import sys

import torch
from common import print_machine, print_row

import fsdpqlora
from fsdpqlora.config.settings import Settings
from fsdpqlora.inference.tuned import load_for_generation, open_tuned
from fsdpqlora.testing import scratch, stock_result, sums, unsupervised, use_scratch_home

MODEL = "HuggingFaceTB/SmolLM2-135M"
SHARED = {"device": "cpu", "precision": "fp32", "world_size": 2, "batch_size": 2, "eval_fraction": 0.1, "eval_steps": 4}
SHARED |= {"lr_scheduler": "constant"}
ADAPTER, NEW_BLOCKS = {"lora_rank": 8, "lora_alpha": 16, "lr": 1e-3}, {"expansion_rate": 0.1, "lr": 1e-3}
TYPES = dict.fromkeys(["qlora", "lora", "bnb_dora", "hqq_lora", "hqq_dora"], ADAPTER)
TYPES |= {"full": {"lr": 5e-5}, "bnb_llama_pro": NEW_BLOCKS, "hqq_llama_pro": NEW_BLOCKS}

if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    torch.set_num_threads(1)
    print_row("type", "validation loss before", "after", "steps", "largest logit error")
    for kind in sys.argv[1:] or TYPES:
        with unsupervised():
            run = fsdpqlora.train(
                MODEL, sums(40), train_type=kind, output_dir=scratch(), max_steps=2, **SHARED | TYPES[kind]
            )
            run.resume(max_steps=4)
        tuned, ids = open_tuned(run.path), torch.arange(500, 520)[None]
        models = load_for_generation(tuned, Settings(), []), stock_result(MODEL, run.path, tuned.base.spec.format)
        with torch.no_grad():
            error = (models[0](ids).logits - models[1](ids).logits).abs().max()
        before, after = run.metrics[0]["eval_loss_before"], run.metrics[-1]["eval_loss"]
        print_row(kind, before, after, len(run.metrics), f"{error:.1e}")
        assert after < before and error < 1e-3
        shutil.rmtree(run.path)
