"""The proof that the ring can run a model: a thin random copy runs whole, as transformers runs it,
and then block by block. Unless the two agree, the model is refused."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from distquant.errors import UserError
from distquant.model.architecture import NO_LIMIT, Architecture, tables_outside
from distquant.model.families import Family
from distquant.model.skeleton import build_skeleton
from distquant.model.states import TOKENS, States, without
from distquant.model.stepping import Stepper
from distquant.model.tracing.flows import WholePass, flows_between, whole_pass, with_inputs
from distquant.model.tracing.thin import thin_copy

SHAPE = (2, 9)
_CHANGED_FROM = 5  # the second pass has other tokens from here on, in the first sequence
_TOLERANCE = 1e-4
_CPU = torch.device("cpu")


class Proof:
    def __init__(self, config_json: dict[str, Any]) -> None:
        self._model = model = thin_copy(config_json)
        skeleton, text = build_skeleton(config_json, torch.float32), model.config.get_text_config()
        heads = _size(text, "num_attention_heads", 1)
        self.heads = heads, _size(text, "num_key_value_heads", heads)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        first, self._tokens = _two_texts(min(vocabulary, 256))
        classes = [type(module) for module in model.modules()]
        whole = whole_pass(model, first)
        if classes != [type(module) for module in model.modules()]:
            raise UserError("it swaps its own modules by the text's length")
        self._logits = model(input_ids=self._tokens, use_cache=False).logits
        _check_causal(whole.logits, self._logits)
        self.arch = _outline(skeleton, whole, self.heads[1])
        self.stepper = Stepper(skeleton, self.arch, _CPU)
        flows = with_inputs(
            [*self.arch.flows], whole.steps, self.stepper.calls(SHAPE, torch.float32)
        )
        flat = next(iter(whole.steps[0].call.values())).shape[:-1] == SHAPE
        a_tree = any(flow.takes for flow in flows) or not flat
        self.arch = self.stepper.arch = replace(self.arch, flows=(*flows,), hands_on_a_tree=a_tree)

    def steps(self) -> Iterator[tuple[int, nn.Module, States]]:
        """Each block and what it is given. At the end, the logits must be the whole model's."""
        stepper, state = self.stepper, self._model.state_dict()
        outside = {name: state[name] for name in self.arch.outside}
        states, largest = stepper.embed(outside, self._tokens), 0
        for index, block in enumerate(self._model.get_submodule(self.arch.family.blocks)):
            # Copies, as between two workers: nothing else may reach the next block.
            states = {key: tensor.clone() for key, tensor in states.items()}
            largest = max(largest, sum(t.numel() for t in without(states, TOKENS).values()))
            yield index, block, states
            states = stepper.run(block, index, states, torch.float32)
        self.arch = replace(self.arch, state_size=largest // prod(SHAPE))
        head = self._model.get_submodule(self.arch.family.outer["head"])
        logits = stepper.logits(head(stepper.finale(outside, states)).flatten(0, 1))
        if not _agree(logits.unflatten(0, SHAPE), self._logits):
            raise UserError("that gives other logits than transformers' pass over the whole model")


def _outline(skeleton: Any, whole: WholePass, kv_heads: int) -> Architecture:
    """All but the blocks' layouts."""
    names = {module: name for name, module in skeleton.named_modules()}
    embedding, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    if not isinstance(head, nn.Linear) or names[head] not in whole.called:
        raise UserError("its logits don't come from one linear head")
    if any(name.startswith(f"{whole.blocks}.") for name in skeleton.all_tied_weights_keys):
        raise UserError("its blocks share weights")
    towers, text = _towers(skeleton, whole), skeleton.config.get_text_config()
    others = tuple(f"{name}." for name in (whole.blocks, *towers))
    width = next(iter(whole.steps[0].call.values())).shape[-1]
    outer = {"embedding": names[embedding], "head": names[head]}
    return Architecture(
        model_type=skeleton.config.model_type,
        family=Family(outer=outer, blocks=whole.blocks, added=True),
        layouts=(),
        flows=tuple(flows_between(whole.steps)),
        outside=tuple(name for name in skeleton.state_dict() if not f"{name}.".startswith(others)),
        tables=tables_outside(skeleton, whole.blocks),
        towers=towers,
        hidden_size=width,
        state_size=width,
        embedding_size=head.in_features,
        vocab_size=len(embedding.weight),
        max_positions=_size(text, "max_position_embeddings", NO_LIMIT),
        kv_heads=kv_heads,
    )


def _towers(skeleton: Any, whole: WholePass) -> tuple[str, ...]:
    """What lies beside a wrapped language model, and text doesn't reach."""
    if skeleton.config.get_text_config() is skeleton.config:
        return ()
    models = [n for n, m in skeleton.named_modules() if isinstance(m, PreTrainedModel)]
    language = max((n for n in models if whole.blocks.startswith(f"{n}.")), key=len, default="")
    towers = []
    for name in skeleton.state_dict():
        paths = [name.rsplit(".", n)[0] for n in range(name.count("."), -1, -1)]
        owner = skeleton.get_submodule(name.rpartition(".")[0])
        used = not [*owner.children()] and name.rpartition(".")[0] in whole.called
        if not (used or name.startswith(f"{language}.")):
            towers.append(next(path for path in paths if path not in whole.called))
    return tuple(dict.fromkeys(towers))


def _check_causal(first: Tensor, second: Tensor) -> None:
    """Rows are padded on the right and share micro-batches, which must not change them."""
    if not (first.isfinite().all() and first.shape[:-1] == SHAPE):
        raise UserError("a random copy of it gives no finite logits for each token")
    if not (_agree(second[0, :_CHANGED_FROM], first[0, :_CHANGED_FROM])):
        raise UserError("it attends to later tokens, as an encoder does")
    if not _agree(second[1], first[1]):
        raise UserError("its results for one sequence depend on the others")


def _two_texts(vocabulary: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(vocabulary // 4, vocabulary // 2, SHAPE, generator=generator)
    second = first.clone()
    second[0, _CHANGED_FROM:] += vocabulary // 4
    return first, second


def _agree(got: Tensor, want: Tensor) -> bool:
    return got.shape == want.shape and bool((got - want).norm() <= _TOLERANCE * want.norm())


def _size(config: Any, name: str, default: int) -> int:
    """Some configs have a size for each block instead, and raise an error when asked for one."""
    value = config.to_dict().get(config.attribute_map.get(name, name))
    return value if isinstance(value, int) and value > 0 else default
