"""Score any tool's export as transformers runs it, with no distquant code, and print JSON.

python benchmarks/score.py FLOAT_MODEL FOLDER TEXT [WINDOWS_TO_SKIP]
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS = 8
WINDOW_TOKENS = 512


def read_windows(model: str, text: Path, skipped_windows: int) -> tuple[torch.Tensor, ...]:
    """Tokenize a text as one sequence, and return consecutive windows of its token ids."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text.read_text("utf-8")).input_ids
    start = skipped_windows * WINDOW_TOKENS
    return torch.tensor(tokens[start : start + WINDOWS * WINDOW_TOKENS]).split(WINDOW_TOKENS)


def load_export(folder: str) -> torch.nn.Module:
    """Load a quantized model so that it computes in float32."""

    def widen_weight(layer: torch.nn.Module, _: object) -> None:
        # compressed-tensors decodes FP4 to bfloat16 on first use, whatever the model's type.
        layer.weight.data = layer.weight.data.float()

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(widen_weight)
    return model


def score_window(
    float_model: torch.nn.Module, quantized_model: torch.nn.Module, window: torch.Tensor
) -> torch.Tensor:
    """Return the float model's loss on a window, the quantized model's, and the KL between them."""
    batch = window[None]
    float_output = float_model(batch, labels=batch)
    quantized_output = quantized_model(batch, labels=batch)
    kl = torch.nn.functional.kl_div(
        quantized_output.logits[0].log_softmax(-1),
        float_output.logits[0].log_softmax(-1),
        reduction="batchmean",
        log_target=True,
    )
    return torch.stack([float_output.loss, quantized_output.loss, kl])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("float_model")
    parser.add_argument("folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("windows_to_skip", type=int, nargs="?", default=0)
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    windows = read_windows(options.float_model, options.text, options.windows_to_skip)
    float_model = AutoModelForCausalLM.from_pretrained(options.float_model, dtype=torch.float32)
    quantized_model = load_export(options.folder)

    by_window = [score_window(float_model, quantized_model, window) for window in windows]
    float_loss, quantized_loss, kl = torch.stack(by_window).mean(0)
    scores = {
        "float": float_loss.exp().item(),
        "perplexity": quantized_loss.exp().item(),
        "kl": kl.item(),
    }
    print(json.dumps(scores))


if __name__ == "__main__":
    main()
