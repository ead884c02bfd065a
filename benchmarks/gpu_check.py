"""Check the CUDA path on a real card, with no download: `python benchmarks/gpu_check.py [CHECK ...]`.

Each check runs in a process of its own. With one card, two ranks share it over gloo; with two, they use NCCL.
With no card, every check that a CPU can make runs at a tiny size. The tests do that, so that this file keeps working.
"""

import json
import os
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import replace
from functools import partial
from io import StringIO
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from against_trl import LEAN as KEEPING
from against_trl import TUNINGS, ours, peer, rate, speed
from common import deep_store, peak_held_gib, print_machine, print_row, random_checkpoint
from floor import share_of_floor
from torch.distributed.device_mesh import DeviceMesh
from tuned_path import compare_paths

import fsdpqlora
from fsdpqlora import testing
from fsdpqlora.commands.checking import self_checked
from fsdpqlora.commands.doctor import doctor
from fsdpqlora.config import Config
from fsdpqlora.config.settings import FAST_PATHS, Settings
from fsdpqlora.data.batching import collate
from fsdpqlora.data.masks import ChatFormat
from fsdpqlora.data.tokenizer import load_tokenizer
from fsdpqlora.errors import GIB
from fsdpqlora.machine import CUDA_CONTEXT
from fsdpqlora.model.adapters import fresh_values, trained_parameters
from fsdpqlora.parallel.assembly import assemble
from fsdpqlora.planning.plan import rates_text
from fsdpqlora.planning.resources import find_resources
from fsdpqlora.ranks import compute_dtype, local
from fsdpqlora.testing import flags
from fsdpqlora.training.checkpoints import load_checkpoint, save_checkpoint
from fsdpqlora.training.loop import accumulate_gradients, train_step
from fsdpqlora.training.loss import summed_loss
from fsdpqlora.training.splits import Split
from fsdpqlora.training.state import new_state
from fsdpqlora.training.trainer import Trainer

