"""Real JupyterLab in Chromium: reloads, restarts, interrupts, and each command's output.

    python benchmarks/browser_check.py [--screenshots FOLDER] [CASE ...]

It uses the `chromium` on the PATH, or else Playwright's own. The case `readme` runs only when it is named: it trains
the demo's model, and its screenshot is the README's picture.
"""

import argparse
import json
import math
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import nbformat
import psutil
from playwright.sync_api import expect, sync_playwright

from fsdpqlora import Run
from fsdpqlora.errors import GIB
from fsdpqlora.folder import RunFolder, Tail, append_record
from fsdpqlora.testing import free_ports, scratch, sums, tiny_model, use_scratch_home, wait_until, write_jsonl

PANEL = "jupyterapp.shell.currentWidget"
expect.set_options(timeout=60_000)


class Notebook:
    """A notebook that is open in the page, and what a user does to it."""

    def __init__(self, page, root, screenshots):
        self.page, self.root, self.screenshots = page, root, screenshots
        options = {"model_name": str(tiny_model()), "dataset": str(write_jsonl(sums(20))), "device": "cpu"}
        self.imports = (
            f"from fsdpqlora import *\noptions = {options}\nlong = dict(options, max_steps=100_000, compile=False)"
        )

    def ready(self):
        self.page.wait_for_function(f"window.jupyterapp && {PANEL}?.sessionContext?.session?.kernel")

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, given]) => jupyterapp.commands.execute(name, given).then(() => 0)", [name, arguments]
        )

    def run(self, *sources):
        """Replace the cells with these, and run them all."""
        cells = [{"cell_type": "code", "source": source} for source in sources]
        self.page.evaluate(
            f"""cells => {{
                const model = {PANEL}.model.sharedModel, old = model.cells.length;
                model.insertCells(old, cells);
                model.deleteCellRange(0, old);
                jupyterapp.commands.execute("notebook:run-all-cells");
            }}""",
            cells,
        )

    def start(self):
        self.run(self.imports + "\nprint('ready')")
        self.shows("ready")

    def output(self, cell=0):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(cell).locator(".jp-OutputArea")

    def shows(self, pattern, cell=0):
        expect(self.output(cell)).to_contain_text(re.compile(pattern), use_inner_text=True)
        return re.search(pattern, self.output(cell).inner_text())

    def advances(self):
        """Both the text and the picture change."""
        image = self.output().locator("img.widget-image")
        expect(image).to_be_visible()
        step, picture = self.shows(r"step (\d+)/")[1], image.get_attribute("src")
        self.shows(rf"step (?!{step}/)\d+/")
        expect(image).not_to_have_attribute("src", picture)

    def saved(self):
        self.command("docmanager:save")
        return nbformat.read(self.root / "check.ipynb", 4).cells

    def reload(self):
        self.saved()
        self.page.reload()
        self.ready()

    def kernel(self, action):
        self.page.evaluate(f"{PANEL}.sessionContext.session.kernel.{action}()")

    @property
    def stop_button(self):
        return self.output().get_by_role("button", name="Stop")

    def shoot(self, name):
        """Screenshots in both themes, wide and narrow. Nothing may be wider than the notebook."""
        for theme, width in (("Dark", 1000), ("Dark", 1500), ("Light", 1000), ("Light", 1500)):
            self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            self.page.set_viewport_size({"width": width, "height": 1500})
            expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
            expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
            self.page.screenshot(path=self.screenshots / f"{name}-{theme.lower()}-{width}.png")
            assert self.page.locator(".jp-Notebook").evaluate("one => one.scrollWidth <= one.clientWidth")


