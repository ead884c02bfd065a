"""The held memory of `generate`, first quantizing included, and of `merge`, on a whole 7B-shaped checkpoint."""

import shutil
import time

from common import peak_held_gib, print_machine, print_row, random_checkpoint

from fsdpqlora.testing import scratch, tiny_adapter, use_scratch_home

if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    model, merged = random_checkpoint("7b", 32), scratch() / "merged"
    adapter = tiny_adapter(model, lora_rank=64)
    print_row("command", "held GiB", "seconds")
    for command in (
        ["generate", model, "--prompt", "Hello", "--max_new_tokens", 3],
        ["generate", adapter, "--prompt", "Hello", "--max_new_tokens", 3],
        ["merge", adapter, merged],
    ):
        started = time.monotonic()
        held = peak_held_gib(*command)
        print_row(
            command[0], "bare model" if command[1] == model else "adapter", held, round(time.monotonic() - started)
        )
        shutil.rmtree(merged, ignore_errors=True)
