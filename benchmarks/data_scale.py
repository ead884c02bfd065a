"""The time and held memory of preparing 50,000 rows and 500,000, from a JSON array, with SmolLM2's tokenizer."""

import json
import time

from common import peak_held_gib, print_machine, print_row

from fsdpqlora.testing import scratch, use_scratch_home

if __name__ == "__main__":
    use_scratch_home()
    print_machine()
    print_row("rows", "seconds", "held GiB")
    for count in (1, 50_000, 500_000):
        rows = [{"question": f"What is {n} plus {n}?", "answer": f"It comes to {2 * n}."} for n in range(count)]
        (path := scratch() / "rows.json").write_text(json.dumps(rows))
        started = time.monotonic()
        held = peak_held_gib("preview", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dataset", path)
        print_row(f"{count:,}", time.monotonic() - started, held)
