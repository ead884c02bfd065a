"""Sampling's speed beside an earlier release and the stock stack, and its memory at 7B shape.

    python benchmarks/generation.py speed GSM8K [MODEL]
    python benchmarks/generation.py memory

Speed is timed once the model is loaded. There are 16 prompts of about 300 tokens, which have only the template's system
prompt in common, and each gets 8 samples. A reply ends where the model ends it, or after 128 tokens.
"""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
from common import deep_store, peak_held_gib, print_machine, print_row
from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
)

import fsdpqlora
from fsdpqlora.machine import cpu_has_bf16
from fsdpqlora.testing import quietly, scratch, use_scratch_home, write_jsonl

EARLIER_RELEASE = "c2ed463"
PROMPTS, SAMPLES, NEW_TOKENS = 16, 8, 128
SAMPLING = {"max_new_tokens": NEW_TOKENS, "do_sample": True, "temperature": 1.0, "top_k": 0}
TIMED = """
import json, sys, time, fsdpqlora
prompts, options = json.load(sys.stdin)
fsdpqlora.generate(sys.argv[1], "Hi", max_new_tokens=2, stream=False)
started = time.monotonic()
replies = fsdpqlora.generate(sys.argv[1], prompts, temperature=1.0, stream=False, **options)
print(json.dumps([replies, time.monotonic() - started]))
"""


def make_prompts(dataset, tokenizer):
    """Each has a few of the data set's questions, and asks about the last."""
    questions = (json.loads(line)["question"] for line in Path(dataset).read_text().splitlines())
    prompts = []
    for _ in range(PROMPTS):
        text = ""
        while len(tokenizer.tokenize(text)) < 235:
            text += next(questions) + "\n\n"
        prompts.append(text + "In one sentence, what is the last of these about?")
    return prompts


def ours(adapter, tokenizer, prompts, package=None):
    """The length of each reply, and the seconds. `package` is a folder with a release that has no `n`."""
    options = {"max_new_tokens": NEW_TOKENS}
    asked = (
        ([prompt for prompt in prompts for _ in range(SAMPLES)], options)
        if package
        else (prompts, options | {"n": SAMPLES})
    )
    environment = os.environ | ({"PYTHONPATH": str(package)} if package else {})
    command = [sys.executable, "-c", TIMED, str(adapter)]
    output = subprocess.check_output(command, input=json.dumps(asked), cwd=scratch(), env=environment, text=True)
    replies, seconds = json.loads(output)
    texts = replies if package else [text for samples in replies for text in samples]
    return [min(NEW_TOKENS, len(tokenizer.tokenize(text))) for text in texts], seconds


def as_chats(prompts):
    return [[{"role": "user", "content": prompt}] for prompt in prompts]


def stock_padded(model, tokenizer, prompts):
    """transformers' `generate`, on all samples of these prompts in one batch."""
    inputs = tokenizer.apply_chat_template(
        as_chats(prompts), add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    started = time.monotonic()
    new = model.generate(**inputs, num_return_sequences=SAMPLES, **SAMPLING)[:, inputs.input_ids.shape[1] :]
    return (new != tokenizer.pad_token_id).sum(dim=1).tolist(), time.monotonic() - started


def stock_continuous(model, tokenizer, at_once, prompts):
    """transformers' continuous batching, with shared pages for the samples of a prompt."""
    ids = tokenizer.apply_chat_template(as_chats(prompts), add_generation_prompt=True).input_ids
    config = GenerationConfig(eos_token_id=tokenizer.eos_token_id, num_return_sequences=SAMPLES, **SAMPLING)
    batching = ContinuousBatchingConfig(
        32, max_requests_per_batch=at_once, max_batch_tokens=512, max_memory_percent=0.1
    )
    started = time.monotonic()
    outputs = model.get_base_model().generate_batch(
        ids, config, continuous_batching_config=batching, progress_bar=False
    )
    return [len(output.generated_tokens) for output in outputs.values()], time.monotonic() - started


def report(name, lengths, seconds):
    print_row(name, len(lengths), f"{min(lengths)} to {max(lengths)}", sum(lengths), seconds, sum(lengths) / seconds)
    return sum(lengths) / seconds


def speed(dataset, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with quietly():
        adapter = fsdpqlora.train(name, "dummy", context_length=8, max_steps=1, lr=1e-6, output_dir=scratch()).path
    for record in ("run.json", "written.json"):  # It is then an adapter, which any release reads
        (adapter / record).unlink()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = make_prompts(dataset, tokenizer)
    earlier = scratch()
    archive = subprocess.check_output(["git", "archive", EARLIER_RELEASE, "fsdpqlora"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "x", "-C", earlier], input=archive, check=True)

    print_row("engine", "replies", "their lengths", "tokens", "seconds", "tokens/s")
    first = report("fsdpqlora", *ours(adapter, tokenizer, prompts))
    before = report(f"fsdpqlora at {EARLIER_RELEASE}", *ours(adapter, tokenizer, prompts, earlier))
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu or cpu_has_bf16() else torch.float32
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    device = 0 if on_gpu else "cpu"
    base = AutoModelForCausalLM.from_pretrained(name, quantization_config=nf4, dtype=dtype, device_map=device)
    model = PeftModel.from_pretrained(base, adapter, autocast_adapter_dtype=False).eval()
    model.generate(input_ids=torch.tensor([[1, 2]], device=model.device), max_new_tokens=2)  # Which warms it up
    # A smaller batch takes the prompts in turns that are all alike, so one turn shows its rate
    tunings = {
        "generate, batch 32": partial(stock_padded, model, tokenizer, prompts[:4]),
        "generate, batch 128": partial(stock_padded, model, tokenizer, prompts),
        "continuous batching, 32 at once": partial(stock_continuous, model, tokenizer, 32, prompts[:4]),
    }
    stock = max(report(f"stock {label}", *tuning()) for label, tuning in tunings.items())
    now = (first + report("fsdpqlora, again", *ours(adapter, tokenizer, prompts))) / 2
    print(f"{now / before:.1f} times the earlier release, and {now / stock:.1f} times the stock stack at its best.")


def memory():
    """A reply's pages hold 32 tokens, so 4 new tokens take as much cache as 32 would."""
    rows = write_jsonl([{"question": f"{number} old ships, and what became of"} for number in range(16)])
    options = "--dataset", rows, "--batch_size", 16, "--max_new_tokens", 4
    print_row(
        "7B shape, 16 prompts of about 60 tokens, held GiB", peak_held_gib("generate", deep_store("7b", 32), *options)
    )


if __name__ == "__main__":
    use_scratch_home()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print_machine()
    {"speed": speed, "memory": memory}[sys.argv[1]](*sys.argv[2:])
