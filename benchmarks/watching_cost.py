"""What the supervisor and a cell's dashboard cost a run on two CPU ranks.

A real kernel trains in a blocking cell. The kernel and the supervisor are frozen for every other window of time, and
the steps of the two kinds of window are compared. Their CPU time, as a share of one core, is the steadier figure.
"""

import statistics
import sys
import time

import psutil
from common import deep_store, print_machine, print_row
from jupyter_client import KernelManager

from fsdpqlora import Run
from fsdpqlora.testing import scratch, use_scratch_home, wait_until

WINDOWS, SECONDS = 4, 15


def window(run):
    """The times of the steps that fall wholly inside the next window."""
    first = len(run.metrics) + 1
    time.sleep(SECONDS)
    return [line["seconds"] for line in run.metrics[first:]]


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    store, output, manager = deep_store("135m", 3, 4000), scratch(), KernelManager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    options = f"output_dir='{output}', device='cpu', world_size=2, context_length=64, max_steps=10**6"
    manager.client().execute(f"import fsdpqlora; fsdpqlora.train('{store}', 'dummy', {options})")
    wait_until(lambda: (output / "metrics.jsonl").exists())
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
