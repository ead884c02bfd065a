"""Llama-2-70B's whole shape, from a stand-in for the hub to two optimizer steps on two ranks.

`python benchmarks/whole_70b.py [LAYERS]` needs 60 GB of disk. The shards are made on demand, and the connection breaks
once. The second run finds the store built, and has the default adapter.
"""

import json
import shutil
import sys
import threading
import time
from functools import partial

import torch
from common import config_folder, peak_held_gib, print_machine, print_row, random_values

from fsdpqlora import Run
from fsdpqlora.machine import home
from fsdpqlora.model.skeleton import skeleton, slots_of
from fsdpqlora.testing import MadeOnDemand, flags, scratch, stand_in_hub, use_scratch_home
from fsdpqlora.weights.downloads import folder_bytes
from fsdpqlora.weights.writer import header_of

SHARD_BYTES, CONTEXT = 10**10, 8


def chunks(header, shapes):
    yield header
    yield from (piece.view(torch.uint8).numpy().data for piece in random_values(shapes))


def repository(layers):
    """The files of the model, in shards as large as the published ones."""
    folder, shards = config_folder("70b", layers), [{}]
    for name, slot in slots_of(skeleton(folder)).items():
        if header_of(shards[-1] | (spec := {name: (torch.bfloat16, slot.shape)}))[1] > SHARD_BYTES:
            shards.append({})
        shards[-1] |= spec
    files, weight_map = {}, {}
    for number, specs in enumerate(shards, 1):
        filename, (header, size) = f"model-{number:05}-of-{len(shards):05}.safetensors", header_of(specs)
        shapes = {name: shape for name, (_, shape) in specs.items()}
        files[filename] = MadeOnDemand(len(header) + size, partial(chunks, header, shapes))
        weight_map |= dict.fromkeys(specs, filename)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return files | {file.name: file for file in folder.iterdir()}


def follow_disk(sizes):
    while True:
        sizes.append(folder_bytes(home()))
        time.sleep(1)


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    print_row("adapter rank", "forecast GiB", "held GiB", "to step 1, s", "steps, s", "losses", "sent GB", "disk GB")
    threading.Thread(target=follow_disk, args=(sizes := [],), daemon=True).start()
    with stand_in_hub({"org/70b": repository(int(sys.argv[1]) if sys.argv[1:] else 80)}) as hub:
        hub.break_after = 15 * 10**9
        for lora_rank in (8, 16):
            output, started, hub.sent, sizes[:] = scratch(), time.time(), 0, []
            options = flags(
                context_length=CONTEXT, batch_size=1, lora_rank=lora_rank, world_size=2, max_steps=2, output_dir=output
            )
            held = peak_held_gib("train", "org/70b", "--dataset", "dummy", *options)
            samples = map(json.loads, (output / "memory.jsonl").read_text().splitlines())
            waited = next(sample["time"] for sample in samples if sample["phase"] == "train") - started
            steps = Run(output).metrics
            seconds, losses = (", ".join(f"{line[key]:.4g}" for line in steps) for key in ("seconds", "loss"))
            forecast = json.loads((output / "run.json").read_text())["plan"]["host_gib"]
            print_row(lora_rank, forecast, held, round(waited), seconds, losses, hub.sent / 1e9, max(sizes) / 1e9)
            shutil.rmtree(output)
