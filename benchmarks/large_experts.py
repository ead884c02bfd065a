"""gpt-oss-120b and Qwen3-235B-A22B: two layers at their real width are trained, and each whole model is planned."""

import json
import math
import shutil
import sys
import time

import torch
from common import peak_held_gib, print_machine, print_row, random_values
from transformers import AutoConfig

from fsdpqlora import plan
from fsdpqlora.model.names import as_published
from fsdpqlora.model.skeleton import skeleton, slots_of
from fsdpqlora.testing import flags, llama_2_70b, scratch, tiny_tokenizer, use_scratch_home
from fsdpqlora.weights.writer import write_tensors

UNQUANTIZED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
MODELS = {
    # transformers' defaults for this architecture are the 120B's sizes
    "gpt-oss-120b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 36,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": UNQUANTIZED},
    },
    "Qwen3-235B-A22B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 94,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
        "vocab_size": 151936,
    },
}
ON_EXPERTS = {"lora_target_modules": "all,experts", "lora_expert_rank": 2}


def config_folder(name, **changes):
    folder = scratch()
    AutoConfig.for_model(**MODELS[name] | changes, dtype="bfloat16").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def mxfp4_tensors(name, shape):
    """The specs and the pieces of random experts in MXFP4, as gpt-oss is published."""
    experts, n_in, n_out = shape
    groups = (experts, n_out, n_in // 32)
    specs = {f"{name}_blocks": (torch.uint8, (*groups, 16)), f"{name}_scales": (torch.uint8, groups)}
    codes = [torch.randint(256, (math.prod(groups[1:]) * 16,), dtype=torch.uint8)] * experts
    return specs, [*codes, torch.full(groups, 127 - 7, dtype=torch.uint8)]  # Every scale is 2 ** -7


def two_layers(name):
    """A checkpoint of random weights, with the names and formats of the published one."""
    model = skeleton(folder := config_folder(name, num_hidden_layers=2))
    published = as_published(
        model, {key: torch.empty(slot.shape, device="meta") for key, slot in slots_of(model).items()}
    )
    shapes = {key: tuple(tensor.shape) for key, tensor in published.items()}
    packed = [mxfp4_tensors(key, shapes.pop(key)) for key in list(shapes) if len(shapes[key]) == 3]
    specs = {key: (torch.bfloat16, shape) for key, shape in shapes.items()}
    specs |= {key: spec for own, _ in packed for key, spec in own.items()}

    def pieces():
        yield from random_values(shapes)
        for _, own in packed:
            yield from own

    with (folder / "model.safetensors").open("wb") as file:
        write_tensors(file, specs, pieces())
    return folder


def train(model, **options):
    """The forecast and the peak in GiB, and the last step's seconds."""
    options |= {"output_dir": (output := scratch()), "dataset": "dummy", "context_length": 256, "max_steps": 2}
    peak = peak_held_gib("train", model, *flags(**options, world_size=2, batch_size=1, device="cpu", lora_rank=16))
    last = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])
    return json.loads((output / "run.json").read_text())["plan"]["host_gib"], peak, last["seconds"]


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    misses = 0
    print_row("two layers of", "adapters", "forecast GiB", "held GiB", "step seconds")
    for name in MODELS:
        model = two_layers(name)
        for label, options in (("Linears", {"lora_target_modules": "all"}), ("and experts", ON_EXPERTS)):
            forecast, peak, seconds = train(model, **options)
            print_row(name, label, forecast, peak, seconds)
            misses += peak > forecast
        shutil.rmtree(model)

    print_row("whole", "fits", "GPU GiB", "host GiB", "to cache", "disk GiB", "tokens/s", "limit", "seconds to plan")
    for name, folder in [*((name, config_folder(name)) for name in MODELS), ("Llama-2-70B", llama_2_70b())]:
        started = time.monotonic()
        found = plan(
            folder, "dummy", context_length=2048, batch_size=4, lora_target_modules="all", gpus="2x4090", host_gib=64
        ).to_dict()
        sizes = [found[key] for key in ("fits", "device_gib", "host_gib", "host_cached_gib", "disk_gib")]
        print_row(
            name, *sizes, found["speed"]["tokens_per_second"], found["speed"]["limited_by"], time.monotonic() - started
        )
        misses += not found["fits"]
    sys.exit(misses > 0)
