"""Reading one JSON object of quantization labels, so that no label is overlooked."""

from collections.abc import Iterable
from typing import Any

from distquant.model.formats.labels.records import Tile


class Section:
    """A JSON object of labels, which ticks off each label as a parser takes it.

    A parser must take each label, or skip it as one that doesn't matter. `refuse_unread` notes any
    other, since a checkpoint could score better than it is if a label were overlooked. A section
    shares its list of `unsupported` things with the sections inside it.
    """

    def __init__(self, stated: dict[str, Any], unsupported: list[str] | None = None) -> None:
        self.stated = stated
        self.unsupported = [] if unsupported is None else unsupported
        self._ticked: set[str] = set()

    def take(self, key: str, kind: Any = object, default: Any = None) -> Any:
        """Tick off a label and return its value, or `default` if it is absent or null.

        A value that is no instance of `kind` is noted as unsupported, and gives `default` too.
        """
        self._ticked.add(key)
        value = self.stated.get(key)
        if value is None:
            return default
        if isinstance(value, kind):
            return value
        if value:
            self._refuse_value(key)
        return default

    def take_names(self, key: str) -> tuple[str, ...]:
        """Tick off a label that lists modules, and return its entries."""
        names = tuple(self.take(key, Iterable, default=()))
        if all(isinstance(name, str) for name in names):
            return names
        self._refuse_value(key)
        return ()

    def take_tile(self, key: str) -> Tile | None:
        """Tick off a label of the form `[rows, columns]`, and return that pair if it is given."""
        sides = self.take(key, list)
        if not sides:
            return None
        if len(sides) == 2 and all(isinstance(side, int) for side in sides):
            return sides[0], sides[1]
        self._refuse_value(key)
        return None

    def take_section(self, key: str) -> "Section | None":
        """Tick off a label that holds further labels, and return those unless there are none."""
        stated = self.take(key, dict)
        return Section(stated, self.unsupported) if stated else None

    def take_sections(self, key: str) -> dict[str, "Section"]:
        """Tick off a label that maps names to objects of labels, and return a section for each."""
        holder = Section(self.take(key, dict, default={}), self.unsupported)
        return {
            name: Section(holder.take(name, dict, default={}), self.unsupported)
            for name in holder.stated
        }

    def skip(self, *keys: str) -> None:
        """Tick off labels that change nothing that a server computes."""
        self._ticked.update(keys)

    def refuse(self, what: str) -> None:
        """Note something that distquant can't follow. `what` completes "The checkpoint has ..."."""
        self.unsupported.append(what)

    def refuse_method(self) -> None:
        """Note that distquant can't follow the tool that `quant_method` names."""
        self.refuse(
            f"labels for {self.stated.get('quant_method')}, and distquant follows only those of "
            "compressed-tensors, ModelOpt, GPTQ, AWQ, AutoRound, DeepSeek's FP8 and gpt-oss's MXFP4"
        )

    def refuse_unread(self) -> None:
        """Note each label that was not ticked off. One that is null, false or empty is harmless."""
        for key, value in self.stated.items():
            if value and key not in self._ticked:
                self.refuse(f"the label `{key}`")

    def _refuse_value(self, key: str) -> None:
        self.refuse(f"the label `{key}` with the malformed value {self.stated[key]!r}")
