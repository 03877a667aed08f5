"""Quantize SmolLM2-135M to INT8 on Python's own documentation, and score it on another part."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

from distquant.cli import main

FOLDER = Path("runs/demo")
calibration, held_out = FOLDER / "calibration.jsonl", FOLDER / "held-out.txt"

pages = [text for _, text in sorted(topics.items()) if len(text) > 1500]
scored = pages[::6]
# Some pages repeat others, and the two parts must not overlap.
others = [page for page in pages if not any(page[200:400] in text for text in scored)]
FOLDER.mkdir(parents=True, exist_ok=True)
calibration.write_text("".join(json.dumps({"text": page}) + "\n" for page in others), "utf-8")
held_out.write_text("\n".join(scored), "utf-8")

for command in (
    f"quantize HuggingFaceTB/SmolLM2-135M --out {FOLDER}/smol --recipe int8 --dtype float32"
    f" --data {calibration} --samples 16",
    f"eval {FOLDER}/smol --data {held_out} --samples 4",
):
    print(f"\n$ distquant {command}", flush=True)
    if status := main(command.split()):
        sys.exit(status)
