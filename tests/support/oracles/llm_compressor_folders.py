"""`llm_compressor_folders.py MODEL TEXT OUT SCHEME...`: llm-compressor's folder for each preset."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, text, out, *schemes = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(source)
texts = [json.loads(line)["text"] for line in Path(text).read_text().splitlines()[50:58]]
rows = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=64)))
for scheme in schemes:
    model = AutoModelForCausalLM.from_pretrained(source)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, dataset=rows, recipe=recipe, pipeline="basic")
    model.save_pretrained(Path(out, scheme), save_compressed=True)
