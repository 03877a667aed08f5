"""Show that LiteRT-LM runs bundles past 2 GB and 4 GB, the limits of flatbuffers and plain zips.

This needs the `dev` extra, 16 GB of disk and 10 GB of memory. It fails unless both bundles of a
random float Llama generate the text that transformers does.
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
PROMPT = "The class"
GENERATED_TOKENS = 8
CONTEXT_LENGTH = 32


def random_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return random matrices, and norms of ones, in the shapes of a model's tensors.

    All matrices are views of one random sequence, which is much quicker than drawing each.
    """
    torch.manual_seed(0)
    sequence = (torch.randn(1_000_003) * 0.02).bfloat16().float().repeat(48)
    weights = {}
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        if tensor.dim() == 2:
            start = 1000 * number
            weights[name] = sequence[start : start + tensor.numel()].view(tensor.shape)
        else:
            weights[name] = torch.ones(tensor.shape)
    return weights


def save_large_model(folder: Path) -> str:
    """Save a large random Llama, and return the text that it generates greedily from the prompt."""
    tokenizer = AutoTokenizer.from_pretrained(save_sentencepiece_model(folder))
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **SIZES))

    weights = random_weights(model)
    # Rows of zeros in the head keep the model from generating special tokens.
    weights["lm_head.weight"] = weights["lm_head.weight"].clone()
    weights["lm_head.weight"][list(tokenizer.added_tokens_decoder)] = 0
    model.load_state_dict(weights, assign=True)

    generated = greedy(model.eval(), tokenizer(PROMPT)["input_ids"], GENERATED_TOKENS)
    model.bfloat16().save_pretrained(folder)
    return tokenizer.decode(generated).strip()


def generate_in_litert_lm(bundle: Path, scratch: Path) -> str:
    """Return the text that LiteRT-LM generates from the prompt with this bundle."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        case = {
            "file": bundle,
            "cache": cache,
            "context": CONTEXT_LENGTH,
            "length": GENERATED_TOKENS,
            "prompts": [PROMPT],
        }
        (answer,) = litert_lm(scratch, case)
    return answer["texts"][0].strip()


def main(scratch: Path) -> None:
    expected = save_large_model(scratch / "model")
    print(f"transformers: {expected!r}")

    flags = ("--recipe", "float", "--context-length", CONTEXT_LENGTH)
    litertlm_file = export(scratch / "model", scratch / "run", *flags)
    for bundle in (litertlm_file, litertlm_file.with_suffix(".task")):
        text = generate_in_litert_lm(bundle, scratch)
        print(f"{bundle.name}, {bundle.stat().st_size / 1e9:.2f} GB: {text!r}")
        if text != expected:
            sys.exit("The texts differ.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
