"""Exports, served by real llama.cpp and Ollama. Each must give the trained reply, and stop.

    python benchmarks/serving.py LLAMA_CPP_CLONE

`llama-server` and `ollama` must be on the PATH; conda-forge has both, and each needs an environment of its
own, or Ollama loads the other's ggml and crashes. The run has rsLoRA and a system prompt, which
are what these tools lose if they are given the adapter folder as it is.
"""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import Request, urlopen

from common import print_machine, print_row

import fsdpqlora
from fsdpqlora.commands.background import stop_background_command
from fsdpqlora.commands.demo import HELD_OUT, MODEL, demo_rows
from fsdpqlora.data.masks import ChatFormat
from fsdpqlora.data.tokenizer import load_tokenizer
from fsdpqlora.testing import free_ports, quietly, scratch, use_scratch_home, wait_until

EARLIER = [
    {"role": "user", "content": demo_rows()[0]["question"]},
    {"role": "assistant", "content": demo_rows()[0]["answer"]},
]
ASKED = {"role": "user", "content": HELD_OUT}
CHATS = [[ASKED], [*EARLIER, ASKED], [{"role": "system", "content": "You are a captain."}, ASKED]]


@contextmanager
def serving(command, port, **environment):
    def is_up():
        with suppress(OSError):
            return urlopen(f"http://127.0.0.1:{port}/v1/models")

    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as process:
        try:
            wait_until(is_up, 60)
            yield
        finally:
            process.terminate()


def ask(port, name, turns):
    """The reply, why it ended, and the tokens in its prompt."""
    body = json.dumps({"model": name, "messages": turns, "temperature": 0, "max_tokens": 60}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/chat/completions", body, {"Content-Type": "application/json"})
    answer = json.load(urlopen(request))
    return (
        answer["choices"][0]["message"]["content"],
        answer["choices"][0]["finish_reason"],
        answer["usage"]["prompt_tokens"],
    )


def through_llama_cpp(exported):
    with serving([*shlex.split(exported.command), "--port", str(port := free_ports())], port):
        return [ask(port, "any", turns) for turns in CHATS]


def through_ollama(exported):
    home = {"OLLAMA_HOST": f"127.0.0.1:{(port := free_ports())}", "HOME": str(scratch()), "OLLAMA_NO_CLOUD": "1"}
    create = shlex.split(exported.command.partition(" && ")[0])
    with serving(["ollama", "serve"], port, **home):
        subprocess.run(create, env=os.environ | home, check=True, capture_output=True)
        return [ask(port, create[2], turns) for turns in CHATS]


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    options = {"lora_rank": 16, "lora_alpha": 8, "use_rslora": True, "lr": 1e-3, "max_steps": 24, "batch_size": 4}
    with quietly():
        run = fsdpqlora.train(MODEL, demo_rows(), output_dir=scratch(), system_prompt='Say "arr".', **options)
        replies = run.generate(CHATS, stream=False, max_new_tokens=60)
    stop_background_command()
    chat = ChatFormat(load_tokenizer(run.path))
    expected = [(reply, "stop", len(chat.prompt_ids(turns))) for reply, turns in zip(replies, CHATS, strict=True)]
    print_row("fsdpqlora", *replies)
    misses, converters = 0, {"llama_cpp": sys.argv[1]}
    for label, to, more in [
        ("llama.cpp, merged", "gguf", converters),
        ("llama.cpp, adapter", "gguf", converters | {"adapter": True}),
        ("Ollama, merged", "ollama", converters),
        ("Ollama, adapter", "ollama", converters | {"adapter": True}),
    ]:
        with quietly():
            exported = run.export(to, scratch() / "tuned", **more)
        found = (through_llama_cpp if to == "gguf" else through_ollama)(exported)
        print_row(label, "the same replies and prompt lengths, and it stops" if found == expected else found)
        misses += [one[:3] for one in found] != [one[:3] for one in expected]
    sys.exit(misses > 0)
