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
from distquant.model.tracing import load_or_trace_architecture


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
    return {
        **_llama(width=512, ffn_width=1024, heads=8, kv_heads=2),
        "model_type": "qwen3_moe",
        "head_dim": 64,
        "moe_intermediate_size": 256,
        "num_experts": experts,
        "num_experts_per_tok": 8,
    }


SHAPES = {
    "moe16": _qwen3_moe(16),
    "moe128": _qwen3_moe(128),
    "moe160": _qwen3_moe(160),
    "tiny": _llama(width=128, ffn_width=256, heads=4, kv_heads=2),
    "1b": _llama(width=2048, ffn_width=5632, heads=32, kv_heads=4),
    "8b": _llama(width=4096, ffn_width=14336, heads=32, kv_heads=8),
    "70b": _llama(width=8192, ffn_width=28672, heads=64, kv_heads=8),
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


def write_model(folder: Path, sizes: dict, blocks: int, tokenizer_folder: Path) -> None:
    """Write a random model with these sizes, and copy into it a tokenizer whose vocabulary fits."""
    config = {
        **sizes,
        "num_hidden_layers": blocks,
        "max_position_embeddings": 2048,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
    }
    skeleton = build_skeleton(config)
    config["architectures"] = [type(skeleton).__name__]
    expected = expected_tensors(
        skeleton, load_or_trace_architecture(config, skeleton), torch.bfloat16
    )
    shapes = [
        (name, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        for name, tensor in expected.items()
    ]

    torch.manual_seed(0)
    tensors = ((name, _random_tensor(name, tensor.shape)) for name, tensor in shapes)
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", shapes, tensors)
    for path in tokenizer_folder.glob("tokenizer*.json"):
        shutil.copyfile(path, folder / path.name)
    # The config comes last, since the benchmarks take it to mean that the model is whole.
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _random_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    """Return random bfloat16 values: near one for a norm's weight, and near zero otherwise."""
    values = torch.randn(shape).mul_(0.02)
    is_norm = len(shape) == 1 and "bias" not in name
    if is_norm:
        values += 1
    return values.bfloat16()


if __name__ == "__main__":
    out, shape_name, depth = sys.argv[1:]
    smol_folder = locate("HuggingFaceTB/SmolLM2-135M").folder
    write_model(Path(out), SHAPES[shape_name], int(depth), smol_folder)
