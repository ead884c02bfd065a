"""How far each kind of merge is from the trained model: `python benchmarks/merge_drift.py RUN DATASET`."""

import sys

import torch
from common import print_machine, print_row
from transformers import AutoModelForCausalLM

from fsdpqlora.config import Config
from fsdpqlora.config.settings import Settings
from fsdpqlora.exporting.merge import write_merged
from fsdpqlora.inference.tuned import open_tuned
from fsdpqlora.planning.preparing import with_data
from fsdpqlora.testing import scratch


@torch.no_grad()
def labelled_logits(model, rows):
    return torch.cat([model(torch.tensor(ids).long()[None]).logits[0, :-1][torch.tensor(on[1:])] for ids, on in rows])


if __name__ == "__main__":
    print_machine()
    tuned = open_tuned(sys.argv[1])
    rows = list(with_data(Config("run", sys.argv[2], dataset_samples=12), tuned.base, tuned.tokenizer_folder).corpus)
    labels = torch.cat([torch.tensor(ids[on]).long() for ids, on in rows])
    trained = labelled_logits(tuned.load(Settings(), pack=False), rows)
    print_row("merged into", "largest logit error", "same top token", "loss")
    print_row("(not merged)", "", "", f"{torch.nn.functional.cross_entropy(trained, labels):.3f}")
    for into in ("dequantized", "original"):
        write_merged(tuned, folder := scratch() / "merged", into, "float32")
        merged = labelled_logits(AutoModelForCausalLM.from_pretrained(folder), rows)
        agreement = (merged.argmax(-1) == trained.argmax(-1)).float().mean()
        loss = torch.nn.functional.cross_entropy(merged, labels)
        print_row(into, f"{(merged - trained).abs().max():.1e}", f"{agreement:.1%}", f"{loss:.3f}")
