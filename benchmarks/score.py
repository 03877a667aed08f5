"""Score an exported folder as transformers runs it, with no distquant code: any tool's will do.

python benchmarks/score.py FLOAT_MODEL FOLDER TEXT [WINDOWS_TO_SKIP]
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH = 8, 512

original, exported, text = sys.argv[1:4]
start = int(sys.argv[4]) * LENGTH if sys.argv[4:] else 0
torch.set_grad_enabled(False)
tokens = AutoTokenizer.from_pretrained(original)(Path(text).read_text("utf-8")).input_ids
pair = [AutoModelForCausalLM.from_pretrained(m, dtype=torch.float32) for m in (original, exported)]


def widen(layer: torch.nn.Module, _: object) -> None:
    """compressed-tensors decodes FP4 to bfloat16 on first use, whatever the model's type."""
    layer.weight.data = layer.weight.data.float()


for module in pair[1].modules():
    if isinstance(module, torch.nn.Linear):
        module.register_forward_pre_hook(widen)
figures = []
for window in torch.tensor(tokens[start : start + WINDOWS * LENGTH]).split(LENGTH):
    before, after = (model(window[None], labels=window[None]) for model in pair)
    p, q = (output.logits[0].log_softmax(-1) for output in (before, after))
    kl = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    figures.append(torch.stack([before.loss, after.loss, kl]))
float_loss, loss, kl = torch.stack(figures).mean(0)
print(
    json.dumps({"float": float_loss.exp().item(), "perplexity": loss.exp().item(), "kl": kl.item()})
)
