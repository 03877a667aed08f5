"""Running several continuations of one context in a single sequence, each as if it were alone.

A mask hides the continuations from each other, and each one's positions follow the context's. That
is exact only where attention alone mixes tokens, and takes its mask and its positions as given.
"""

from typing import Any

import torch
from torch import Tensor

from distquant.model.architecture import Architecture

# The tests compare each of these families' branches with plain sequences.
FAMILIES_WITH_BRANCHES = frozenset(
    [
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "gemma",
        "gemma2",
        "gemma3_text",
        "phi3",
        "granite",
        "granitemoe",
        "olmo2",
        "smollm3",
        "glm4_moe",
        "deepseek_v3",
        "gpt_oss",
        "gpt_neox",
        "gpt2",
    ]
)


def branch_reach(arch: Architecture, config: Any) -> int:
    """Return the most tokens that a context and one branch may have. It is 0 for no branches.

    One mask serves all the blocks, so no sliding window may hide a token. Rotary scaling that
    depends on a sequence's length must not have begun either.
    """
    if arch.model_type not in FAMILIES_WITH_BRANCHES:
        return 0
    limits = [arch.max_positions]
    for key in ("sliding_window", "original_max_position_embeddings"):
        limits.append(getattr(config, key, None) or arch.max_positions)
    return min(limits)


def branch_inputs(branches: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """Return a model's arguments for sequences whose tokens have these numbers of branches.

    `branches` is [sequences, positions], with 0 for the context, which comes first.
    """
    width = branches.shape[1]
    is_earlier = torch.ones(width, width, dtype=torch.bool, device=branches.device).tril()
    seen = branches[:, None, :]
    sees = is_earlier & ((seen == 0) | (seen == branches[:, :, None]))
    mask = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
    return {"attention_mask": mask[:, None], "position_ids": sees.sum(-1) - 1}
