"""Seeded fuzzing of our own parsers: `python benchmarks/fuzz.py [COUNT]`, by default 10,000 inputs each.

Each input is a sound one with some of its values or bytes changed. Only `Refused` may come out, within 2 s and 2 GiB.
"""

import json
import random
import resource
import signal
import sys
import traceback
from collections import Counter
from copy import deepcopy
from dataclasses import asdict

import psutil
from common import print_machine, print_row

import fsdpqlora
from fsdpqlora import cli
from fsdpqlora.commands.resuming import _resumed_config
from fsdpqlora.config import Config, make_config
from fsdpqlora.config.settings import Sampling
from fsdpqlora.data.sources import read_examples
from fsdpqlora.errors import Refused
from fsdpqlora.folder import RunFolder
from fsdpqlora.testing import scratch, sums, tiny_model, unsupervised, use_scratch_home
from fsdpqlora.ui.dashboard import History, status_line
from fsdpqlora.ui.views import outcome
from fsdpqlora.weights.shards import map_file

DEEP = "[" * 5000 + "]" * 5000
ODD = [None, True, False, 0, 1, -1, 2**31, 2**63, 10**30, -(10**30), 10**400, 0.5, 1e308, float("nan"), float("inf")]
ODD += ["", " ", "auto", "x" * 300, "~nouser/x", "a\0b", "\ud800", "１２", "1e999", "9" * 5000, "--", "{}", "{a}", DEEP]
ODD += [[], [[]], [None], [1, 2], ["a"], {}, {"": {}}, {"role": 1}, [{"role": "user"}], "assistant", "F8_E4M3", "F4"]


def changed(value, generator):
    """`value`, with something in it replaced, dropped or wrapped."""
    if not isinstance(value, dict | list) or not value or generator.random() < 0.05:
        return deepcopy(generator.choice([*ODD, [value], {"text": value}]))
    value, key = value.copy(), generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if generator.random() < 0.15:
        del value[key]
    else:
        value[key] = changed(value[key], generator)
    return value


def mutated(value, generator):
    """The JSON of `value` after a few changes, and now and then with its bytes damaged too."""
    for _ in range(generator.randint(1, 3)):
        value = changed(value, generator)
    data = bytearray(json.dumps(value).replace(json.dumps(DEEP), generator.choice([DEEP, json.dumps(DEEP)])).encode())
    if generator.random() < 0.2:
        data[generator.randrange(len(data))] = generator.randrange(256)
    return bytes(data)


def options(generator, scene):
    kind = generator.choice([Config, Config, Sampling])
    chosen = {
        name: generator.choice(ODD)
        for name in generator.sample(list(kind.__dataclass_fields__), generator.randint(1, 2))
    }
    if kind is Sampling:
        return Sampling(**chosen)
    if generator.random() < 0.02:  # Building the parser's help is slow
        chosen = cli.parse(["plan", *(word for name, value in chosen.items() for word in (f"--{name}", str(value)))])[1]
    return asdict(make_config("any", **chosen))


def safetensors_header(generator, scene):
    tensors = {"a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}}
    tensors |= {"b": {"dtype": "I8", "shape": [8], "data_offsets": [24, 32]}, "__metadata__": {"format": "pt"}}
    header = mutated(tensors, generator)
    length = generator.choice([len(header)] * 8 + [0, 2**63, len(header) + 1])
    (path := scene / "fuzzed.safetensors").write_bytes(length.to_bytes(8, "little") + header + bytes(32))
    return map_file(path)


def run_records(generator, scene):
    folder, sound = RunFolder(scene / "run"), json.loads((scene / "sound.json").read_text())
    target = generator.choice(["run.json"] * 3 + ["metrics.jsonl", "memory.jsonl"])
    for name, value in sound.items():
        (folder.path / name).write_bytes(
            (mutated(value, generator) if name == target else json.dumps(value).encode()) + b"\n"
        )
    repr(fsdpqlora.Run(folder.path)), outcome(folder), status_line(History(folder).refresh())
    return _resumed_config(folder.read_training(), {})


CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}]}
ROWS = [
    {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Hello"]]},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": '{"name": "f"}'}]},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, CALL], "tools": '[{"name": "add"}]'},
    {"prompt": [{"role": "user", "content": "Hi"}], "completion": [{"role": "assistant", "content": "Hello"}]},
    {"text": "### Human: Hi### Assistant: Hello", "unused": [1]},
    {"exported": 1, "data": [{"question": "Hi", "answer": "Hello"}] * 2, "next": None},
    [{"ticket_id": 1, "sender": who, "body": "Hi", "time": "2026-01-02"} for who in ("customer", "agent")],
]


def row_layouts(generator, scene):
    (path := scene / "fuzzed.jsonl").write_bytes(mutated(generator.choice(ROWS), generator))
    return list(read_examples(str(path), Config("any")))


def make_scene():
    scene = scratch()
    with unsupervised(in_place=True):
        run = fsdpqlora.train(tiny_model(), sums(2), output_dir=scene / "run", max_steps=1, device="cpu")
    sample = {"time": 1.0, "phase": "train", "done": None, "host": 1, "limit": 2, "ranks": [{"host": 1, "gpu": 0}]}
    record = RunFolder(run.path).read() | {"diagnosis": {"cause": "error", "message": "It broke."}}  # With no checksum
    step = run.metrics[0] | {"eval_loss": 1.0, "reward_margin": 0.1}
    (scene / "sound.json").write_text(json.dumps({"run.json": record, "metrics.jsonl": step, "memory.jsonl": sample}))
    return scene


def too_slow(*_):
    raise TimeoutError("over 2 s of CPU time")


def main(count=10_000):
    """The outcomes by parser, and one traceback of each fault. It caps this process's memory for good."""
    scene, counts, faults = make_scene(), Counter(), {}
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2 * 2**30,) * 2)
    signal.signal(signal.SIGVTALRM, too_slow)
    for parser in (options, safetensors_header, run_records, row_layouts):
        for seed in range(count):
            signal.setitimer(signal.ITIMER_VIRTUAL, 2)
            try:
                parser(random.Random(seed), scene)
                found = "accepted"
            except Refused:
                found = "refused"
            except BaseException as error:
                found, place = "FAULT", traceback.extract_tb(error.__traceback__)[-1]
                faults[parser.__name__, place.filename, place.lineno] = f"seed {seed}: {traceback.format_exc()[-500:]}"
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            counts[parser.__name__, found] += 1
    return counts, list(faults.values())


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    counts, faults = main(*map(int, sys.argv[1:]))
    for (parser, found), count in sorted(counts.items()):
        print_row(parser, found, count)
    sys.exit("\n".join(faults) or 0)