def watching(book):
    """A reload, the Stop button, and what is then saved."""
    book.run("run = train(**long, output_dir='a', world_size=2, eval_fraction=0.2, eval_steps=20, detach=True)")
    book.advances()
    book.reload()
    book.advances()
    book.stop_button.click()
    book.shows(r'Stopped by the stop button\. Step \d+ is saved\. `resume\("a"\)`')
    expect(book.stop_button).to_be_hidden()

    book.run("run = resume('a', detach=True)")
    book.advances()
    book.shoot("live")
    book.stop_button.click()
    book.shows(r"\| stopped \|")
    expect(book.stop_button).to_have_count(0)
    outputs = json.dumps(book.saved()[0].outputs)
    assert all(part in outputs for part in ("image/png", "Stopped by", "A snapshot")) and "widget-view" not in outputs
    book.reload()
    assert " left" not in book.shows(r"step \d+/.*")[0]
    expect(book.output().locator("img")).to_be_visible()


def coming_back(book):
    """The run ends while the tab is closed."""
    book.run("run = train(**long, output_dir='b', detach=True)")
    book.advances()
    book.saved()
    address = book.page.url
    book.page.goto("about:blank")
    Run(book.root / "b").stop()
    book.page.goto(address)
    book.ready()
    book.shows(r"Stopped by request")


def restarting(book):
    """The old dashboard says that it is not live, and after a reload that it is a snapshot."""
    book.run("run = train(**long, output_dir='c', detach=True)")
    book.advances()
    book.kernel("restart")
    book.shows(r'Not live\. `Run\("c"\)\.watch\(\)`')
    book.reload()
    book.shows(r'A snapshot of step \d+, taken .* `Run\("c"\)\.watch\(\)`')
    book.shoot("not-live")
    book.start()
    book.run("Run('c').watch()")
    book.advances()
    book.stop_button.click()
    book.shows("Stopped by the stop button")


def blocking(book):
    """A reload while the kernel is busy, and then a restart."""
    book.run("run = train(**long, output_dir='d')")
    book.advances()
    book.reload()
    book.advances()
    book.kernel("restart")
    book.shows(r"Not live|Stopped by an interrupt")
    assert Run(book.root / "d").wait().state == "stopped"
    book.reload()
    book.start()


def interrupting(book):
    """Once, with a cell waiting; and twice, in a step that would never end."""
    book.run("run = train(**long, output_dir='e')", "print('uploaded')")
    book.advances()
    book.kernel("interrupt")
    book.shows(r'cancelled\. `Run\("e"\)` is this run')
    text = book.output().inner_text()
    assert "Traceback" not in text and text.count("Stopping") == 1 and not book.output(1).inner_text()
    book.shoot("interrupted")

    stall = "lambda event: event.step == 8 and __import__('time').sleep(999)"
    book.run(f"run = train(**long, output_dir='f', save_steps=4, callbacks=[{stall}])")
    book.shows("step 7/")
    book.kernel("interrupt")
    book.shows("Stopping")
    book.kernel("interrupt")
    book.shows(r"Stopped at once\. Step 4 is saved, and 3 steps were dropped")
    assert book.output().inner_text().count("Stopping") == 1


def killed_rank(book):
    book.run("run = train(**long, output_dir='g', world_size=2)")
    book.advances()
    *_, sample = Tail(RunFolder(book.root / "g").memory).new_records()
    os.kill(sample["ranks"][1]["pid"], signal.SIGKILL)
    book.shows(r'\| failed \|[\s\S]*Rank 1[\s\S]*`resume\("g"\)`')
    assert "Traceback" not in book.output().inner_text()
    book.shoot("killed")


def untrusted(book):
    """A notebook from elsewhere is saved and reloaded during a run."""
    book.run("run = train(**long, output_dir='i', detach=True)", "from IPython.display import HTML\nHTML('<b>Theirs')")
    book.advances()
    book.shows("Theirs", cell=1)
    book.saved()
    path = book.root / "check.ipynb"
    notebook = nbformat.read(path, 4)
    notebook.cells[1].source += "  # An edit elsewhere, which ends the trust"
    nbformat.write(notebook, path)
    book.page.reload()
    book.ready()
    book.shows(r'A snapshot of step \d+, taken .* `Run\("i"\)\.watch\(\)`')
    expect(book.output().locator("img")).to_be_visible()
    Run(book.root / "i").stop()


