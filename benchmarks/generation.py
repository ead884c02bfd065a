"""Generation's speed beside the first release and the stock stack, and its memory at 7B shape.

    python benchmarks/generation.py speed [MODEL]
    python benchmarks/generation.py memory

Speed is timed once the model is loaded, on 64 prompts of uneven length and 32 new tokens each.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from common import peak_held_gib, print_machine, print_row, random_checkpoint
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import fsdpqlora
from fsdpqlora.commands.background import stop_background_command
from fsdpqlora.machine import cpu_has_bf16
from fsdpqlora.testing import quietly, scratch, use_scratch_home, write_jsonl

FIRST_RELEASE, NEW_TOKENS = "84b274c", 32
PROMPTS = [f"Write a long story about {number + 2} {'very ' * (number % 13)}old ships." for number in range(64)]
TIMED = """
import json, sys, time, fsdpqlora
fsdpqlora.generate(sys.argv[1], "Hi", max_new_tokens=2, stream=False)
started = time.monotonic()
replies = fsdpqlora.generate(sys.argv[1], json.loads(sys.argv[2]), max_new_tokens=int(sys.argv[3]), stream=False)
print(json.dumps([replies, time.monotonic() - started]))
"""


def ours(adapter, tokenizer, prompts, package=None):
    """Tokens a second. `package` is a folder with another release's code."""
    command = [sys.executable, "-c", TIMED, str(adapter), json.dumps(prompts), str(NEW_TOKENS)]
    environment = os.environ | ({"PYTHONPATH": str(package)} if package else {})
    ended = subprocess.run(command, cwd=scratch(), env=environment, capture_output=True, text=True, check=True)
    replies, seconds = json.loads(ended.stdout)
    return sum(min(NEW_TOKENS, len(tokenizer.tokenize(reply))) for reply in replies) / seconds


def stock(model, tokenizer, batch):
    """The same for transformers, on as many batches as take a few seconds."""
    chats, tokens, started = [[{"role": "user", "content": prompt}] for prompt in PROMPTS], 0, time.monotonic()
    for start in range(0, len(chats), batch):
        inputs = tokenizer.apply_chat_template(
            chats[start : start + batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        new = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :]
        tokens += int((new != tokenizer.pad_token_id).sum())
        if time.monotonic() - started > 10:
            break
    return tokens / (time.monotonic() - started)


def speed(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with quietly():
        adapter = fsdpqlora.train(
            name, "dummy", context_length=8, max_steps=1, lr=1e-6, lora_rank=16, output_dir=scratch()
        ).path
    stop_background_command()
    (adapter / "run.json").unlink()  # It is then an adapter, which any release reads
    tokenizer, earlier = AutoTokenizer.from_pretrained(name, padding_side="left"), scratch()
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "fsdpqlora"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "x", "-C", earlier], input=archive, check=True)

    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu or cpu_has_bf16() else torch.float32
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    base = AutoModelForCausalLM.from_pretrained(
        name, quantization_config=nf4, dtype=dtype, device_map=0 if on_gpu else "cpu"
    )
    model = PeftModel.from_pretrained(base, adapter, autocast_adapter_dtype=False).eval()
    stock(model, tokenizer, 64)  # Which warms it up
    tried = {batch: stock(model, tokenizer, batch) for batch in (1, 8, 32, 64)}
    print_row("stock, by batch", {batch: round(rate) for batch, rate in tried.items()})
    best = max(tried, key=tried.get)
    pairs = [(ours(adapter, tokenizer, PROMPTS), stock(model, tokenizer, best)) for _ in range(3)]
    now, theirs = map(statistics.median, zip(*pairs, strict=True))
    first = ours(adapter, tokenizer, PROMPTS[::8], earlier)  # It answers one at a time, so a few show its rate
    print_row("fsdpqlora", "first release", f"stock at batch {best}", "over the first", "over stock")
    print_row(now, first, theirs, now / first, now / theirs)


def memory():
    model = random_checkpoint("7b", 32)
    store = fsdpqlora.quantize(model)
    shutil.rmtree(model)
    rows = write_jsonl([{"question": prompt[:30]} for prompt in PROMPTS[:16]])
    print_row("7B shape, 16 prompts of about 55 tokens", "held GiB")
    print_row(
        NEW_TOKENS,
        peak_held_gib("generate", store, "--dataset", rows, "--batch_size", 16, "--max_new_tokens", NEW_TOKENS),
    )


if __name__ == "__main__":
    use_scratch_home()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print_machine()
    {"speed": speed, "memory": memory}[sys.argv[1]](*sys.argv[2:])
