"""Remove in turn each move to a device and each wait in `parallel/` and `inference/`. A test must fail for each.

`card_mutations.py [FILE:LINE ...]` tries only those.
"""

import ast
import multiprocessing
import os
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = ["tests/27_card_paths", "tests/26_card_training"]
WAITS = {"wait", "wait_event", "finish", "synchronize", "result"}


def without(call):
    """The source that stands in for a call once its move or wait is gone. None if it has neither."""
    name = getattr(call.func, "attr", "")
    arguments = [ast.unparse(argument) for argument in (*call.args, *call.keywords)]
    if name == "cpu":
        return ast.unparse(call.func.value)
    if name == "to" and "device" in arguments[0]:
        owner = ast.unparse(call.func.value)
        if "'meta'" in arguments[0]:
            return f"{owner}.to({arguments[0].replace('else device', f'else {owner}.device')})"
        return f"{owner}.to({', '.join([f'{owner}.device', *arguments[1:]])})"
    if name in WAITS and (name != "result" or ast.unparse(call.func.value) == "copied"):
        return f"[{', '.join(arguments)}]"
    return None


def mutants(file):
    """Each one's line, what it lacks, and its source."""
    source = file.read_text()
    lines = source.splitlines(keepends=True)
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call) and without(node)]
    for call in sorted(calls, key=lambda node: node.lineno):
        before = "".join(lines[: call.lineno - 1]) + lines[call.lineno - 1][: call.col_offset]
        after = lines[call.end_lineno - 1][call.end_col_offset :] + "".join(lines[call.end_lineno :])
        yield call.lineno, ast.unparse(call), before + without(call) + after


def first_failure(folder):
    """The first notebook that fails with the package in `folder`."""
    sys.path.insert(0, folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    import_module("fsdpqlora.testing").preload(None)
    for number, name in enumerate(NOTEBOOKS, 1):
        if not import_module("nbdev.test").test_nb(ROOT / "nbs" / f"{name}.ipynb")[0]:
            sys.exit(10 + number)


def main(wanted):
    import_module("peft")  # The forks share the slow imports, and import the package themselves
    survivors = 0
    for file in sorted([*ROOT.glob("fsdpqlora/parallel/*.py"), *ROOT.glob("fsdpqlora/inference/*.py")]):
        for line, removed, source in mutants(file):
            if wanted and f"{file.name}:{line}" not in wanted:
                continue
            with tempfile.TemporaryDirectory() as folder:
                shutil.copytree(ROOT / "fsdpqlora", Path(folder, "fsdpqlora"))
                Path(folder, file.relative_to(ROOT)).write_text(source)
                process = multiprocessing.get_context("fork").Process(target=first_failure, args=(folder,))
                process.start()
                process.join()
            failed = NOTEBOOKS[process.exitcode - 11] if process.exitcode > 10 else None
            survivors += not failed
            print(f"| {file.name}:{line} | `{removed}` | {failed or 'NO TEST FAILS'} |", flush=True)
    return survivors > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
