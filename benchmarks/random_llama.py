"""A Llama with random weights and SmolLM2's tokenizer, written without holding it in memory."""

import json
import shutil
from pathlib import Path

import torch

from distquant.model.hub import locate
from distquant.model.skeleton import build_skeleton
from distquant.tensorfile import write_safetensors

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"

# Width, feed-forward width, heads, KV heads.
SHAPES = {
    "small": (1024, 2816, 16, 4),
    "1b": (2048, 5632, 32, 4),
    "8b": (4096, 14336, 32, 8),
    "70b": (8192, 28672, 64, 8),
}


def random_llama(folder: Path, shape: str, blocks: int) -> Path:
    """In bfloat16. A folder that is already complete is reused."""
    if (folder / "config.json").exists():
        return folder
    width, ffn_width, heads, kv_heads = SHAPES[shape]
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": ffn_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": blocks,
        "vocab_size": 49152,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }
    shapes = [(name, t.bfloat16()) for name, t in build_skeleton(config).state_dict().items()]
    torch.manual_seed(0)
    tensors = (
        (name, (torch.randn(t.shape) * 0.02 + (t.dim() == 1)).bfloat16()) for name, t in shapes
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", shapes, tensors)
    for path in locate(TOKENIZER).folder.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder
