"""Every causal language model of transformers, tiny, against stock transformers and PEFT.

Give names to try only those. `--docs` rewrites the lists in docs/models.md from the results.
"""

import argparse
import json
import multiprocessing
import sys
import textwrap
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fsdpqlora.base.opening import open_base
from fsdpqlora.config import Config
from fsdpqlora.errors import Refused
from fsdpqlora.model.families import FAMILIES, block_experts, is_plain_linear
from fsdpqlora.testing import stock_model, use_scratch_home
from fsdpqlora.testing.architectures import tiny_architecture
from fsdpqlora.testing.comparing import compare_with_stock

TOLERANCE = 1e-3
NAMES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *FAMILIES} - {"llava"})
DOCS, MARK = Path(__file__).parents[1] / "docs" / "models.md", "<!-- benchmarks/architectures.py writes the rest -->"


def described(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]} ({Path(place.filename).name}:{place.lineno})"


def train_stock(folder: Path) -> None:
    """One backward pass of transformers and PEFT alone."""
    model, ids = stock_model(folder), torch.arange(2, 23)[None]
    linears = [name for name, module in model.named_modules() if is_plain_linear(module)]
    targets = [name for name in linears if any(map(str.isdigit, name.split("."))) and "out_proj" not in name]
    get_peft_model(model, LoraConfig(r=2, target_modules=targets))(
        input_ids=ids, use_cache=False
    ).logits.sum().backward()


def outcome(name: str) -> dict:
    try:
        train_stock(folder := tiny_architecture(name))
    except Exception as error:
        return {"verdict": "no reference", "why": described(error)}
    try:
        has_experts = bool(block_experts(open_base(Config(str(folder))).skeleton))
    except Refused as refusal:
        return {"verdict": "refused", "why": str(refusal)}
    except Exception as error:
        return {"verdict": "crashes", "why": described(error)}
    try:
        result = compare_with_stock(folder, lora_target_modules="all,experts" if has_experts else "all")
    except Exception as error:
        return {"verdict": "crashes", "why": described(error)}
    is_close = all(error < TOLERANCE for error in result["errors"].values())
    return {"verdict": "matches" if is_close else "differs", "experts": has_experts} | result


def write_docs(results: dict[str, dict]) -> None:
    def listed(title: str, wanted) -> str:
        names = ", ".join(f"`{name}`" for name, result in sorted(results.items()) if wanted(result))
        return f"### {title}\n\n{textwrap.fill(names, 120)}\n"

    reasons = (result["why"].split(". ")[0] for result in results.values() if result["verdict"] == "refused")
    parts = [
        f"With transformers {transformers.__version__}.\n",
        listed("Match, and pack", lambda result: result["verdict"] == "matches" and result["packed"]),
        listed(
            "Match, with padded micro-batches", lambda result: result["verdict"] == "matches" and not result["packed"]
        ),
        listed("Of those, with adapters on their experts", lambda result: result.get("experts")),
        "### Refused by `plan`\n\n" + "".join(f"- {reason.partition(', nor')[0]}.\n" for reason in sorted(reasons)),
        listed(
            "Not compared: no tiny model of them trains in the stock stack", lambda r: r["verdict"] == "no reference"
        ),
    ]
    DOCS.write_text("\n".join([DOCS.read_text().partition(MARK)[0] + MARK + "\n", *parts]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--docs", action="store_true")
    arguments, results = parser.parse_args(), {}
    use_scratch_home()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    outcome("llama")  # So that the workers inherit every import
    with multiprocessing.get_context("fork").Pool() as pool:
        for name, result in zip(arguments.names, pool.imap(outcome, arguments.names), strict=True):
            results[name] = result
            print(name, json.dumps(result), flush=True)
    counts = Counter(result["verdict"] for result in results.values())
    share = counts["matches"] / max(1, len(results) - counts["no reference"])
    ratios = [ratio for result in results.values() for ratio in result.get("forecast", ())] or [1]
    print(f"{dict(counts)}: {share:.1%} match. Forecast over saved bytes: {min(ratios):.2f} to {max(ratios):.2f}")
    if arguments.docs:
        write_docs(results)
    sys.exit(bool(counts["crashes"] or counts["differs"] or share < 0.9 or min(ratios) < 1 or max(ratios) > 1.5))


if __name__ == "__main__":
    main()
