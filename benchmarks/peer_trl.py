"""The peer: TRL's `SFTTrainer` with PEFT and bitsandbytes. `against_trl.py` runs it: `python peer_trl.py JOB.json`.

It is given token ids, so that it learns from the very rows that we do. With several processes it uses FSDP on GPUs;
on a CPU the trainer falls back to DDP. Rows that are pairs go to `DPOTrainer`.
The option `unsloth` has Unsloth load the model and add the adapter.
"""

import json
import os
import sys
import time
from pathlib import Path

JOB = json.loads(Path(sys.argv[1]).read_text())
if WITH_UNSLOTH := JOB["options"].pop("unsloth", False):
    from unsloth import FastLanguageModel  # It patches the other libraries, so it must come first

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


class Timer(TrainerCallback):
    """Notes when each step begins and ends, and its loss."""

    def __init__(self):
        self.steps = []

    def on_step_begin(self, *args, **kwargs):
        self.steps.append({"began": time.time()})

    def on_log(self, *args, logs, **kwargs):
        if "loss" in logs:
            self.steps[-1] |= {"seconds": time.time() - self.steps[-1]["began"], "loss": logs["loss"]}


if __name__ == "__main__":
    job, on_gpu = JOB, torch.cuda.is_available()
    dtype, rank = getattr(torch, job["dtype"]), int(os.environ.get("RANK", 0))
    storage = {"bnb_4bit_quant_storage": dtype} if on_gpu and "RANK" in os.environ else {}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, **storage)
    device = f"cuda:{rank}" if on_gpu else "cpu"
    lora = LoraConfig(r=job["lora_rank"], lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    if WITH_UNSLOTH:
        longest, recompute = (
            max(len(row["input_ids"]) for row in job["rows"]),
            job["options"].get("gradient_checkpointing", True),
        )
        model, _ = FastLanguageModel.from_pretrained(job["model"], longest, dtype, load_in_4bit=True)
        model, lora = FastLanguageModel.get_peft_model(model, r=lora.r, use_gradient_checkpointing=recompute), None
    else:
        model = AutoModelForCausalLM.from_pretrained(
            job["model"], quantization_config=nf4, dtype=dtype, device_map=device
        )
    tokenizer, timer = AutoTokenizer.from_pretrained(job["model"]), Timer()
    options = {"learning_rate": 2e-4, "lr_scheduler_type": "constant", "max_grad_norm": 0.3, "weight_decay": 0.1}
    options |= {"bf16": dtype == torch.bfloat16, "use_cpu": not on_gpu, "train_sampling_strategy": "sequential"}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    kind, config = (DPOTrainer, DPOConfig) if "chosen" in job["rows"][0] else (SFTTrainer, SFTConfig)
    started = time.time()
    trainer = kind(
        model,
        args=config(job["output"], **options | job["options"] | ({"fsdp": "full_shard auto_wrap"} if storage else {})),
        train_dataset=Dataset.from_json(sys.argv[1], field="rows", cache_dir=job["output"]),  # Ranks share its cache
        processing_class=tokenizer,
        peft_config=lora,
        callbacks=[timer],
    )
    making_seconds = time.time() - started  # Which include a reference pass that is done ahead
    for parameter in trainer.model.parameters():  # TRL makes the adapters bf16, which a CPU without it would emulate
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    trainer.train()
    timer.steps[0]["making_seconds"] = making_seconds
    if rank == 0:
        Path(job["output"], "steps.json").write_text(json.dumps(timer.steps))
