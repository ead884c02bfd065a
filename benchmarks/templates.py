"""Random conversations through every chat template in TRL: `python benchmarks/templates.py [CHATS [FOLDER ...]]`.

Each piece of a conversation is a word of its own, so the check needs to know nothing of the template: every word of
the assistant's is trained once, no other word is, and a word is missing only if the audit says so. The tokens before
each reply must be those that stock transformers makes of the turns before it. Each FOLDER adds its `.jinja` files.
"""

import random
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from itertools import count
from pathlib import Path

import numpy as np
from common import print_machine, print_row

from fsdpqlora import Config, Refused
from fsdpqlora.data.building import build_corpus
from fsdpqlora.data.fitting import with_fitting_template
from fsdpqlora.data.tokenizer import with_chat_choices
from fsdpqlora.testing import real_template, real_templates, use_scratch_home

PROPERTIES = {"key": {"type": "string", "description": "A key"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks up", "parameters": PARAMETERS}}]


def random_row(rng, kind):
    """A conversation. The assistant's words start with `Aa`, and all others with `Oo`."""
    numbers = count(100)

    def word(who):
        return f"{who}{next(numbers)}x"

    def reply(text):
        if kind == "plain" or rng.random() < 0.4:
            return {"role": "assistant", "content": text}
        if rng.random() < 0.3:
            return {"role": "assistant", "content": f"<think>\n{word('Aa')}\n</think>\n\n{text}"}
        return {"role": "assistant", "content": text, "reasoning_content": word("Aa")}

    messages = [{"role": "system", "content": word("Oo")}] * (rng.random() < 0.5)
    for _ in range(rng.choice([1, 2, 3, 6])):
        messages.append({"role": "user", "content": word("Oo")})
        for _ in range(rng.choice([0, 1, 1, 2]) if kind == "tools" else 0):
            functions = [{"name": "look_up", "arguments": {"key": word("Aa")}} for _ in range(1 + (rng.random() < 0.1))]
            calls = [{"id": f"call{next(numbers):05}", "type": "function", "function": one} for one in functions]
            messages.append(reply(word("Aa") if rng.random() < 0.2 else "") | {"tool_calls": calls})
            messages += [
                {"role": "tool", "content": word("Oo"), "name": "look_up", "tool_call_id": c["id"]} for c in calls
            ]
        messages.append(reply(word("Aa")))
    return {"messages": messages} | ({"tools": TOOLS} if kind == "tools" else {})


def as_parts(turn):
    thought = [{"type": "thinking", "thinking": turn["reasoning_content"]}] if "reasoning_content" in turn else []
    return {key: turn[key] for key in turn if "reason" not in key} | {
        "content": [*thought, {"type": "text", "text": turn["content"]}]
    }


def stock_prompts(tokenizer, row, **options):
    """For each form of the messages that stock transformers takes, the ids of each reply's prompt."""
    found, own = [], row["messages"]
    renamed = [
        [turn | {key: turn["reasoning_content"]} if "reasoning_content" in turn else turn for turn in own]
        for key in ("reasoning", "thinking")
    ]
    thinking_parts = [as_parts(turn) if "reasoning_content" in turn else turn for turn in own]
    for turns in (own, *renamed, thinking_parts, list(map(as_parts, own))):
        histories = [turns[:index] for index, turn in enumerate(turns) if turn["role"] == "assistant"]
        with suppress(Exception):
            tokenizer.apply_chat_template(turns, row.get("tools"), tokenize=False)
            prompts = tokenizer.apply_chat_template(histories, row.get("tools"), add_generation_prompt=True, **options)
            found.append(prompts.input_ids)
    return found


def outcome(tokenizer, row):
    """What became of a row: in capitals if it is wrong."""
    try:
        config, _ = with_fitting_template(Config("any", [row]), tokenizer)
        if config.chat_template or config.chat_template_kwargs:
            tokenizer = with_chat_choices(deepcopy(tokenizer), config)
        corpus = build_corpus([row], config, tokenizer, 2**20)
    except Refused:
        return "refused" if stock_prompts(tokenizer, row) else "stock rejects it too"
    told, words = " ".join(corpus.audit["events"]), set(re.findall(r"(?:Aa|Oo)\d+x", str(row)))
    seen = " ".join(tokenizer.decode(ids) for ids, _ in corpus)
    edges = [(ids, np.flatnonzero(np.diff(trained * 1, append=0)) + 1) for ids, trained in corpus]
    runs = [(ids[:start].tolist(), ids[start:end]) for ids, at in edges for start, end in at.reshape(-1, 2)]
    trained = " ".join(tokenizer.decode(reply) for _, reply in runs)
    missing = {word for word in words if word not in (trained if word.startswith("Aa") else seen)}
    if "Oo" in trained or any(trained.count(word) > 1 for word in words):
        return "WRONG WORDS TRAINED"
    if missing and "lost:" not in told:
        return "SILENT LOSS"
    if any(int(reply[-1]) not in tokenizer.added_tokens_decoder for _, reply in runs):
        return "NO STOP"
    expected = None if "repaired" in told else stock_prompts(tokenizer, row, **config.chat_template_kwargs or {})
    if expected and [prompt for prompt, _ in runs] not in expected:
        return "WRONG PROMPT"
    return "loss reported" if missing else "right" if expected else "right, repaired"


def survey(files, chats, seed=0):
    """The count of each kind of conversation's outcomes, and the faults."""
    counts, faults = Counter(), []
    for name, file in files.items():
        stops = ["<|user|>", "<|observation|>"] * ("<|observation|>" in file.read_text())  # As GLM's config lists them
        tokenizer, rng = real_template(file, stops), random.Random(f"{seed}{Path(name).name}")
        for kind in ["plain", "reasoning", "tools", "tools"] * chats:
            counts[kind, found := outcome(tokenizer, row := random_row(rng, kind))] += 1
            if found.isupper() or found.startswith(("refused", "dropped")) and kind != "tools":
                faults.append((name, kind, found, row))
    return counts, faults


def seconds_for(turns, tokenizer):
    """The time to prepare 200 conversations of so many turns."""
    chat = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n} of an ordinary chat."} for n in range(turns)]
    started = time.process_time()
    build_corpus([{"messages": chat}] * 200, Config("any", context_length=2**20), tokenizer, 2**20)
    return time.process_time() - started


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    files = real_templates() | {
        str(file): file for folder in sys.argv[2:] for file in sorted(Path(folder).glob("*.jinja"))
    }
    counts, faults = survey(files, int(sys.argv[1]) if sys.argv[1:] else 3)
    print_row(f"conversations on {len(files)} templates", "outcome", "count")
    for key, number in sorted(counts.items()):
        print_row(*key, number)
    short, long = (seconds_for(turns, real_template("llama3_1")) for turns in (20, 200))
    print(f"200 turns take {long / short:.1f} times as long as 20.")
    sys.exit("\n".join(f"{count} x {fault}" for fault, count in Counter(fault[:3] for fault in faults).items()) or 0)
