"""Random-weight models of real shapes, and a memory meter that shares no code with the supervisor's."""

import json
import math
import os
import platform
import shutil
import subprocess
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig

from fsdpqlora.folder import file_digest, write_json, write_record
from fsdpqlora.machine import library_versions, usable_cores
from fsdpqlora.model.names import ensure_store
from fsdpqlora.model.skeleton import skeleton, slots_of
from fsdpqlora.testing import COMMAND, scratch, tiny_tokenizer
from fsdpqlora.weights.shards import open_checkpoint
from fsdpqlora.weights.store import Store
from fsdpqlora.weights.writer import write_tensors

SHAPES = {  # hidden, MLP, heads, key-value heads
    "135m": (576, 1536, 9, 3),
    "0.5b": (1024, 2816, 16, 16),
    "1b": (2048, 5632, 32, 4),
    "3b": (3072, 8192, 24, 8),
    "7b": (4096, 11008, 32, 32),
    "8b": (4096, 14336, 32, 8),
    "70b": (8192, 28672, 64, 8),
}


def config_folder(shape: str, layers: int, vocabulary: int = 32000, architecture: str = "llama") -> Path:
    """The config and tokenizer of a model."""
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, SHAPES[shape], strict=True)) | {"num_hidden_layers": layers, "vocab_size": vocabulary}
    folder = scratch()
    AutoConfig.for_model(architecture, dtype="bfloat16", **sizes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def random_values(shapes: dict[str, tuple[int, ...]]) -> Iterator[torch.Tensor]:
    """Weights for these tensors, in pieces. They are windows on one pool of random values, which costs no time."""
    generator = torch.Generator().manual_seed(zlib.crc32(next(iter(shapes)).encode()))
    pool = (torch.randn(2**23, generator=generator) / 50).bfloat16()
    for shape in shapes.values():
        for start in range(0, size := math.prod(shape), 2**22):
            offset = torch.randint(2**22, (), generator=generator)
            piece = pool[offset : offset + min(2**22, size - start)]
            yield piece + 1 if len(shape) == 1 else piece


def random_checkpoint(shape: str, layers: int, vocabulary: int = 32000, architecture: str = "llama") -> Path:
    """A checkpoint in bf16."""
    folder = config_folder(shape, layers, vocabulary, architecture)
    shapes = {name: slot.shape for name, slot in slots_of(skeleton(folder)).items()}
    with (folder / "model.safetensors").open("wb") as file:
        write_tensors(file, {name: (torch.bfloat16, size) for name, size in shapes.items()}, random_values(shapes))
    return folder


@cache
def _one_block_store(shape: str, vocabulary: int, device: str) -> Path:
    checkpoint = random_checkpoint(shape, 1, vocabulary)
    store = ensure_store(open_checkpoint(checkpoint), device).path
    shutil.rmtree(checkpoint)
    return store


def deep_store(shape: str, layers: int, vocabulary: int = 32000, device: str = "cpu") -> Path:
    """A store whose blocks are hard links to one block: full size to a rank, and quick to make."""
    one = _one_block_store(shape, vocabulary, device)
    store = Path(shutil.copytree(one, scratch() / "store", ignore=shutil.ignore_patterns("*.safetensors")))
    for file in (one / "tensors").iterdir():
        for name in {file.name.replace("layers.0.", f"layers.{layer}.") for layer in range(layers)}:
            os.link(file, store / "tensors" / name)
    write_json(config := store / "config.json", json.loads(config.read_text()) | {"num_hidden_layers": layers})
    manifest = Store(store).manifest | {"tensors": sorted(file.stem for file in (store / "tensors").iterdir())}
    manifest["files"]["config.json"] = file_digest(config)
    write_record(store / "store.json", manifest)
    return store


def held_bytes(process: psutil.Process) -> int:
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(OSError):
            lines = Path(f"/proc/{member.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total * 1024


def peak_held_gib(*arguments: object, command: list[str] = COMMAND, metered: bool = True) -> float:
    """Run `fsdpqlora ARGUMENTS`, or another command, and return the peak held memory of all its processes.

    The meter takes a fifth of a core, which stalls threads that wait for each other. A timed run does without it.
    """
    log, peak = scratch() / "log", 0
    with log.open("w") as file:
        process = psutil.Popen([*command, *map(str, arguments)], stdout=file, stderr=subprocess.STDOUT)
    while metered and process.poll() is None:
        started = time.monotonic()
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, held_bytes(process))
        time.sleep(max(0.03, 5 * (time.monotonic() - started)))
    if process.wait():
        raise RuntimeError(log.read_text()[-3000:])
    return peak / 2**30


def print_machine() -> None:
    """The line that goes above every table."""
    print(f"{usable_cores()} {platform.machine()} cores;", ", ".join(map(" ".join, library_versions().items())))


def print_row(*cells: object) -> None:
    """A row of a Markdown table."""
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
