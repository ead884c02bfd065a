"""Learning from a reward: whether it learns, its speed beside TRL's, and its memory at 7B shape.

python benchmarks/rewards.py learn [SEED...]
python benchmarks/rewards.py speed GSM8K QUESTIONS_IN_A_PROMPT TRL_MICRO_BATCH...
python benchmarks/rewards.py memory
"""

import json
import os
import random
import re
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import fmean

import datasets
import torch
from common import deep_store, peak_held_gib, print_machine, print_row
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import fsdpqlora
from fsdpqlora.machine import cpu_has_bf16
from fsdpqlora.testing import flags, plain_stack, quietly, scratch, use_scratch_home, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def room_questions(count, seed):
    """Each text has two numbers, of which one is asked for."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        name = generator.choice(["Anna", "Ben", "Carla", "David", "Emma", "Farid", "Greta", "Hugo"])
        room = generator.randrange(100, 1000)
        facts = [f"{name} is in room {room}.", f"{name} is {generator.randrange(20, 70)} years old."]
        generator.shuffle(facts)
        rows.append(
            {"prompt": f"{' '.join(facts)} What is the room number? Use at most three words.", "answer": str(room)}
        )
    return rows


def right_and_brief(completions, answer, **columns):
    """1 for a reply of at most three words whose only number is the answer. A longer one gets partial credit."""
    rewards = []
    for text, wanted in zip(completions, answer, strict=True):
        is_right = re.findall(r"\d+", text) == [wanted]
        rewards.append(min(1, 3 / len(text.split())) if is_right else 0)
    return rewards


def stock_accuracy(adapter, rows):
    """The share of greedy replies that get the full reward, by transformers, bitsandbytes and PEFT."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = plain_stack(MODEL, adapter).generate(**inputs, max_new_tokens=16, do_sample=False)
    replies = tokenizer.batch_decode(written[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    return fmean(reward == 1 for reward in right_and_brief(replies, [row["answer"] for row in rows]))


def learn(*seeds):
    rows = room_questions(128, seed=0)
    held_out = [row for row in room_questions(50, seed=1) if row not in rows]
    print(f"Before training, {stock_accuracy(None, held_out):.0%} of {len(held_out)} held-out prompts are right.")
    print_row("seed", "steps", "minutes", "first reward", "last reward", "sampler's gap", "right on held-out prompts")
    for seed in seeds or (0, 1, 2):
        with quietly():
            run = fsdpqlora.train(MODEL, rows, reward=right_and_brief, seed=seed, output_dir=scratch())
        lines = run.metrics
        minutes = sum(line["seconds"] for line in lines) / 60
        accuracy = f"{stock_accuracy(run.path, held_out):.0%}"
        gap = max(line.get("sampler_gap", 0) for line in lines)
        print_row(seed, len(lines), minutes, lines[0]["reward"], lines[-1]["reward"], f"{gap:.3f}", accuracy)


PROMPTS = 4
SAMPLES = 8
NEW_TOKENS = 64
STEPS = 3  # The first warms up, and does not count


def by_chance(completions, **columns):
    """It differs within every group, so all replies are trained."""
    return [random.random() for _ in completions]


def ours(rows):
    options = {"examples_per_step": PROMPTS, "max_new_tokens": NEW_TOKENS, "max_steps": STEPS, "lr": 1e-6}
    with quietly():
        lines = fsdpqlora.train(MODEL, rows, reward=by_chance, output_dir=scratch(), **options).metrics
    return fmean(line["seconds"] for line in lines[1:]), fmean(line["reply_tokens"] for line in lines[1:])


def theirs(rows, micro_batch, **options):
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu or cpu_has_bf16() else torch.float32
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    device = 0 if on_gpu else "cpu"
    base = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=nf4, dtype=dtype, device_map=device)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    options |= {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": PROMPTS * SAMPLES // micro_batch,
    }
    options |= {"num_generations": SAMPLES, "max_completion_length": NEW_TOKENS, "max_steps": STEPS}
    options |= {"bf16": dtype == torch.bfloat16, "use_cpu": not on_gpu, "gradient_checkpointing": False}
    options |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    times = []
    timer = TrainerCallback()
    timer.on_step_begin = timer.on_step_end = lambda *_, **__: times.append(time.monotonic())
    arguments = GRPOConfig(scratch(), **options)
    trainer = GRPOTrainer(model, by_chance, arguments, datasets.Dataset.from_list(rows), callbacks=[timer])
    trainer.train()
    seconds = fmean(end - start for start, end in zip(times[2::2], times[3::2], strict=True))
    return seconds, fmean(line["completions/mean_length"] for line in trainer.state.log_history[1:STEPS])


def speed(dataset, count, *micro_batches):
    """A step has 4 prompts with 8 replies of up to 64 tokens. It is timed from its first sample to its update."""
    questions = (json.loads(line)["question"] for line in Path(dataset).read_text().splitlines())
    rows = [
        {"prompt": [{"role": "user", "content": "\n\n".join(islice(questions, int(count)))}]} for _ in range(PROMPTS)
    ]
    results = [("fsdpqlora", *ours(rows))]
    for size in micro_batches:  # In turn, since the machine's speed drifts
        results.append((f"TRL, micro-batches of {size}", *theirs(rows, int(size))))
        results.append(("fsdpqlora", *ours(rows)))
    print_row("trainer", "seconds a step", "tokens a reply", "replies/s")
    for name, seconds, tokens in results:
        print_row(name, seconds, tokens, PROMPTS * SAMPLES / seconds)
    own = fmean(seconds for _, seconds, _ in results[::2])
    best = min(seconds for _, seconds, _ in results[1::2])
    print(f"{best / own:.1f} times TRL at its best.")


def memory():
    reward = scratch() / "reward.py"
    reward.write_text("def high(completion_ids): return [sum(ids) for ids in completion_ids]")
    options = {"dataset": write_jsonl([{"prompt": "Old ships, and what became of them"}]), "reward": f"{reward}:high"}
    options |= {"max_new_tokens": 8, "beta": 0.1}
    store = deep_store("7b", 32)
    forecast = fsdpqlora.plan(store, **options).to_dict()["host_gib"]
    print_row("7B shape, a step of 8 replies", "forecast GiB", "held GiB")
    print_row("", forecast, peak_held_gib("train", store, *flags(output_dir=scratch(), **options)))


if __name__ == "__main__":
    use_scratch_home()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    print_machine()
    {"learn": learn, "speed": speed, "memory": memory}[sys.argv[1]](*sys.argv[2:])