ON_GPU = bool(torch.cuda.device_count())
DEVICE = "cuda" if ON_GPU else "cpu"
generator = np.random.default_rng(0)
ROWS = [(generator.integers(2, 270, length), np.arange(length) >= length // 3) for length in (41, 5, 14)]
N_LABELS = sum(int(trained.sum()) for _, trained in ROWS)
TOLERANCE = {"fp32": 1e-4, "fp16_autocast": 0.02, "bf16": 0.15}  # Of each gradient, against a float32 reference
LEAN = {"recomputed_blocks": 2, "offloaded_blocks": 1, "offload_activations": True}
STREAMED = LEAN | {"weight_source": "streamed", "offloaded_blocks": 2, "mlp_tile": 32}


def compare(folder, settings, **options):
    """The loss's error and the worst gradient's, against transformers, bitsandbytes and PEFT in float32."""
    (model, theirs), precision = testing.trainable_pair(folder, settings, **options), settings.precision
    expected = testing.plain_loss(theirs, ROWS)
    (expected * 256).backward()
    loss = summed_loss(model, collate(ROWS, device=DEVICE), compute_dtype(precision), 256 / N_LABELS) / N_LABELS
    error = abs(loss.item() - expected.item())
    assert error < TOLERANCE[precision] / 4, f"the loss is off by {error}"
    return error, testing.assert_same_gradients(model, theirs, TOLERANCE[precision])


def equality():
    """Nine architectures and the other training types, resident, offloaded, streamed and selectively checkpointed."""
    names = (*testing.ARCHITECTURES, "mixtral", "qwen3_moe") if ON_GPU else ("llama",)
    cases = [(testing.tiny_model(name, tied=name in ("gemma2", "gpt2")), {}) for name in names]
    cases += [(testing.tiny_model(), {"train_type": kind}) for kind in ("lora", "bnb_dora")]
    for precision in TOLERANCE:
        # Rounding sends a token to another expert now and then, so mixtures are compared in float32 alone
        usable = [case for case in cases if precision == "fp32" or case[0].name not in ("mixtral", "qwen3_moe")]
        errors = [
            compare(folder, Settings(DEVICE, 1, precision, **lean), **options)
            for (folder, options), lean in product(usable, ({}, LEAN, STREAMED, {"kept": "matmuls"}))
        ]
        print_row(precision, f"loss within {max(errors)[0]:.1e}", f"gradients within {np.max(errors, 0)[1]:.1e}")


def _sharded(folder, saved_adapter, backend, world_size, saves):
    if ON_GPU:
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    mesh, worst = DeviceMesh.from_group(dist.new_group(backend=backend), DEVICE), 0
    for kind, precision, lean in product(("qlora", "full"), ("fp32", "bf16"), ({}, LEAN)):
        settings = Settings(DEVICE, world_size, precision, **lean)
        with patch("fsdpqlora.parallel.assembly.make_mesh", return_value=mesh):
            model = testing.trainable(folder, settings, train_type=kind)
        parameters = trained_parameters(model)
        summed_loss(model, collate(ROWS, device=DEVICE), compute_dtype(precision), 1 / N_LABELS)
        adapter, format = (None, "plain") if kind == "full" else (saved_adapter, "nf4")
        testing.plain_loss(
            theirs := testing.plain_stack(folder, adapter, device=DEVICE, format=format), ROWS
        ).backward()
        expected = testing.stock_gradients(theirs)
        for name, parameter in parameters.items():
            mine = expected[name].chunk(world_size)[dist.get_rank()].cpu()
            error = ((parameter.grad.to_local().cpu() - mine).norm() / mine.norm()).item()
            on_host = kind == "full" and lean and ".layers.0." in name
            assert parameter.to_local().is_cuda == (ON_GPU and not on_host) and error < TOLERANCE[precision], (
                name,
                error,
            )
            worst = max(worst, error * (precision == "fp32"))
        if kind == "qlora":
            codes = local(model.model.layers[0].mlp.up_proj.base_layer.codes)
            assert codes.is_cuda == (ON_GPU and not lean) and not (ON_GPU and codes.is_pinned())
        state = new_state(parameters)
        state.optimizer.step()
        before = [tensor.to_local().clone() for tensor in state.tensors().values()]
        save_checkpoint(state, saves)
        dist.barrier()
        state.optimizer.step()
        load_checkpoint(state, saves / "step-00000000")
        assert all(torch.equal(a, b.to_local()) for a, b in zip(before, state.tensors().values(), strict=True))
    return worst


def sharding():
    """FSDP2 on CUDA, with offloaded rows left in the store, and a full fine-tune partly on the host."""
    folder = testing.tiny_model()
    for world_size, backend in (
        (1, "nccl" if ON_GPU else "gloo"),
        (2, "nccl" if torch.cuda.device_count() > 1 else "gloo"),
    ):
        task = partial(_sharded, folder, testing.tiny_adapter(folder), backend, world_size, testing.scratch())
        print_row(
            f"{world_size} rank(s) on {backend}", f"gradients within {max(testing.on_ranks(world_size, task)):.1e}"
        )


@contextmanager
def card_of(gib):
    """Fill the first card, so that another process finds about `gib` of it."""
    if not ON_GPU:
        yield
        return
    torch.cuda.empty_cache()
    ballast = torch.empty(max(0, torch.cuda.mem_get_info()[0] - int(gib * GIB)), dtype=torch.uint8, device=DEVICE)
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


def _forecast_row(shape, layers, vocabulary, **options):
    store, output = deep_store(shape, layers, vocabulary, DEVICE), testing.scratch()
    with card_of(24):
        words = flags(dataset="dummy", max_steps=3, world_size=1, output_dir=output, **options)
        held = peak_held_gib("train", store, *words)
    record, last = json.loads((output / "run.json").read_text()), fsdpqlora.Run(output).metrics[-1]
    plan, settings = record["plan"], record["plan"]["settings"]
    measured = record["measured"]["device_gib"] + ON_GPU * CUDA_CONTEXT / GIB
    layout = f"{settings['offloaded_blocks']} offloaded, {settings['recomputed_blocks']} recomputed"
    layout += ", activations on the host" * settings["offload_activations"] + f", {settings['tokens_per_pass']} a pass"
    speed = f"{last['tokens'] / last['seconds']:,.0f} tokens/s"
    speed += f" ({last['seconds']:.1f} s, estimate {plan['estimated_step_seconds']:.1f})"
    print_row(
        f"{shape} x {layers}",
        *flags(**options),
        layout,
        "GPU",
        plan["device_gib"],
        measured,
        "host",
        plan["host_gib"],
        held,
        speed,
    )
    return not record["retried"] and measured <= plan["device_gib"] and held <= plan["host_gib"]


def forecasts():
    """Whole runs on a card cut down to 24 GiB: forecast, then measured, in GiB."""
    if not ON_GPU:
        assert _forecast_row("135m", 1, 512, context_length=16, batch_size=1)
        return
    within = [
        _forecast_row("1b", 22, 128000, context_length=1024, batch_size=4, lora_dropout=0.1, precision="fp16_autocast"),
        _forecast_row("7b", 32, 32000, context_length=2048, batch_size=2),
        _forecast_row("70b", 80, 32000, context_length=2048, batch_size=2, lora_rank=16),
    ]
    assert all(within), within


def two_card_70b():
    """One of two ranks of the 70B run at rank 64. A fake process group stands in for the other."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    options = {"context_length": 2048, "batch_size": 2, "gpus": "2x24", "host_gib": 32}
    plan = fsdpqlora.plan(deep_store("70b", 80, device=DEVICE), "dummy", **options)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    model = assemble(plan.run_spec.base.store(), plan.run_spec.base.spec, fresh_values(0), plan.settings)
    state, trainer = new_state(trained_parameters(model)), Trainer(model, Config("70b"), plan.settings)
    for _ in range(2):
        started = time.monotonic()
        accumulate_gradients(trainer, Split(plan.run_spec.corpus, plan.run_spec.config).examples([0, 1, 2, 3]))
        state.optimizer.step()
        state.optimizer.zero_grad()
        torch.cuda.synchronize()
    tensors = (sum(plan.need.device["train"].values()) - plan.need.device["train"]["runtime"]) / GIB
    allocated, reserved = torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB
    print_row(plan.settings, f"{time.monotonic() - started:.1f} s a step")
    print_row(
        "tensors", tensors, allocated, "with runtime", plan.need.device_peak / GIB, reserved + 2 * CUDA_CONTEXT / GIB
    )
    assert reserved + 2 * CUDA_CONTEXT / GIB <= plan.need.device_peak / GIB


def out_of_memory():
    """The card shrinks after planning. `auto` retries; with nothing left on `auto`, the run gets its verdict."""
    store = deep_store("1b", 22, device=DEVICE)
    fixed = {"use_gradient_checkpointing": False, "use_cpu_offload": False, "tokens_per_pass": 4096}
    for options in ({}, fixed):
        options = options | {"context_length": 1024, "batch_size": 4, "max_steps": 2, "world_size": 1}
        run = fsdpqlora.train(store, "dummy", output_dir=testing.scratch(), detach=True, **options)
        with card_of(5):
            testing.wait_until(lambda run=run: run.state != "running")
        retried = json.loads((run.path / "run.json").read_text())["retried"]
        print_row(run.state, f"retried: {retried}", run.diagnosis and run.diagnosis["message"].splitlines()[0])
        assert (
            run.diagnosis["cause"] == "cuda_memory"
            if "tokens_per_pass" in options
            else retried and run.state == "finished"
        )


def commands():
    """doctor, train, resume, evaluate and generate, on every card."""
    if ON_GPU:
        doctor()
    folder, rows = testing.tiny_model(), testing.sums(32)
    run = fsdpqlora.train(folder, rows, output_dir=testing.scratch(), max_steps=10, batch_size=4, lr=3e-3)
    with nullcontext() if ON_GPU else testing.unsupervised():  # Other tests supervise these on a CPU
        scores = run.resume(max_steps=20).evaluate(rows, precision="fp32")
    assert len(run.metrics) == 20 and scores["tuned"]["loss"] < scores["base"]["loss"]
    chat, plain = ChatFormat(load_tokenizer(folder)), testing.plain_stack(folder, run.path, device=DEVICE)
    ids = torch.tensor([chat.prompt_ids([{"role": "user", "content": "3 + 3?"}])], device=DEVICE)
    expected = chat.tokenizer.decode(
        plain.generate(input_ids=ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True
    )
    assert run.generate("3 + 3?", max_new_tokens=12, precision="fp32", stream=False) == expected
    print_row(
        f"loss {scores['base']['loss']:.2f} to {scores['tuned']['loss']:.2f}", "greedy text equals the plain stack's"
    )


def generate_70b():
    """A 70B on a card cut down to 24 GiB, with the blocks that do not fit streamed."""
    store = deep_store("70b", 80, device=DEVICE)
    with card_of(24):
        for _ in range(2):
            started = time.monotonic()
            fsdpqlora.generate(store, "Hello", max_new_tokens=4, stream=False, world_size=1)
    print_row(f"{(time.monotonic() - started) / 4:.1f} s a token")


def against_trl():
    """Tokens a second beside TRL's trainer, on rows of uneven length. It needs `pip install trl`."""
    model = random_checkpoint("1b", 22) if ON_GPU else testing.tiny_model()
    rows = [{"question": "a" * (40 + n * 37 % 200), "answer": "b" * (20 + n * 53 % 700)} for n in range(200)]
    sizes = {"context": 1024, "steps": 8} if ON_GPU else {"context": 280, "steps": 2}
    speed(model, testing.write_jsonl(rows), repeats=1, tunings={"packed": TUNINGS["packed"]}, **sizes)


def self_check():
    """The self-check passes every path, and measures the links."""
    config = Config("any")
    paths = [path for path in FAST_PATHS if path != "peer" or torch.cuda.device_count() > 1]
    check = self_checked(find_resources(config), config, paths).check
    for path, found in check.paths.items():
        print_row(path, found["verdict"], found["detail"])
    print_row(rates_text(check.rates))
    assert check.rates and not check.turned_off(config)


def tuned_path():
    """Compiled, checkpointed and streamed on every card, against the plain path in float32."""
    rows = [{"question": "?" * n, "answer": "!" * (n + 1)} for n in range(1, 65)]
    found = compare_paths(testing.tiny_model(), rows, steps=8, batch_size=4, world_size=-1, gpu_blocks=0)
    print_row(*(f"{name}: {value}" for name, value in found.items() if name != "run"))
    assert found["loss error"] < 1e-4 and not found["recompiles"] and not found["kernels built again"]


def host_syncs():
    """A streamed step with offloaded activations waits for the card once, by torch's own detector."""
    plan = fsdpqlora.plan(deep_store("1b", 6, device=DEVICE), "dummy", world_size=1, gpu_blocks=0, batch_size=4)
    settings = replace(plan.settings, recomputed_blocks=6, offload_activations=True, compile=False)
    model = assemble(plan.run_spec.base.store(), plan.run_spec.base.spec, fresh_values(0), settings)
    trainer, state = Trainer(model, plan.run_spec.config, settings), new_state(trained_parameters(model))
    examples = Split(plan.run_spec.corpus, plan.run_spec.config).examples(plan.run_spec.schedule(1).rows(1))
    for mode in ("default", "default", "warn"):
        torch.cuda.set_sync_debug_mode(mode)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train_step(trainer, state, examples, rate=1e-4)
    places = [f"{warning.filename}:{warning.lineno}" for warning in caught if "synchronizing" in str(warning.message)]
    print_row(*places)
    assert len(places) == 1


def peers_8b():
    """At 8B shape and 2,048 tokens, 1.25 times the best peer. It needs `pip install trl liger-kernel unsloth`."""
    model = random_checkpoint("8b", 32, 128256)
    options = {"context_length": 2048, "batch_size": 2, "max_steps": 8, "world_size": 1}
    plan, rates = fsdpqlora.plan(model, "dummy", **options), {}
    kinds = {"TRL": {}, "TRL with Liger": {"use_liger_kernel": True}, "Unsloth": {"unsloth": True}}
    for (name, kind), keeping in product(kinds.items(), (KEEPING, {})):
        try:
            with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]):
                rates[name] = max(rates.get(name, 0), rate(peer(plan, 1, 2, kind | keeping)))
        except RuntimeError as error:  # Without checkpointing it may not fit
            print_row(name, str(error).strip().splitlines()[-1][:150])
    own = rate(ours(model, "dummy", compile=True, **options))
    for name, found in rates.items():
        print_row(name, f"{found:,.0f} tokens/s", f"ours {own:,.0f}", own / found)
    assert rates.keys() == kinds.keys() and own >= 1.25 * max(rates.values())


