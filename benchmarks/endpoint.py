"""`fsdpqlora serve` under a real harness, and under load.

    python benchmarks/endpoint.py harness [MODEL]   # needs `pip install lm-eval[api]`
    python benchmarks/endpoint.py load

`harness` has lm-eval score a small run through the endpoint, and again with its own `hf` model on the merged folder.
`load` has 32 clients send 2,000 requests to a tiny model. Some hang up, and some send what must be refused.
"""

import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import httpx
import psutil
import yaml
from common import held_bytes, print_machine, print_row

import fsdpqlora
from fsdpqlora.testing import (
    COMMAND,
    flags,
    free_ports,
    quietly,
    scratch,
    sums,
    tiny_adapter,
    tiny_model,
    use_scratch_home,
    wait_until,
    write_jsonl,
)


@contextmanager
def served(source):
    """The command in a process of its own, and its address."""
    port = free_ports(1)
    url = f"http://127.0.0.1:{port}/v1"
    process = psutil.Popen([*COMMAND, "serve", str(source), *flags(port=port, precision="fp32")])

    def is_ready():
        with suppress(httpx.ConnectError):
            return httpx.get(f"{url}/models").is_success

    try:
        wait_until(is_ready)
        yield process, url
    finally:
        process.terminate()
        process.wait()


def write_tasks():
    """A folder with a multiple-choice task and a generated one."""
    chance = random.Random(0)
    rows = []
    for _ in range(16):
        first, second = chance.randrange(1, 9), chance.randrange(1, 9)
        choices = [str(first + second + shift) for shift in chance.sample([-1, 0, 1], 3)]
        rows.append({"question": f"{first} + {second} =", "choices": choices, "answer": str(first + second)})
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(write_jsonl(rows))}}}
    shared = data | {"test_split": "test", "doc_to_text": "1 + 1 = 2\n{{question}}"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]}
    writing = {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    tasks = {
        "choose": choosing | {"doc_to_target": "{{choices.index(answer)}}"},
        "write": writing | {"doc_to_target": " {{answer}}", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 5}},
    }
    folder = scratch()
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | task | {"task": name}))
    return folder


def lm_eval(tasks, model, model_args):
    """Its scores, every choice's log-likelihood, and every generated text."""
    output = scratch()
    arguments = flags(model=model, model_args=model_args, tasks="choose,write", include_path=tasks, output_path=output)
    subprocess.run(
        [sys.executable, "-m", "lm_eval", *arguments, "--device", "cpu", "--log_samples"],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    results = json.loads(next(output.rglob("results*.json")).read_text())["results"]
    choose, write = (
        [json.loads(line)["filtered_resps"] for line in next(output.rglob(f"samples_{name}*")).read_text().splitlines()]
        for name in ("choose", "write")
    )
    scores = results["choose"]["acc,none"], results["write"]["exact_match,none"]
    return scores, [(float(value), is_greedy) for row in choose for value, is_greedy in row], write


def harness(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with quietly():
        run = fsdpqlora.train(name, sums(4), output_dir=scratch(), lr=2e-4)
        merged = run.merge(scratch() / "merged", dtype="float32")
    tasks = write_tasks()
    with served(run.path) as (_, url):
        ours = lm_eval(
            tasks, "local-completions", f"model=tuned,base_url={url}/completions,tokenizer={run.path},num_concurrent=16"
        )
    theirs = lm_eval(tasks, "hf", f"pretrained={merged},dtype=float32")
    pairs = list(zip(ours[1], theirs[1], strict=True))
    gap = max(abs(one[0] - other[0]) for one, other in pairs)
    is_same = ours[0] == theirs[0] and ours[2] == theirs[2] and all(one[1] == other[1] for one, other in pairs)
    print_row("scores, served", "with `hf`", "largest gap in log-likelihood", "same texts and greedy flags")
    print_row(ours[0], theirs[0], f"{gap:.0e}", is_same)
    sys.exit(not is_same or gap > 1e-3)


def body_of(number):
    side = ("base", "tuned")[number % 2]
    return {
        "model": side,
        "prompt": f"Row {number % 40}",
        "seed": number % 40,
        "n": 2,
        "max_tokens": 4 + number % 40 // 4,
    }


def texts_of(client, url, number):
    return [choice["text"] for choice in client.post(url, json=body_of(number)).json()["choices"]]


def one_request(client, url, expected, number):
    if number % 11 == 0:
        with client.stream("POST", url, json=body_of(number) | {"max_tokens": 900, "stream": True}) as response:
            next(response.iter_lines())
    elif number % 11 == 1:
        response = client.post(url, json=body_of(number) | {"n": -1})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "n")
    else:
        assert texts_of(client, url, number) == expected[number % 40], number


def load():
    with served(tiny_adapter(tiny_model())) as (process, url), httpx.Client(timeout=120) as client:
        expected = [texts_of(client, f"{url}/completions", number) for number in range(40)]
        print_row("requests", "seconds", "held MiB")
        started = time.monotonic()
        with ThreadPoolExecutor(32) as pool:
            for done in range(400, 2001, 400):
                list(pool.map(partial(one_request, client, f"{url}/completions", expected), range(done - 400, done)))
                print_row(done, time.monotonic() - started, held_bytes(process) // 2**20)


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    {"harness": harness, "load": load}[sys.argv[1]](*sys.argv[2:])
