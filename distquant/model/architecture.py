"""The record of a model's sizes and of each block's layout. `tracing/` fills it in."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from distquant.model.families import Family, Site
from distquant.model.layout import BlockLayout, ExpertsForm, Linear
from distquant.model.states import Flow

# This is `max_positions` for a model with ALiBi or a recurrence, which has no table of positions.
NO_LIMIT = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that is known of a model's structure without its weights."""

    model_type: str
    family: Family
    layouts: tuple[BlockLayout, ...]  # There is one for each block. Equal ones are one object.
    flows: tuple[Flow, ...]  # There is one for each block.
    outside: tuple[str, ...]  # the language model's tensors before and after the blocks
    tables: tuple[str, ...]  # the embedding tables among the tensors `outside`
    hidden_size: int
    embedding_size: int  # the width of the head's input, which OPT-350M projects down
    state_size: int  # the most values that pass between two blocks, for each token
    vocab_size: int
    max_positions: int
    kv_heads: int
    hands_on_a_tree: bool = False  # Blocks pass on more than [sequences, positions, width] states.
    towers: tuple[str, ...] = ()  # the modules that text never reaches, such as a vision tower
    found_for: str | None = None  # a digest of the config, if no table has named the roles

    # Only a model with a table has these, for the targets that define its arithmetic themselves.
    intermediate_size: int = 0  # the first block's feed-forward width, or that of one expert
    heads: int = 0
    head_dim: int = 0
    logit_cap: float | None = None

    @property
    def blocks(self) -> int:
        """The number of blocks."""
        return len(self.flows)

    @property
    def experts(self) -> int:
        """The number of experts in a block that has any. It is 0 for a dense model."""
        return max(layout.experts for layout in self.layouts)

    @property
    def has_no_table(self) -> bool:
        """Whether the layout comes from tracing alone, with no table to name its roles."""
        return self.found_for is not None

    @cached_property
    def outer(self) -> dict[str, str]:
        """The model's name for each tensor outside the blocks, by its key in our files.

        The key is the module's role and the kind of tensor, as in `final_norm.bias`. If the module
        has no role, the key is the name itself.
        """
        roles = {module: role for role, module in self.family.outer.items()}
        names = {}
        for name in self.outside:
            module, _, kind = name.rpartition(".")
            key = f"{roles[module]}.{kind}" if module in roles else name
            names[key] = name
        return names

    def block(self, index: int) -> BlockLayout:
        """Return the layout of one block."""
        return self.layouts[index]

    def linears(self) -> list[tuple[int, Linear]]:
        """Return every linear layer of every block, each with its block's index."""
        return [
            (index, linear)
            for index in range(self.blocks)
            for linear in self.block(index).linears.values()
        ]

    def stored_name(self, index: int, module: str) -> str:
        """Return the full name of a block's module, as the family's checkpoints spell it.

        For a model with no table, this is transformers' name.
        """
        return self.family.stored_name(f"{self.family.blocks}.{index}.{module}")

    def to_json(self) -> dict[str, Any] | None:
        """Return the architecture as JSON for a run to keep, or None if it has a table.

        A run's files are keyed by roles and sites. Where no table fixes those names, the run must
        keep them, since a later release might trace the model differently.
        """
        if not self.has_no_table:
            return None
        distinct = list({id(layout): layout for layout in self.layouts}.values())
        stored = asdict(replace(self, layouts=tuple(distinct)))
        stored["family"] = {"outer": self.family.outer, "blocks": self.family.blocks}
        stored["order"] = [distinct.index(layout) for layout in self.layouts]
        return _convert_sequences(stored, list)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Architecture":
        """Rebuild the architecture that `to_json` stored."""
        fields = _convert_sequences(stored, tuple)
        distinct = [_layout_from_json(layout) for layout in fields["layouts"]]
        order = fields.pop("order")
        fields["layouts"] = tuple(distinct[number] for number in order)
        fields["flows"] = tuple(Flow(**flow) for flow in fields["flows"])
        transposed = any(layout.transposed for layout in distinct)
        fields["family"] = Family(**fields["family"], transposed=transposed, added=True)
        return cls(**fields)


def _layout_from_json(stored: dict[str, Any]) -> BlockLayout:
    fields = dict(stored)
    fields["linears"] = {role: Linear(**linear) for role, linear in stored["linears"].items()}
    fields["sites"] = tuple(Site(**site) for site in stored["sites"])
    if stored["form"]:
        fields["form"] = ExpertsForm(**stored["form"])
    return BlockLayout(**fields)


def _convert_sequences(value: Any, sequence_type: type) -> Any:
    """Return a copy of nested data in which every list and tuple is a `sequence_type`.

    JSON has lists where the records have tuples, and the two never compare equal.
    """
    if isinstance(value, dict):
        return {key: _convert_sequences(item, sequence_type) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return sequence_type(_convert_sequences(item, sequence_type) for item in value)
    return value
