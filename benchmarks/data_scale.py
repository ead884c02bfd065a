"""The CPU time and held memory of preparing 50,000 rows and 500,000, from a JSON array, with SmolLM2's tokenizer."""

import json
import os

from common import peak_held_gib, print_machine, print_row

from fsdpqlora.testing import scratch, use_scratch_home


def cpu_seconds():
    """The time of all finished commands, which unlike the clock does not depend on what else is running."""
    return os.times().children_user + os.times().children_system


if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    print_row("rows", "CPU seconds", "held GiB")
    for count in (50_000, 500_000):
        rows = [{"question": f"Double {n}?", "answer": str(2 * n)} for n in range(count)]
        (path := scratch() / "rows.json").write_text(json.dumps(rows))
        before = cpu_seconds()
        held = peak_held_gib("preview", "HuggingFaceTB/SmolLM2-135M", "--dataset", path)
        print_row(f"{count:,}", cpu_seconds() - before, held)
