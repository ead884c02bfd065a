"""What the supervisor and a cell's dashboard cost a run on two CPU ranks.

A real kernel trains in a blocking cell. The kernel and the supervisor are frozen for every other window of time, and
the steps of the two kinds of window are compared. Their CPU time, as a share of one core, is the steadier figure.
"""

import statistics
import sys
import time
import timeit

import psutil
from common import deep_store, print_machine, print_row
from jupyter_client import KernelManager

from fsdpqlora import Run
from fsdpqlora.folder import RunFolder, rewrite_records
from fsdpqlora.testing import scratch, use_scratch_home, wait_until
from fsdpqlora.ui.dashboard import History, draw

WINDOWS, SECONDS = 20, 3  # Short windows, since the machine's own speed drifts


def window(run):
    """The times of the steps that fall wholly inside the next window."""
    first = len(run.metrics) + 1
    time.sleep(SECONDS)
    return [line["seconds"] for line in run.metrics[first:]]


def redraw(steps):
    """A function that refreshes and draws, for a view that is open on a run of so many steps."""
    (folder := RunFolder(scratch())).update(state="stopped", plan={"steps": steps, "host_gib": 2})
    line = {"loss": 1, "lr": 1e-4, "grad_norm": 1, "tokens": 9, "seconds": 1, "token_accuracy": 0.5}
    sample = {"phase": "train", "host": 2**30, "limit": 2**35, "ranks": [{"host": 2**28, "gpu": 0}] * 2}
    rewrite_records(folder.metrics, (line | {"step": step + 1} for step in range(steps)))
    rewrite_records(folder.memory, (sample | {"time": step} for step in range(steps)))
    history = History(folder).refresh()
    return lambda: draw(history.refresh())


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    short, long = redraw(1000), redraw(100_000)
    turns = [[timeit.timeit(one, number=1) for one in (short, long)] for _ in range(15)]
    print_row("redraw at 1,000 and 100,000 steps, s", *(f"{min(own):.3f}" for own in zip(*turns, strict=True)))
    store, output, manager = deep_store("135m", 3, 4000), scratch(), KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    options = f"output_dir='{output}', device='cpu', world_size=2, compile=False, "
    options += "context_length=64, batch_size=1, max_steps=10**6"
    manager.client().execute(f"import fsdpqlora; fsdpqlora.train('{store}', 'dummy', {options})")
    wait_until(lambda: (output / "metrics.jsonl").exists())
    time.sleep(10)  # The first steps are slow, and would all be watched
    run, watched, frozen, busy = Run(output), [], [], 0.0
    watchers = [
        psutil.Process(int(pid)) for pid in (manager.provisioner.pid, (output / "logs/supervisor.pid").read_text())
    ]
    for _ in range(WINDOWS):
        busy -= sum(sum(process.cpu_times()[:2]) for process in watchers)
        watched += window(run)
        for process in watchers:
            process.suspend()
        frozen += window(run)
        busy += sum(sum(process.cpu_times()[:2]) for process in watchers)
        for process in watchers:
            process.resume()
    run.stop()
    manager.shutdown_kernel(now=True)
    print_row("steps", len(watched), len(frozen))
    print_row("slower by", f"{statistics.mean(watched) / statistics.mean(frozen) - 1:.1%}")
    print_row("share of one core", f"{busy / (WINDOWS * SECONDS):.1%}")
