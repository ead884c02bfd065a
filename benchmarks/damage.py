"""Damage each file of a store, a token cache and a run, and then use them: `python benchmarks/damage.py`.

A file is deleted, emptied, cut short or has one bit flipped. `train`, `resume`, `generate` and `merge` must each give
the undamaged result, or a message that names the file. The store is also tried with its model gone.
"""

import random
import shutil
import sys
import traceback
from collections import Counter
from itertools import product

import torch
from common import print_machine, print_row

import fsdpqlora
from fsdpqlora.commands.supervised import build_ahead, open_source
from fsdpqlora.config.settings import Settings
from fsdpqlora.data.masks import ChatFormat
from fsdpqlora.data.tokenizer import load_tokenizer
from fsdpqlora.errors import Explained
from fsdpqlora.folder import file_digest
from fsdpqlora.inference.tuned import load_for_generation
from fsdpqlora.machine import home
from fsdpqlora.testing import scratch, stand_in_hub, sums, tiny_model, unsupervised, use_scratch_home, write_jsonl


def flip(file, generator):
    data = bytearray(file.read_bytes() or b"\0")
    data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
    file.write_bytes(data)


DAMAGES = {
    "deleted": lambda file, _: file.unlink(),
    "emptied": lambda file, _: file.write_bytes(b""),
    "cut short": lambda file, _: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "bit flipped": flip,
}


class Scene:
    """A model, its store and token cache, and a finished run, which can be put back as they were."""

    def __init__(self):
        use_scratch_home()
        self.model, self.run = shutil.copytree(tiny_model(num_hidden_layers=1), scratch() / "model"), scratch() / "run"
        self.options = {"dataset": write_jsonl(sums(6)), "output_dir": self.run, "device": "cpu", "precision": "fp32"}
        self.options |= {"lora_rank": 2, "max_steps": 2, "save_steps": 1, "lr": 0.01, "overwrite": True}
        with unsupervised(in_place=True):
            self.train()
        self.copies = {path: shutil.copytree(path, scratch() / "copy") for path in (self.model, self.run, home())}

    def reset(self, with_model=True):
        for path, copy in self.copies.items():
            if path != self.model or not with_model:
                shutil.rmtree(path, ignore_errors=True)
            if not path.exists() and (path != self.model or with_model):
                shutil.copytree(copy, path)

    def result(self):
        return [
            file_digest(self.run / name)
            for name in ("adapter_model.safetensors", "adapter_config.json", "tokenizer.json")
        ]

    def train(self):
        fsdpqlora.train(self.model, **self.options)
        return self.result()

    def resume(self):
        fsdpqlora.resume(self.run, max_steps=3)
        return self.result()

    def generate(self):
        """What the serving process does, up to its first logits."""
        tuned = open_source(self.run, {})
        build_ahead(tuned.base, fsdpqlora.Config("any", device="cpu", world_size=1))
        ids = ChatFormat(load_tokenizer(tuned.tokenizer_folder)).prompt_ids([{"role": "user", "content": "2 + 2?"}])
        with torch.inference_mode():
            return load_for_generation(tuned, Settings(), [])(torch.tensor([ids])).logits.tolist()

    def merge(self):
        merged = fsdpqlora.merge(self.run, scratch() / "merged")
        return [
            file_digest(merged / name)
            for name in ("model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja")
        ]


def outcome(scene, command, file, expected):
    try:
        with unsupervised(in_place=True) as said:
            found = getattr(scene, command)()
    except Explained as error:
        return "named" if file.name in f"{said.getvalue()}{error}" else f"NOT NAMED: {error}"
    except Exception:
        return f"TRACEBACK: {traceback.format_exc()[-600:]}"
    return "same" if found == expected else "named" if file.name in said.getvalue() else "SILENT DIFFERENCE"


def main(sample=None, seed=0):
    """Count the outcomes of every case, or of a random `sample`. Returns the counts and the faults."""
    scene, generator, commands, expected = Scene(), random.Random(seed), ("train", "resume", "generate", "merge"), {}
    for command in commands:
        scene.reset()
        with unsupervised(in_place=True):
            expected[command] = getattr(scene, command)()
    scene.reset()
    places = {"store": home() / "stores", "token cache": home() / "tokens", "run": scene.run}
    places |= {"digest of the model": home() / "digests", "store, model gone": home() / "stores"}
    files = [
        (kind, f)
        for kind, place in places.items()
        for f in sorted(place.rglob("*"))
        if f.is_file() and f.parent.name != "sound"
    ]
    cases, counts, faults = list(product(files, DAMAGES, commands)), Counter(), []
    with stand_in_hub({}):
        for (kind, file), damage, command in generator.sample(cases, sample) if sample else cases:
            scene.reset(with_model="gone" not in kind)
            DAMAGES[damage](file, generator)
            counts[kind, (found := outcome(scene, command, file, expected[command])).partition(":")[0]] += 1
            faults += [f"{kind}: {file.name} {damage}, {command}: {found}"] * (found not in ("same", "named"))
    return counts, faults


if __name__ == "__main__":
    print_machine()
    counts, faults = main(*map(int, sys.argv[1:]))
    print_row("damaged", "outcome", "cases")
    for (kind, found), count in sorted(counts.items()):
        print_row(kind, found, count)
    sys.exit("\n".join(faults) or 0)
