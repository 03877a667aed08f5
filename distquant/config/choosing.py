"""The options of `distquant choose`."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from distquant.config import (
    NOT_FOR_SWEEPS,
    EvalOptions,
    EvalText,
    QuantizeConfig,
    SweepConfig,
    group,
)
from distquant.config.gpus import parse_gpu
from distquant.config.options import choice, one_of, option
from distquant.config.values import parse_positive, parse_size
from distquant.errors import UserError
from distquant.quant.numbers import ROUNDING_METHODS
from distquant.quant.plan import RECIPES

NOT_FOR_CHOOSE = ("recipe", "promote_to", "act_scales")

_TARGETS = ("hf", "modelopt", "gguf")  # Servers load these as they are.
_SHORT_TEXT_SHARE = 1 / 8
_FEWEST_SHORT_WINDOWS = 2


@dataclass(frozen=True, kw_only=True)
class ChooseConfig(QuantizeConfig):
    """Find the best recipe for a GPU within limits on size and KL, and export it."""

    gpu: str | None = option(
        None, parse_gpu, "NAME", "try what this GPU's servers can run, such as H100, L4 or sm_89"
    )
    max_size: int | None = option(
        None, parse_size, "SIZE", "keep all the export's files within this size, such as 45GB"
    )
    max_kl: float | None = option(
        None,
        parse_positive,
        "X",
        "take the smallest export whose KL divergence from the float model is at most X; without "
        "it, take the most accurate",
    )
    export: tuple[str, ...] = option(
        ("hf",),
        lambda text: one_of(text, _TARGETS),
        "|".join(_TARGETS),
        "choose among the recipes of this target; gguf needs no --gpu",
        repeated=True,
    )
    among: tuple[str, ...] = option(
        (),
        lambda text: one_of(text, RECIPES),
        "RECIPE",
        "try only these recipes and their mixes; repeat for each",
        repeated=True,
    )
    rounding: str = choice("best", ROUNDING_METHODS, "round every candidate by this method")

    def __post_init__(self) -> None:
        if self.recipe or self.promote_to:
            raise UserError(
                "`choose` picks the recipe and any mix. To narrow its choice, give --among RECIPE "
                "in place of --recipe and --promote-to."
            )
        if self.act_scales:
            raise UserError("`choose` needs a calibration text. Give --data, not --act-scales.")
        if self.max_size is None and self.greatest_max_kl is None:
            raise UserError("`choose` needs a limit. Give --max-size, --max-kl or both.")
        if len(self.export) != 1:
            raise UserError("`choose` writes one export. Give --export once.")
        if self.gpu is None and self.target != "gguf":
            raise UserError("--gpu is missing. Name the GPU that will serve the model, as in H100.")

    @property
    def target(self) -> str:
        return self.export[0]

    @property
    def eval_options(self) -> EvalOptions:
        """The texts and tasks to score on. There is always a text, since candidates go by KL."""
        options = self.eval or EvalOptions()
        if not options.named_texts():
            options = replace(options, data=EvalText.data)
        return replace(options, cache_dir=options.cache_dir or self.cache_dir)

    @property
    def greatest_max_kl(self) -> float | None:
        """The greatest limit on KL that any test text has. A KL over this fails on every text."""
        options = self.eval_options
        limits = [text.max_kl or self.max_kl for text in options.text]
        if options.data:
            limits.append(self.max_kl)
        return max((limit for limit in limits if limit), default=None)

    @property
    def texts(self) -> tuple[EvalText, ...]:
        """The test texts by which the candidates are judged."""
        return tuple(self.eval_options.named_texts())

    @property
    def short_texts(self) -> tuple[EvalText, ...]:
        """The first few windows of each test text, on which the candidates are screened."""
        return tuple(replace(text, samples=_short_windows(text)) for text in self.texts)

    def as_sweep(self, trials: list[dict[str, Any]], texts: tuple[EvalText, ...]) -> SweepConfig:
        """Return the sweep that scores a trial with each of these settings on these texts."""
        grids = [{name: (value,) for name, value in settings.items()} for settings in trials]
        options = vars(group(self, QuantizeConfig))
        options = {name: value for name, value in options.items() if name not in NOT_FOR_SWEEPS}
        options.update(max_size=None, grid=tuple(grids), eval=texts)
        return SweepConfig(**options)


class PrepareChooseConfig(ChooseConfig):
    """Fetch the model and the data, so that the same `choose` needs no network."""


def _short_windows(text: EvalText) -> int:
    """Return how many of a text's windows to screen on. Each source of a mix must give one."""
    weights = [1.0] if isinstance(text.data, str) else [source.weight for source in text.data]
    one_for_each_source = ceil(sum(weights) / min(weights))
    share = int(text.samples * _SHORT_TEXT_SHARE)
    return min(text.samples, max(share, one_for_each_source, _FEWEST_SHORT_WINDOWS))