def floor_8b():
    """At 8B shape, two examples of 2,048 tokens reach 80% of the bare matmuls' rate."""
    assert share_of_floor(deep_store("8b", 32, 128256, DEVICE), 4096, 2048, "bf16") >= 0.8


def streamed_70b():
    """Streamed blocks of a 70B keep 90% of the speed of resident ones. There are as many as the card holds."""
    blocks = min(80, int((torch.cuda.mem_get_info()[0] / GIB - 13) / 0.5))
    store, options = deep_store("70b", blocks, device=DEVICE), {"context_length": 2048, "batch_size": 4, "max_steps": 4}
    options |= {"world_size": 1, "use_gradient_checkpointing": True, "tokens_per_pass": 8192, "compile": True}
    resident, streamed = (rate(ours(store, "dummy", gpu_blocks=count, **options)) for count in (blocks, 0))
    print_row(
        f"{blocks} blocks", f"resident {resident:,.0f} tokens/s", f"streamed {streamed:,.0f}", streamed / resident
    )
    assert streamed >= 0.9 * resident


ANYWHERE = (equality, sharding, commands, forecasts, against_trl)
NEED_A_CARD = (self_check, tuned_path, host_syncs, out_of_memory, two_card_70b, generate_70b)
NEED_A_CARD += (peers_8b, floor_8b, streamed_70b)
CHECKS = {check.__name__: check for check in ANYWHERE + NEED_A_CARD * ON_GPU}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        testing.use_scratch_home()
        with redirect_stderr(StringIO()):
            CHECKS[sys.argv[2]]()
        sys.exit()
    print_machine()
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: only the checks that a CPU can make.")
    failed = []
    environment = os.environ | {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    for name in sys.argv[1:] or CHECKS:
        print(f"\n{name}: {CHECKS[name].__doc__}", flush=True)
        failed += [name] * bool(subprocess.run([sys.executable, __file__, "--here", name], env=environment).returncode)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
