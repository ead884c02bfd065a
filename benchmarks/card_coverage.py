"""How many of the statements that only a GPU reaches run in the tests on simulated cards. The aim is 95%.

Such a statement is in a branch on the device, or in one of `GPU_ONLY`. Ranks are ended by SIGKILL, so each process
writes a line down the moment that it first runs it.
"""

import ast
import os
import re
import sys
import tempfile
import threading
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "fsdpqlora"
NOTEBOOKS = ["tests/26_card_training", "tests/27_card_paths", "tests/28_card_commands"]
GPU_ONLY = {  # Functions and classes that no CPU run calls
    "devices.py": "use_card current_card capability pin unpin side_stream compute_stream on_stream sleeping_event",
    "parallel/link.py": "CudaLink",
    "kernels/attention.py": "_cuda_arguments",
    "inference/tuned.py": "_moved _cross_cards",
    "planning/comparisons.py": "_peer_copies",
    "compat.py": "record_allocations dump_allocations",
}
ON_GPU = re.compile(r"== 'cuda'|\.is_cuda|not \w+\.is_cpu|!= 'cpu'|cards > 1|any\(cards\)|cuda\.is_init|snapshot")
ON_CPU = re.compile(r"^(\S+ == 'cpu'|not torch\.cuda\S+|size is None or device == 'cpu'|self.weight.device == \S+)$")


def trace():
    """Write each line of the package that this process runs to the file that the environment names."""
    log, seen = os.open(os.environ["LINES_RUN"], os.O_WRONLY | os.O_APPEND), set()
    prefix = str(PACKAGE)

    def on_line(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if place not in seen:
            seen.add(place)
            os.write(log, f"{place[0]} {place[1]}\n".encode())
        return on_line

    def on_call(frame, event, argument):
        name = frame.f_code.co_filename
        return on_line if name.startswith(prefix) and "simulation" not in name else None

    sys.settrace(on_call)
    threading.settrace(on_call)


def gpu_statements(file):
    """The statements of a module that only a GPU reaches."""
    names, roots = GPU_ONLY.get(str(file.relative_to(PACKAGE)), "").split(), []
    for node in ast.walk(ast.parse(file.read_text())):
        body = getattr(node, "body", None)
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names:
            roots += body
        if isinstance(node, ast.If):
            test = ast.unparse(node.test)
            roots += node.orelse if ON_CPU.match(test) else body if ON_GPU.search(test) else []
        for at, statement in enumerate(body if isinstance(body, list) else []):
            returns_early = isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return)
            if returns_early and ON_CPU.match(ast.unparse(statement.test)):
                roots += body[at + 1 :]
    statements = {node for root in roots for node in ast.walk(root) if isinstance(node, ast.stmt)}
    return [node for node in statements if not isinstance(node, ast.FunctionDef) and not is_docstring(node)]


def is_docstring(node):
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def run_tests():
    """The lines that the notebooks run, in this process and in all that it starts."""
    import_module("fsdpqlora.testing").preload(None)
    machine = import_module("fsdpqlora.simulation.machine")
    machine._SITECUSTOMIZE += f"sys.path.append({str(ROOT / 'benchmarks')!r})\n"
    machine._SITECUSTOMIZE += "import card_coverage\ncard_coverage.trace()\n"
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ["LINES_RUN"] = log.name
        trace()
        for name in NOTEBOOKS:
            assert import_module("nbdev.test").test_nb(ROOT / "nbs" / f"{name}.ipynb")[0], name
        return {(Path(file), int(line)) for file, line in (text.rsplit(maxsplit=1) for text in log)}


def main():
    lines_run, total, missed = run_tests(), 0, 0
    for file in sorted(PACKAGE.rglob("[a-z]*.py")):
        if file.parent.name in ("simulation", "testing"):
            continue
        for node in sorted(gpu_statements(file), key=lambda node: node.lineno):
            total += 1
            if not any((file, line) in lines_run for line in range(node.lineno, node.end_lineno + 1)):
                missed += 1
                print(f"Not run: {file.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node).splitlines()[0]}")
    print(f"{total - missed} of {total} statements ran: {1 - missed / total:.1%}")
    return missed > 0.05 * total


if __name__ == "__main__":
    sys.exit(main())
