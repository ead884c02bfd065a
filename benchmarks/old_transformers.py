"""A result's tokenizer under another release of transformers: `python benchmarks/old_transformers.py PYTHON MODEL ...`.

PYTHON is that of an environment with, say, `transformers==4.57.*` and `jinja2`. It must give the same ids as this one
does, and as the model's own tokenizer does.
"""

import json
import subprocess
import sys

from common import print_row

from fsdpqlora.data.saving import write_tokenizer
from fsdpqlora.data.tokenizer import load_tokenizer
from fsdpqlora.testing import scratch
from fsdpqlora.weights.shards import open_checkpoint

TEXTS = ["Hello, world!", "  two  spaces\n\n\ttab 12345", "é🙂 日本語", "a</s>b <|im_end|> c", ""]
CHAT = [{"role": "user", "content": "Hi é"}, {"role": "assistant", "content": " Hello 42"}]
READER = """
import json, sys, transformers
tokenizer, (texts, chat) = transformers.AutoTokenizer.from_pretrained(sys.argv[1]), json.loads(sys.argv[2])
print(json.dumps([*tokenizer(texts).input_ids, tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]]))
"""


def ids_under(python, folder):
    return json.loads(subprocess.check_output([python, "-c", READER, folder, json.dumps([TEXTS, CHAT])]))


if __name__ == "__main__":
    print_row("model", "beside config.json", "same ids here", "same ids there")
    results = []
    for name in sys.argv[2:]:
        source, saved = open_checkpoint(name).folder, scratch()
        write_tokenizer(tokenizer := load_tokenizer(source), source, saved)
        own = [*tokenizer(TEXTS).input_ids, tokenizer.apply_chat_template(CHAT)["input_ids"]]
        for is_merged in (False, True):  # A model's type can make transformers choose another class
            if is_merged:
                (saved / "config.json").write_bytes((source / "config.json").read_bytes())
            results += [ids_under(python, saved) == own for python in (sys.executable, sys.argv[1])]
            print_row(name, is_merged, *results[-2:])
    sys.exit(not all(results))
