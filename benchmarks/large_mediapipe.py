"""Show that bundles past 2 GB and 4 GB, where flatbuffers and plain zips end, run in LiteRT-LM.

Needs the `dev` extra, 16 GB of disk and 10 GB of memory. It fails unless both bundles of a random
float Llama generate the text that transformers does.
"""

import sys
import tempfile
from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))
from mediapipe_tools import export, greedy, litert_lm, save_sentencepiece_model

SIZES = {"hidden_size": 1024, "head_dim": 128, "intermediate_size": 46080, "num_hidden_layers": 8}
PROMPT, LENGTH, CONTEXT = "The class", 8, 32


def save_large_model(folder: Path) -> str:
    """Return its greedy text. Matrices are windows on one random sequence, which is quick."""
    tokenizer = AutoTokenizer.from_pretrained(save_sentencepiece_model(folder))
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **SIZES))
    torch.manual_seed(0)
    pool = (torch.randn(1_000_003) * 0.02).bfloat16().float().repeat(48)
    weights = {}
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        window = pool[1000 * number :][: tensor.numel()].view(tensor.shape)
        weights[name] = window if tensor.dim() == 2 else torch.ones(tensor.shape)
    weights["lm_head.weight"] = weights["lm_head.weight"].clone()
    weights["lm_head.weight"][list(tokenizer.added_tokens_decoder)] = 0  # no special tokens
    model.load_state_dict(weights, assign=True)
    text = tokenizer.decode(greedy(model.eval(), tokenizer(PROMPT)["input_ids"], LENGTH))
    model.bfloat16().save_pretrained(folder)
    return text.strip()


def main(folder: Path) -> None:
    expected = save_large_model(folder / "model")
    print(f"transformers: {expected!r}")
    path = export(
        folder / "model", folder / "run", "--recipe", "float", "--context-length", CONTEXT
    )
    for file in (path, path.with_suffix(".task")):
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            case = {"file": file, "cache": cache, "context": CONTEXT, "length": LENGTH}
            (answer,) = litert_lm(folder, case | {"prompts": [PROMPT]})
        text = answer["texts"][0].strip()
        print(f"{file.name}, {file.stat().st_size / 1e9:.2f} GB: {text!r}")
        if text != expected:
            sys.exit("The texts differ.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