def running_again(book):
    """A finished cell is run again, and the page is reloaded before it is saved."""
    book.run("run = train(**options, max_steps=3, output_dir='j', overwrite=True)")
    book.shows("Finished")
    book.saved()
    book.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
    book.shows("Updated")
    book.page.reload()
    book.ready()
    book.shows(r"A snapshot of step 3, taken [\s\S]*Finished")
    Run(book.root / "j").wait()


def failing_after_reload(book):
    book.run("run = train(**long, output_dir='k')")
    book.advances()
    book.reload()
    book.advances()
    *_, sample = Tail(RunFolder(book.root / "k").memory).new_records()
    os.kill(sample["ranks"][0]["pid"], signal.SIGKILL)
    book.shows(r"Rank 0 was killed from outside")


def busy_kernel(book):
    """Stop is heard during `wait`, an interrupt shows no traceback, prints are bounded, and a folder may go."""
    chatty = "callbacks=[lambda event: print('line', event.step)]"
    book.run(f"run = train(**long, output_dir='l', detach=True, {chatty})", "print('waiting')\nrun.wait()")
    book.shows("waiting", cell=1)
    book.shows(r"earlier lines are in l/logs")
    assert book.output().inner_text().count("line ") <= 21
    book.stop_button.click()
    book.shows(r"Run\('l', stopped", cell=1)

    for call in ("run.generate('Hi', max_new_tokens=999, n=999)", "run.resume(detach=True, callbacks=[]).wait()"):
        book.run(f"print('begun')\n{call}")
        book.shows("begun")
        book.page.wait_for_timeout(8000)
        book.kernel("interrupt")
        book.shows(r"Interrupted\.")
        assert "Traceback" not in book.output().inner_text()

    book.run("run.watch()", "print('another cell')")
    book.advances()
    supervisor = psutil.Process(int((book.root / "l/logs/supervisor.pid").read_text()))
    family = [supervisor, *supervisor.children(recursive=True)]
    (book.root / "l").rename(scratch() / "gone")
    book.shows("l was deleted or moved")
    assert book.output(1).inner_text().strip() == "another cell"
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def rewards(book):
    functions = "def high(completion_ids): return [max(ids) / 272 for ids in completion_ids]"
    options = "reward=[high, 'last_number'], max_new_tokens=12, examples_per_step=4, eval_fraction=0.2, eval_steps=5"
    book.run(f"{functions}\nrun = train(**long, output_dir='m', {options})", "print('uploaded')")
    book.shows(r"step [2-9]\d/.* reward [\s\S]*The best reply[\s\S]*The worst reply")
    book.shoot("rewards")
    book.stop_button.click()
    book.shows(r"Stopped by the stop button[\s\S]*cancelled")
    assert not book.output(1).inner_text()


def commands(book):
    """Each one's output, in Python's words."""
    book.run("plan(**dict(options, device='auto'), gpus='2x24', host_gib=1)", "preview(**options, rows=1)")
    book.shows("The model is trained on text like this", cell=1)
    book.shows("A machine that fits: `host_gib=")
    assert " --" not in book.output().inner_text()
    book.shoot("plan")

    book.run(
        "runs = [train(**options, max_steps=20, lr=lr, output_dir=f'h{lr}') for lr in (0.01, 0.001)]\nprint('done')"
    )
    book.shows("done")
    cases = {
        "compare(runs)": r"lr +0\.01 +0\.001",
        "runs[0].evaluate(options['dataset'])": r"tuned +\d",
        "runs[0].generate('Hi', max_new_tokens=9)": r"\S",
        "runs[0].merge('merged').name": "merged",
        "launch(lambda: print('from a rank') or 7, world_size=2, device='cpu')": r"from a rank[\s\S]*\[7, 7\]",
        "train(**options, batchsize=2)": r"Did you mean `batch_size`\?",
    }
    book.run(*cases)
    for cell, pattern in enumerate(cases.values()):
        book.shows(pattern, cell)
    assert not any(output.output_type == "execute_result" for output in book.saved()[2].outputs)
    book.shoot("commands")


