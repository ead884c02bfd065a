"""What checking a built 7B store adds to the time from the command to the first step.

A start checks the store a few times: when it opens the model, plans and loads. We count those checks in one start, and
time them beside the whole. The first start after a store was copied or touched must read all of it once.
"""

import json
import shutil
import time
from unittest.mock import patch

from common import deep_store, peak_held_gib, print_machine, print_row

import fsdpqlora
from fsdpqlora.testing import flags, scratch, use_scratch_home
from fsdpqlora.weights import store as stores

if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    store, output = shutil.copytree(deep_store("7b", 32), scratch() / "store"), scratch()  # A copy has no shared files
    seconds = []
    for _ in range(2):
        started = time.monotonic()
        assert stores.is_whole(store)
        seconds.append(time.monotonic() - started)
    with patch.object(stores, "damaged_files", wraps=stores.damaged_files) as checks:
        fsdpqlora.plan(store, "dummy", context_length=8)
    count, started = checks.call_count + 2, time.time()  # `train` also looks for weights, and the rank loads
    peak_held_gib(
        "train",
        store,
        *flags(dataset="dummy", context_length=8, batch_size=1, max_steps=1, lora_rank=8, output_dir=output),
        metered=False,
    )
    samples = map(json.loads, (output / "memory.jsonl").read_text().splitlines())
    whole = next(sample["time"] for sample in samples if sample["phase"] == "train") - started
    print_row("to the first step, s", "checks", "their time, s", "share", "once after a copy, s")
    print_row(whole, count, count * seconds[1], f"{count * seconds[1] / whole:.1%}", seconds[0])
