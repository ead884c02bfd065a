"""A step beside its bare matmuls.

    python benchmarks/floor.py [SHAPE LAYERS TOKENS PRECISION [FLAG ...]]   # 1b 22 512 auto

The floor is the matmuls that the step must make, on weights that are ready: each block's Linears and the head forward
and backward, and the adapters'. It leaves out attention, dequantizing and everything that is done value by value.
The step is compiled, as `auto` would decide for a run of any length. Further flags go to `train`.
"""

import json
import statistics
import sys
import time

import torch
from common import deep_store, peak_held_gib, print_machine, print_row

from fsdpqlora import Run
from fsdpqlora.model.families import block_linears
from fsdpqlora.model.skeleton import skeleton
from fsdpqlora.ranks import compute_dtype
from fsdpqlora.testing import flags, scratch, use_scratch_home

LORA_RANK = 16


def matmul_seconds(rows, inner, columns, **like):
    """The time of `[rows, inner] @ [inner, columns]`, in whichever layout is faster."""
    left, right, best = torch.randn(rows, inner, **like), torch.randn(inner, columns, **like), []
    output = left @ right
    for operand in (right, right.T.contiguous().T):
        times = []
        for _ in range(3):
            started = time.perf_counter()
            torch.mm(left, operand, out=output)[0, 0].item()
            times.append(time.perf_counter() - started)
        best.append(statistics.median(times))
    return min(best)


def floor_seconds(model, tokens, **like):
    shapes = list(block_linears(model).values())
    total = 0
    for n_out, n_in in set(shapes):
        matmuls = [(tokens, n_in, n_out), (tokens, n_out, n_in)]
        for width in (n_in, n_out):
            matmuls += [(tokens, width, LORA_RANK), (tokens, LORA_RANK, width), (LORA_RANK, tokens, width)]
        total += shapes.count((n_out, n_in)) * sum(matmul_seconds(*sizes, **like) for sizes in matmuls)
    vocabulary, hidden = model.get_output_embeddings().weight.shape
    return (
        total + matmul_seconds(tokens, hidden, vocabulary, **like) + matmul_seconds(tokens, vocabulary, hidden, **like)
    )


def share_of_floor(store, tokens, precision, *more):
    """Train, print the table, and return the floor's time over the step's."""
    output, tokens = scratch(), int(tokens)
    options = flags(context_length=tokens // 2, batch_size=2, max_steps=4, lora_rank=LORA_RANK, world_size=1)
    options += flags(dataset="dummy", precision=precision, output_dir=output)
    options += flags(compile=True) * ("--compile" not in more)
    peak_held_gib("train", store, *options, *more, metered=False)
    settings = json.loads((output / "run.json").read_text())["plan"]["settings"]
    step = statistics.median(line["seconds"] for line in Run(output).metrics[1:])
    floor = floor_seconds(
        skeleton(store), tokens, device=settings["device"], dtype=compute_dtype(settings["precision"])
    )
    print_row("precision", "step, s", "floor, s", "share of the floor's rate", "recomputed blocks", "compiled")
    print_row(
        settings["precision"], step, floor, f"{floor / step:.0%}", settings["recomputed_blocks"], settings["compile"]
    )
    return floor / step


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    shape, layers, tokens, precision, *more = sys.argv[1:] or ("1b", 22, 512, "auto")
    share_of_floor(deep_store(shape, int(layers)), tokens, precision, *more)
