"""Quantize SmolLM2-135M to INT8 on Python's own documentation, and score it on another part."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

from distquant.cli import main

FOLDER = Path("runs/demo")
CALIBRATION_FILE = FOLDER / "calibration.jsonl"
HELD_OUT_FILE = FOLDER / "held-out.txt"

pages = [text for _, text in sorted(topics.items()) if len(text) > 1500]
held_out_pages = pages[::6]
# Some pages repeat others, so a passage of each is looked for in the held-out pages.
calibration_pages = []
for page in pages:
    passage = page[200:400]
    if not any(passage in held_out for held_out in held_out_pages):
        calibration_pages.append(page)

FOLDER.mkdir(parents=True, exist_ok=True)
rows = [json.dumps({"text": page}) + "\n" for page in calibration_pages]
CALIBRATION_FILE.write_text("".join(rows), "utf-8")
HELD_OUT_FILE.write_text("\n".join(held_out_pages), "utf-8")

quantize = (
    f"quantize HuggingFaceTB/SmolLM2-135M --out {FOLDER}/smol --recipe int8 --dtype float32"
    f" --data {CALIBRATION_FILE} --samples 16"
)
evaluate = f"eval {FOLDER}/smol --data {HELD_OUT_FILE} --samples 4"
for command in (quantize, evaluate):
    print(f"\n$ distquant {command}", flush=True)
    status = main(command.split())
    if status != 0:
        sys.exit(status)
