"""The held memory of a full fine-tune in fp16 on three ranks: `python benchmarks/full_finetune.py MODEL DATASET`.

The fixed runtime is what the same command holds with a tiny model. The sharded state is 16 bytes a parameter.
"""

import json
import sys

from common import peak_held_gib, print_machine, print_row

from fsdpqlora import Run
from fsdpqlora.testing import flags, scratch, tiny_model, use_scratch_home

OPTIONS = {"train_type": "full", "precision": "fp16_autocast", "world_size": 3, "max_steps": 2, "device": "cpu"}

if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    options = flags(context_length=48, batch_size=1, lr=1e-5, **OPTIONS)  # Short, because a CPU only emulates fp16
    runtime = peak_held_gib("train", tiny_model(), *options, *flags(dataset="dummy", output_dir=scratch()))
    held = peak_held_gib("train", sys.argv[1], *options, *flags(dataset=sys.argv[2], output_dir=(output := scratch())))
    plan = json.loads((output / "run.json").read_text())["plan"]
    state = sum(plan["breakdown_gib"]["host"]["train"][cause] for cause in ("adapters", "optimizer"))
    print_row("state GiB", "runtime GiB", "held GiB", "forecast GiB", "held less runtime, over state", "steps")
    print_row(state, runtime, held, plan["host_gib"], (held - runtime) / state, Run(output).metrics)
