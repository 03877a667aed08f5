"""The proof that a model can be run block by block.

A thin random copy runs whole, as transformers runs it, and then one block at a time, as our workers
do. Unless the two give the same logits, the model is refused.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from distquant.errors import UserError
from distquant.model.architecture import NO_LIMIT, Architecture
from distquant.model.families import Family
from distquant.model.states import TOKENS, States, drop_subtrees
from distquant.model.stepping import Stepper, hidden_states_in
from distquant.model.tracing.flows import (
    WholePass,
    flows_between,
    whole_pass,
    with_embedding_inputs,
)
from distquant.model.tracing.thin import make_thin

TOKEN_SHAPE = (2, 9)  # [sequences, positions]
_FIRST_CHANGED_POSITION = 5  # From here on, the two texts differ in their first sequence.
_LARGEST_VOCABULARY = 256  # Token ids stay low, clear of a model's special tokens for images.
_TOLERANCE = 1e-4


class Proof:
    """One model's proof. Creating it runs the thin copy whole, and `steps` runs it block by block.

    `arch` is the model's architecture without the blocks' layouts. It is complete once `steps` has
    been exhausted.
    """

    def __init__(self, build_skeleton: Callable[[torch.dtype], Any]) -> None:
        model = make_thin(build_skeleton(torch.float32))
        self._model = model
        self.heads, kv_heads = _head_counts(model.config.get_text_config())

        vocabulary = len(model.get_input_embeddings().weight)
        first_text, self._tokens = _two_texts(min(vocabulary, _LARGEST_VOCABULARY))
        module_classes = [type(module) for module in model.modules()]
        whole = whole_pass(model, first_text)
        if module_classes != [type(module) for module in model.modules()]:
            raise UserError("it swaps its own modules by the text's length")
        self._logits = model(input_ids=self._tokens, use_cache=False).logits
        _check_causal(whole.logits, self._logits)

        skeleton = build_skeleton(torch.float32)
        arch = _architecture_without_layouts(skeleton, whole, kv_heads)
        self.stepper = Stepper(skeleton, arch, torch.device("cpu"))
        calls_from_shape = self.stepper.calls(TOKEN_SHAPE, torch.float32)
        flows = with_embedding_inputs(arch.flows, whole.steps, calls_from_shape)
        has_one_stream = hidden_states_in(whole.steps[0].call).shape[:-1] == TOKEN_SHAPE
        hands_on_a_tree = any(flow.takes for flow in flows) or not has_one_stream
        self.arch = replace(arch, flows=flows, hands_on_a_tree=hands_on_a_tree)
        self.stepper.arch = self.arch

    def steps(self) -> Iterator[tuple[int, nn.Module, States]]:
        """Run the thin copy block by block, yielding each block's index, module and input.

        After the last block, refuse the model unless its logits are those of the whole pass.
        """
        model_tensors = self._model.state_dict()
        outside = {name: model_tensors[name] for name in self.arch.outside}
        states = self.stepper.embed(outside, self._tokens)
        most_values = 0
        for index, block in enumerate(self._model.get_submodule(self.arch.family.blocks)):
            # The block gets copies, as from another worker, so that nothing else can reach it.
            states = {key: tensor.clone() for key, tensor in states.items()}
            values = sum(tensor.numel() for tensor in drop_subtrees(states, TOKENS).values())
            most_values = max(most_values, values)
            yield index, block, states
            states = self.stepper.run(block, index, states, torch.float32)
        self.arch = replace(self.arch, state_size=most_values // prod(TOKEN_SHAPE))

        head = self._model.get_submodule(self.arch.family.outer["head"])
        scores = head(self.stepper.head_input(outside, states))
        logits = self.stepper.logits(scores.flatten(0, 1)).unflatten(0, TOKEN_SHAPE)
        if not _are_close(logits, self._logits):
            raise UserError("that gives other logits than transformers' pass over the whole model")


def _architecture_without_layouts(skeleton: Any, whole: WholePass, kv_heads: int) -> Architecture:
    """Describe what a whole pass shows of a model. Refuse an odd head, or blocks that are tied."""
    module_names = {module: name for name, module in skeleton.named_modules()}
    embedding = skeleton.get_input_embeddings()
    head = skeleton.get_output_embeddings()
    block_prefix = f"{whole.blocks}."
    if not isinstance(head, nn.Linear) or module_names[head] not in whole.called:
        raise UserError("its logits don't come from one linear head")
    if any(name.startswith(block_prefix) for name in skeleton.all_tied_weights_keys):
        raise UserError("its blocks share weights")

    towers = _find_towers(skeleton, whole)
    not_outside = (block_prefix, *(f"{tower}." for tower in towers))
    outside = [name for name in skeleton.state_dict() if not f"{name}.".startswith(not_outside)]
    tables = [
        f"{name}.weight"
        for name, module in skeleton.named_modules()
        if isinstance(module, nn.Embedding) and not name.startswith(block_prefix)
    ]

    outer = {"embedding": module_names[embedding], "head": module_names[head]}
    hidden_size = hidden_states_in(whole.steps[0].call).shape[-1]
    text_config = skeleton.config.get_text_config()
    return Architecture(
        model_type=skeleton.config.model_type,
        family=Family(outer=outer, blocks=whole.blocks, added=True),
        layouts=(),
        flows=tuple(flows_between(whole.steps)),
        outside=tuple(outside),
        tables=tuple(tables),
        towers=towers,
        hidden_size=hidden_size,
        state_size=hidden_size,
        embedding_size=head.in_features,
        vocab_size=len(embedding.weight),
        max_positions=_config_size(text_config, "max_position_embeddings", NO_LIMIT),
        kv_heads=kv_heads,
    )


def _find_towers(skeleton: Any, whole: WholePass) -> tuple[str, ...]:
    """Return the names of the parts of a multimodal model that text doesn't reach.

    Each is the outermost module or tensor that lies beside the language model and did not run.
    """
    if skeleton.config.get_text_config() is skeleton.config:
        return ()
    models_around_blocks = [
        name
        for name, module in skeleton.named_modules()
        if isinstance(module, PreTrainedModel) and whole.blocks.startswith(f"{name}.")
    ]
    language_model = max(models_around_blocks, key=len, default="")

    towers = []
    for name in skeleton.state_dict():
        owner = name.rpartition(".")[0]
        owner_is_a_leaf = not list(skeleton.get_submodule(owner).children())
        is_used = owner_is_a_leaf and owner in whole.called
        if is_used or name.startswith(f"{language_model}."):
            continue
        parts = name.split(".")
        paths = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        towers.append(next(path for path in paths if path not in whole.called))
    return tuple(dict.fromkeys(towers))


def _two_texts(vocabulary: int) -> tuple[Tensor, Tensor]:
    """Return two batches of random tokens that differ only at the end of their first sequence."""
    generator = torch.Generator().manual_seed(0)
    first = torch.randint(vocabulary // 4, vocabulary // 2, TOKEN_SHAPE, generator=generator)
    second = first.clone()
    second[0, _FIRST_CHANGED_POSITION:] += vocabulary // 4
    return first, second


def _check_causal(first_logits: Tensor, second_logits: Tensor) -> None:
    """Refuse a model in which a token depends on later tokens, or on other sequences.

    The logits are those of `_two_texts`. Our sequences are padded on the right and share
    micro-batches, and neither may change their results.
    """
    if not (first_logits.isfinite().all() and first_logits.shape[:-1] == TOKEN_SHAPE):
        raise UserError("a random copy of it gives no finite logits for each token")
    unchanged = slice(_FIRST_CHANGED_POSITION)
    if not _are_close(second_logits[0, unchanged], first_logits[0, unchanged]):
        raise UserError("it attends to later tokens, as an encoder does")
    if not _are_close(second_logits[1], first_logits[1]):
        raise UserError("its results for one sequence depend on the others")


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())


def _head_counts(config: Any) -> tuple[int, int]:
    """Return the numbers of query heads and of KV heads that a language model's config states."""
    heads = _config_size(config, "num_attention_heads", 1)
    if config.model_type == "falcon":  # It has its own keys for KV heads.
        has_one_kv_head = config.multi_query and not config.new_decoder_architecture
        return heads, 1 if has_one_kv_head else config.num_kv_heads
    return heads, _config_size(config, "num_key_value_heads", heads)


def _config_size(config: Any, name: str, default: int) -> int:
    """Return a positive whole number from a config, or `default` if it has no such number."""
    # Some configs have a size for each block, and raise an error if it is read as an attribute.
    value = config.to_dict().get(config.attribute_map.get(name, name))
    return value if isinstance(value, int) and value > 0 else default
