"""SIGTERM, Ctrl-C and a full disk under the real supervisor: `python benchmarks/interruptions.py`.

One run meets SIGTERM in each phase in turn, and is resumed each time. A second meets Ctrl-C, and a third a full disk at
each write that only a supervised run makes. Each must end with the adapter of a run that was left alone.
"""

import os
import signal
import subprocess
import sys

from common import print_machine, print_row

from fsdpqlora.folder import file_digest
from fsdpqlora.testing import COMMAND, flags, scratch, sums, tiny_model, use_scratch_home, wait_until, write_jsonl

PHASES = ["start", "quantize", "load", "evaluate", "train", "save"]
WRITES = [r"rank0\.status", r"memory\.jsonl", r"run\.json"]
# Every process of the run loads this. It holds rank 0 at the start of a phase, or fails a kind of write
HOOK = """
import errno, os, re, sys, time
PHASE, FULL, FLAG = (os.environ[name] for name in ("HOLD_PHASE", "FULL_FOR", "FLAG_FILE"))
def hook(event, args):
    if PHASE and event == "os.rename" and str(args[1]).endswith("rank0.status") and not os.path.exists(FLAG):
        if f'"phase": "{PHASE}"' in open(args[0]).read():
            os.link(args[0], f"{args[1]}.next")
            os.system(f"mv {args[1]}.next {args[1]}; touch {FLAG}")
            time.sleep(2)
    if FULL and event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and re.search(FULL, str(args[0])):
        open(FLAG, "w").close()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(args[0]))
sys.addaudithook(hook)
"""


def attempt(words, phase="", number=None, full=""):
    """Run a command to its end, and return its exit status and last line."""
    (site := scratch()).joinpath("sitecustomize.py").write_text(HOOK)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "HOLD_PHASE": phase, "FULL_FOR": full, "FLAG_FILE": str(site / "reached")}
    with subprocess.Popen(
        [*COMMAND, *map(str, words)],
        env=os.environ | variables,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job starts with it ignored
    ) as process:
        if phase:
            wait_until((site / "reached").exists)
            process.send_signal(number)
        said = process.communicate()[1]
    assert "Traceback" not in said and (site / "reached").exists() == bool(phase or full), said
    return process.returncode, said.strip().splitlines()[-1][:90]


def adapter_after(mishaps, data):
    use_scratch_home()
    options = flags(dataset=data, max_steps=8, save_steps=1, eval_fraction=0.2, eval_steps=1, lora_dropout=0.1)
    train = ["train", tiny_model(), *options, *flags(device="cpu", output_dir=(run := scratch() / "run"))]
    for mishap in [*mishaps, {}]:
        ending = attempt(["resume", run] if (run / "run.json").exists() else train, **mishap)
        print_row(*(getattr(value, "name", value) for value in mishap.values()), *ending)
    return file_digest(run / "adapter_model.safetensors")


if __name__ == "__main__":
    print_machine()
    series = [[{"phase": phase, "number": number} for phase in PHASES] for number in (signal.SIGTERM, signal.SIGINT)]
    series.append([{"full": pattern} for pattern in WRITES])
    data = write_jsonl(sums(10))
    adapters = [adapter_after(mishaps, data) for mishaps in [[], *series]]
    print_row("adapters", *(str(adapter)[:8] for adapter in adapters))
    sys.exit(None in adapters or len(set(adapters)) > 1)
