"""Write a model with random bfloat16 weights and SmolLM2's tokenizer, one tensor at a time.

python -m benchmarks.random_model FOLDER SHAPE BLOCKS
"""

import json
import shutil
import sys
from pathlib import Path

import torch

from distquant.base.tensorfile import write_safetensors
from distquant.model.formats.hub import locate
from distquant.model.names import expected_tensors
from distquant.model.skeleton import build_skeleton
from distquant.model.tracing import architecture_of


def _llama(width: int, ffn_width: int, heads: int, kv_heads: int) -> dict:
    return {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": ffn_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 49152,
    }


def _qwen3_moe(experts: int) -> dict:
    sizes = {"head_dim": 64, "moe_intermediate_size": 256, "num_experts_per_tok": 8}
    return _llama(512, 1024, 8, 2) | sizes | {"model_type": "qwen3_moe", "num_experts": experts}


SHAPES = {
    **{f"moe{experts}": _qwen3_moe(experts) for experts in (16, 128, 160)},
    "tiny": _llama(128, 256, 4, 2),
    "1b": _llama(2048, 5632, 32, 4),
    "8b": _llama(4096, 14336, 32, 8),
    "70b": _llama(8192, 28672, 64, 8),
    "falcon-rw-1b": {
        "model_type": "falcon",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "vocab_size": 50304,
        "alibi": True,
        "bias": True,
        "multi_query": False,
        "parallel_attn": False,
    },
}


def write_model(folder: Path, sizes: dict, blocks: int, tokenizer: Path) -> None:
    """`tokenizer` is the folder of a model whose vocabulary fits these sizes."""
    config = sizes | {"num_hidden_layers": blocks, "max_position_embeddings": 2048}
    config |= {"dtype": "bfloat16", "tie_word_embeddings": False}
    skeleton = build_skeleton(config)
    config["architectures"] = [type(skeleton).__name__]
    expected = expected_tensors(skeleton, architecture_of(config, skeleton), torch.bfloat16)
    shapes = [
        (name, torch.empty(s.shape, dtype=s.dtype, device="meta")) for name, s in expected.items()
    ]
    torch.manual_seed(0)
    tensors = (
        (name, torch.randn(t.shape).mul_(0.02).add_(t.dim() == 1 and "bias" not in name).bfloat16())
        for name, t in shapes
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", shapes, tensors)
    for path in tokenizer.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    smol = locate("HuggingFaceTB/SmolLM2-135M").folder
    write_model(Path(sys.argv[1]), SHAPES[sys.argv[2]], int(sys.argv[3]), smol)
