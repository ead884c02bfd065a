"""Count the work of a step on the GPU path, with no GPU: `python benchmarks/count_step.py`.

The meta device stands for the card: its tensors have shapes and no data, and the code takes its GPU branches. The job
is Llama-2-70B at adapter rank 16, with 8 examples of 2,048 tokens, as `plan` sets it up for one RTX 4090.
"""

import sys
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from unittest.mock import patch

import torch
from common import print_machine, print_row
from torch._inductor.scheduler import Scheduler
from torch.multiprocessing.reductions import StorageWeakRef

import fsdpqlora
from fsdpqlora.compat import TorchDispatchMode, tree_leaves
from fsdpqlora.config.settings import FAST_PATHS, Settings
from fsdpqlora.kernels import attention, matmul
from fsdpqlora.model.adapters import trained_parameters
from fsdpqlora.model.attention import ExampleBounds, choose_attention
from fsdpqlora.parallel.assembly import mapped_model
from fsdpqlora.parallel.policy import apply_policy
from fsdpqlora.testing import CountingLink, empty_70b, llama_2_70b, use_scratch_home
from fsdpqlora.training.loop import train_step
from fsdpqlora.training.splits import Split
from fsdpqlora.training.state import new_state
from fsdpqlora.training.trainer import Trainer

EXAMPLES, LENGTH = 8, 2048
TOKENS = EXAMPLES * LENGTH
OURS = [matmul.quantized_matmul, matmul.quantized_matmul_backward]
OURS = {op._opoverload: op._init_fn for op in OURS + [attention.flash_attention, attention.flash_attention_backward]}


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Counting(TorchDispatchMode):
    """Sorts every op that reaches the card. It looks inside our own ops, so their GPU branches run too."""

    def __init__(self):
        super().__init__()
        self.counts, self.weights = Counter(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op._opname
        if op in OURS:
            with self:
                return OURS[op](*args, **kwargs)
        inputs = tensors((args, kwargs))
        to_host = name == "_to_copy" and kwargs.get("device") == torch.device("cpu")
        if (to_host or name == "_local_scalar_dense") and args[0].is_meta:
            self.counts["syncs"] += 1
            return torch.ones(args[0].shape, dtype=args[0].dtype) if to_host else 1
        result = op(*args, **kwargs)
        if any(tensor.is_meta for tensor in tensors(result)) and not op.is_view and name != "_unsafe_view":
            self.count(name, args, kwargs, inputs, tensors(result))
        return result

    def count(self, name, args, kwargs, inputs, outputs):
        if name == "_to_copy" and args[0].is_cpu:
            self.counts["syncs"] += not kwargs.get("non_blocking")
            self.counts["weight bytes"] += args[0].nbytes * (args[0].dtype == torch.uint8 or args[0].ndim == 1)
        elif name == "dequantize_4bit":
            self.weights.add(StorageWeakRef(outputs[0].untyped_storage()))
            self.counts["dequantizing bytes"] += sum(tensor.nbytes for tensor in inputs + outputs)
        elif name in ("mm", "addmm", "addmm_", "bmm"):
            if name == "mm" and StorageWeakRef(args[1].untyped_storage()) in self.weights:
                self.counts["frozen multiply-adds"] += len(args[0]) * args[1].numel()
        elif "attention" not in name and "empty" not in name:
            self.counts["other bytes"] += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in inputs + outputs)


def built(plan, blocks, settings):
    model = mapped_model(empty_70b(blocks), plan.run_spec.base.spec, settings)
    choose_attention(model, packed=True)
    apply_policy(model, lambda name, like: torch.empty(like.shape), settings, notify=sys.exit)
    return model