def two_cards(book):
    """A made-up run folder, as two GPUs would leave it."""
    (folder := RunFolder(book.root / "cards")).logs.mkdir(parents=True)
    folder.update(state="stopped", plan={"steps": 200, "host_gib": 4.7, "device_gib": 21.4, "device_limit_gib": 23.5})
    for tick in range(600):
        phase = "quantize" if tick < 150 else "load" if tick < 170 else "train"
        gpu = {"quantize": 2, "load": (tick - 150) * 0.6, "train": 20 + math.sin(tick) / 4}[phase]
        ranks = [{"host": (1.3 + (tick > 150) / 4) * GIB, "gpu": (gpu - rank / 3) * GIB} for rank in range(2)]
        sample = {"time": 10 * tick + 9000 * (tick > 450), "phase": phase, "ranks": ranks}
        append_record(folder.memory, sample | {"host": 2 * ranks[0]["host"] + GIB, "limit": 125 * GIB})
    for step in range(1, 141):
        loss = 1 + math.exp(-step / 25) + math.sin(step) / 30
        line = {"step": step, "loss": loss, "token_accuracy": 1.4 / (1 + loss), "lr": 2e-4 * min(1, step / 20)}
        append_record(folder.metrics, line | {"grad_norm": 1, "tokens": 16384, "seconds": 28 + math.sin(step)})
    book.run("Run('cards').watch()")
    book.shows(r"stopped .* GPU \d")
    book.shoot("two-cards")


def readme(book):
    book.run("from fsdpqlora.commands.demo import MODEL, demo_rows\nrows = demo_rows()\nprint('ready')")
    book.shows("ready")
    book.run(
        "run = train(MODEL, rows, output_dir='demo', world_size=2, max_steps=40, eval_fraction=0.2, eval_steps=10)"
    )
    expect(book.output()).to_contain_text("step 3", timeout=600_000)
    expect(book.output()).to_contain_text(re.compile(r"step 3[3-9]/"), timeout=600_000)
    book.page.set_viewport_size({"width": 1050, "height": 1800})
    book.output().locator(".widget-vbox").screenshot(path=book.screenshots / "dashboard.png")


CASES = [watching, coming_back, restarting, blocking, interrupting, killed_rank, commands, two_cards]
CASES += [running_again, failing_after_reload, busy_kernel, rewards, untrusted]


@contextmanager
def jupyter_lab(root):
    """The address of a notebook on a server of our own."""
    port, token = free_ports(), secrets.token_hex(16)
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=kernel), root / "check.ipynb")
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    own = {f"JUPYTER_{kind}_DIR": str(scratch()) for kind in ("CONFIG", "DATA", "RUNTIME")} | {"JUPYTER_TOKEN": token}

    (settings := Path(own["JUPYTER_CONFIG_DIR"], "lab/user-settings/@jupyterlab/apputils-extension")).mkdir(
        parents=True
    )
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')

    def is_up():
        with suppress(OSError):
            return urlopen(f"http://127.0.0.1:{port}/api")

    with subprocess.Popen(command, cwd=root, env=os.environ | own, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_up, 60)
            yield f"http://127.0.0.1:{port}/doc/tree/check.ipynb?token={token}"
        finally:
            for record in root.glob("*/run.json"):
                RunFolder(record.parent).request_stop("now")
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[case.__name__ for case in CASES])
    parser.add_argument("--screenshots", type=Path, default="screenshots")
    arguments = parser.parse_args()
    arguments.screenshots.mkdir(parents=True, exist_ok=True)
    use_scratch_home()
    with jupyter_lab(root := scratch()) as address, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("dialog", lambda dialog: dialog.accept())  # A busy kernel asks before its page is left
        page.goto(address)
        (book := Notebook(page, root, arguments.screenshots)).ready()
        book.start()
        for name in arguments.cases:
            try:
                {case.__name__: case for case in (*CASES, readme)}[name](book)
            except Exception:
                page.screenshot(path=arguments.screenshots / "failed.png")
                raise
            print(f"{name}: ok", flush=True)


if __name__ == "__main__":
    main()
