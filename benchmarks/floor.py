"""A step beside its bare matmuls.

    python benchmarks/floor.py [SHAPE LAYERS TOKENS ROW_TOKENS PRECISION [eager] [profile]]   # 1b 22 2048 256 bf16

The floor is the matmuls that the step must make, on weights that are ready: each block's Linears and the head forward
and backward, and the adapters'. It leaves out attention, dequantizing and everything that is done value by value.
A callback times it after every step, in the rank's own process, so that the machine's drift cancels.
The step is compiled, as `auto` would decide for a run of any length. `profile` lists where its time goes.
"""

import resource
import statistics
import sys
import time
from collections import Counter

import torch
from common import deep_store, print_machine, print_row

import fsdpqlora
from fsdpqlora.model.families import block_linears
from fsdpqlora.model.skeleton import skeleton
from fsdpqlora.ranks import compute_dtype
from fsdpqlora.testing import quietly, scratch, use_scratch_home

LORA_RANK = 16
STEPS = 5


def matmul_seconds(rows, inner, columns, **like):
    """The time of `[rows, inner] @ [inner, columns]`, in whichever layout is faster."""
    left = torch.randn(rows, inner, **like)
    right = torch.randn(inner, columns, **like)
    output = left @ right
    medians = []
    for operand in (right, right.T.contiguous().T):
        times = []
        for _ in range(3):
            started = time.perf_counter()
            torch.mm(left, operand, out=output)[0, 0].item()
            times.append(time.perf_counter() - started)
        medians.append(statistics.median(times))
    return min(medians)


def step_matmuls(model, tokens):
    """How often a step makes a matmul of each size."""
    counts = Counter()
    for n_out, n_in in block_linears(model).values():
        counts.update([(tokens, n_in, n_out), (tokens, n_out, n_in)])
        for width in (n_in, n_out):
            counts.update([(tokens, width, LORA_RANK), (tokens, LORA_RANK, width), (LORA_RANK, tokens, width)])
    vocabulary, hidden = model.get_output_embeddings().weight.shape
    return counts + Counter([(tokens, hidden, vocabulary), (tokens, vocabulary, hidden)])


class Meter:
    """A callback that times the floor, counts page faults, and may profile the last step."""

    def __init__(self, matmuls, precision, profiles):
        self.matmuls = matmuls
        self.precision = precision
        self.profiles = profiles
        self.profiler = None
        self.faults = 0

    def __call__(self, event):
        if event.kind != "step":
            return
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - self.faults
        if self.profiler:
            self.profiler.stop()
            print_profile(self.profiler, event.metrics["seconds"])
        like = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": compute_dtype(self.precision)}
        floor = sum(count * matmul_seconds(*sizes, **like) for sizes, count in self.matmuls.items())
        event.log(floor=floor, page_faults=faults)
        if self.profiles and event.step == STEPS - 1:
            self.profiler = torch.profiler.profile(record_shapes=True)
            self.profiler.start()
        self.faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def print_profile(profiler, seconds):
    """The ops that take most time by themselves. Matmuls with an adapter's factor are listed apart."""
    totals = Counter()
    for event in profiler.key_averages(group_by_input_shape=True):
        is_narrow = "mm" in event.key and any(LORA_RANK in shape for shape in event.input_shapes)
        totals[event.key[:60] + (" (adapters)" if is_narrow else "")] += event.self_cpu_time_total / 1e6
    rows = totals.most_common(14)
    for name, own in [*rows, ("all else", seconds - sum(own for _, own in rows))]:
        print_row(name, own, f"{own / seconds:.1%}")


def share_of_floor(store, tokens, row_tokens, precision, *more):
    """Train, print the table, and return the median of the floor's time over the step's."""
    meter = Meter(step_matmuls(skeleton(store), int(tokens)), precision, "profile" in more)
    options = {"context_length": int(row_tokens), "batch_size": int(tokens) // int(row_tokens), "world_size": 1}
    options |= {"lora_rank": LORA_RANK, "precision": precision, "compile": "eager" not in more, "max_steps": STEPS}
    with quietly() as said:
        run = fsdpqlora.train(store, "dummy", output_dir=scratch(), callbacks=[meter], **options)
    print(*(line for line in said.getvalue().splitlines() if line.startswith("|")), sep="\n")
    print_row("step, s", "floor, s", "share of the floor's rate", "page faults")
    shares = []
    for line in run.metrics[1:]:
        shares.append(line["floor"] / line["seconds"])
        print_row(line["seconds"], line["floor"], f"{shares[-1]:.0%}", round(line["page_faults"]))
    return statistics.median(shares)


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    shape, layers, *rest = sys.argv[1:] or ("1b", 22, 2048, 256, "bf16")
    print(f"The median share is {share_of_floor(deep_store(shape, int(layers)), *rest):.0%}.")