def count_step(plan, blocks, **changes):
    """The counts of a run's second step."""
    settings = replace(plan.settings, device="meta", compile=False, **changes)
    weights, activations = CountingLink(torch.device("meta")), CountingLink(torch.device("meta"))
    with (
        patch("fsdpqlora.parallel.policy.link_to", return_value=weights),
        patch("fsdpqlora.parallel.blocks.link_to", return_value=activations),
        patch("fsdpqlora.parallel.policy.follow_blocks"),  # There are no pages to read ahead
        patch("fsdpqlora.training.loss.logit_transform", return_value=lambda logits: logits),
        patch("torch.autocast", lambda *args, **kwargs: nullcontext()),  # Meta has none, and all is in bf16 already
        patch("torch.is_autocast_enabled", return_value=False),
    ):
        model = built(plan, blocks, settings)
        trainer, state = Trainer(model, plan.run_spec.config, settings), new_state(trained_parameters(model))
        state.optimizer.step = lambda: None  # One fused kernel with no sync, which meta lacks
        examples = Split(plan.run_spec.corpus, plan.run_spec.config).examples(plan.run_spec.schedule(1).rows(1))
        for _ in range(2):
            weights.n_bytes = 0
            with Counting() as counting:
                train_step(trainer, state, examples, rate=1e-4)
    return counting.counts + Counter({"weight bytes": weights.n_bytes})


class Counted(Exception):
    """The graphs are known, so the block need not run."""


def compiled_bytes(plan):
    """What the fused kernels of one checkpointed block read and write, as Inductor schedules them for a CPU."""
    found, codegen = [], Scheduler.codegen

    def count(scheduler):
        found.extend(node.get_read_write_buffers_sizes() for node in scheduler.nodes if not node.is_extern())
        return codegen(scheduler)

    block = built(plan, 1, Settings(precision="bf16", recomputed_blocks=1, compile=True)).model.layers[0]
    hidden, rotation = (torch.zeros(1, TOKENS, width, dtype=torch.bfloat16) for width in (8192, 128))
    bounds = ExampleBounds([LENGTH] * EXAMPLES, hidden.device)
    with (
        patch.object(Scheduler, "codegen", count),
        patch.object(matmul, "weight_rows", side_effect=Counted),
        suppress(Counted),
        torch.autocast("cpu", torch.bfloat16, cache_enabled=False),
    ):
        block(hidden, position_embeddings=(rotation, rotation.clone()), example_bounds=bounds)
    return sum(found)


def block_bytes(plan, **changes):
    """The bytes that a block adds to a step: for dequantizing, and for all else outside matmuls and attention."""
    counts = [count_step(plan, blocks, **changes) for blocks in (2, 3)]
    return [counts[1][kind] - counts[0][kind] for kind in ("dequantizing bytes", "other bytes")]


def main():
    """Print the tables, and say whether the targets are met."""
    options = {"context_length": LENGTH, "batch_size": EXAMPLES, "lora_rank": 16, "use_gradient_checkpointing": True}
    plan = fsdpqlora.plan(llama_2_70b(), "dummy", gpus="1x4090", host_gib=125, **options)
    size, streamed = plan.work.size, plan.settings.offloaded_blocks * plan.work.size.block_bytes
    print(plan.settings)
    plain = {"plain_paths": tuple(FAST_PATHS), "mlp_tile": 0, "offload_activations": False}
    print_row("path", "frozen matmuls, in a block's weights a token", "crossings of a streamed byte", "host syncs")
    for name, changes in (("plain", plain), ("tuned", {})):
        counts = count_step(plan, size.blocks, **changes)
        uses = counts["frozen multiply-adds"] / (TOKENS * size.blocks * size.block_weights)
        print_row(name, f"{uses:.3f}", counts["weight bytes"] / streamed, counts["syncs"])
    print_row("GB that a block moves in a step", "dequantizing", "all else outside matmuls and attention")
    eager = block_bytes(plan, mlp_tile=0)
    for name, sizes in (("plain", block_bytes(plan, **plain)), ("tuned, eager", eager)):
        print_row(name, *(n_bytes / 1e9 for n_bytes in sizes))
    print_row("tuned, compiled", eager[0] / 1e9, compiled_bytes(plan) / 1e9)
    return plan.fits and uses <= 2.75 and counts["weight bytes"] <= 2 * streamed and counts["syncs"] == 1


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    sys.exit(not main())
