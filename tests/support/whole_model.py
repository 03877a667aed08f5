"""What hooks see in transformers' own pass over a whole model: the reference for statistics."""

from collections import defaultdict

import models
import torch
from transformers import AutoTokenizer, DynamicCache
from transformers.pytorch_utils import Conv1D


def whole_model_pass(folder, dtype, arch, samples, seq_len=64):
    """Each linear layer's inputs, as (first token, later tokens), and the cache, for each row."""
    model, tokenizer = models.load(folder, dtype), AutoTokenizer.from_pretrained(folder)
    inputs, caches = defaultdict(list), []

    def record(name, rows, first=1):
        rows = rows.flatten(0, -2)
        inputs[name].append((rows[:first], rows[first:]))

    def record_experts(block, experts, hidden, chosen):
        """They are fused parameters, so their inner values are worked out here."""
        record(f"{block}.mlp.gate", hidden)
        for number, gate_up in enumerate(experts.gate_up_proj):
            routed = (chosen == number).any(1)
            gate, up = torch.nn.functional.linear(hidden[routed], gate_up).chunk(2, -1)
            names = [
                f"{block}.mlp.experts.{number}.{name}"
                for name in next(b.form for b in arch.layouts if b.form).layers
            ]
            record(names[0], hidden)
            record(names[1], hidden)
            record(names[2], experts.act_fn(gate) * up, int(routed[0]))

    for name, module in model.named_modules():
        name = name.replace("model.language_model.", "model.")
        if name.endswith(".mlp.experts"):
            block = name.removesuffix(".mlp.experts")
            module.register_forward_pre_hook(lambda m, xs, b=block: record_experts(b, m, *xs[:2]))
        elif isinstance(module, torch.nn.Linear | Conv1D) and "project_" not in name:
            module.register_forward_pre_hook(lambda _, args, name=name: record(name, args[0]))
    for text in models.TEXTS[:samples]:
        caches.append(DynamicCache())  # with no config, it keeps what a window slides past
        model(torch.tensor([tokenizer(text)["input_ids"][:seq_len]]), cache=caches[-1])
    return inputs, caches
