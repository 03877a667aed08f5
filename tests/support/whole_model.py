"""What hooks see in transformers' own pass over a whole model: the reference for statistics."""

from collections import defaultdict
from functools import partial

import models
import torch
from transformers import AutoTokenizer, DynamicCache
from transformers.pytorch_utils import Conv1D


def whole_model_pass(folder, dtype, arch, samples, seq_len=64):
    """Run the first `samples` texts, one at a time, and return the layers' inputs and the caches.

    The inputs map each linear module's name to a pair for each text: the rows of its first token,
    and those of its later tokens. There is a KV cache for each text.
    """
    model = models.load(folder, dtype)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = defaultdict(list)

    def record(name, rows, first_tokens=1):
        rows = rows.flatten(0, -2)
        inputs[name].append((rows[:first_tokens], rows[first_tokens:]))

    def record_linear(name, _module, args):
        record(name, args[0])

    def record_experts(block, experts, args):
        """The experts are fused parameters, so their inner values are worked out here."""
        hidden, chosen = args[:2]
        layers = next(layout.form for layout in arch.layouts if layout.form).layers
        record(f"{block}.mlp.gate", hidden)
        for number, gate_up in enumerate(experts.gate_up_proj):
            routed = (chosen == number).any(1)
            gate, up = torch.nn.functional.linear(hidden[routed], gate_up).chunk(2, -1)
            gate_name, up_name, down_name = (f"{block}.mlp.experts.{number}.{n}" for n in layers)
            record(gate_name, hidden)
            record(up_name, hidden)
            record(down_name, experts.act_fn(gate) * up, first_tokens=int(routed[0]))

    for name, module in model.named_modules():
        name = name.replace("model.language_model.", "model.")
        if name.endswith(".mlp.experts"):
            block = name.removesuffix(".mlp.experts")
            module.register_forward_pre_hook(partial(record_experts, block))
        elif isinstance(module, torch.nn.Linear | Conv1D) and "project_" not in name:
            module.register_forward_pre_hook(partial(record_linear, name))

    caches = []
    for text in models.TEXTS[:samples]:
        cache = DynamicCache()  # With no config, it keeps what a window slides past.
        model(torch.tensor([tokenizer(text)["input_ids"][:seq_len]]), cache=cache)
        caches.append(cache)
    return inputs, caches
