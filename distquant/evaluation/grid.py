"""From a sweep's config to its points, grouped by the calibration that they share."""

import itertools
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from distquant import data
from distquant.config import (
    TARGETS,
    DataOptions,
    EvalText,
    LayoutOptions,
    NumberOptions,
    QuantizeConfig,
    SweepConfig,
    group,
)
from distquant.quant.numbers import rounding_method
from distquant.quant.plan import RECIPES, recipe_plan
from distquant.store.run import content_digest
from distquant.store.trials import shown_options

_OF_THE_MODEL = ("model", "revision", "dtype", "rotate", "act_scales")


@dataclass(frozen=True)
class Point:
    number: int
    config: QuantizeConfig
    varied: tuple[str, ...]

    @property
    def recipe(self) -> str:
        target, _, recipe = (self.config.export or ("hf",))[0].partition(":")
        return recipe or self.config.recipe or TARGETS[target]

    @property
    def settings(self) -> dict[str, Any]:
        """What makes its plan from a calibration."""
        numbers, layout = group(self.config, NumberOptions), group(self.config, LayoutOptions)
        return asdict(numbers) | asdict(layout) | {"recipe": self.recipe}

    @property
    def options(self) -> dict[str, Any]:
        names = (*_OF_THE_MODEL, "export", *(spec.name for spec in fields(DataOptions)))
        values = {n: getattr(self.config, n) for n in names if n != "cache_dir" or n in self.varied}
        return shown_options(values | self.settings, self.varied)

    def key(self, text: EvalText | None = None) -> str:
        """For counting what is done, with no model at hand. It stays if the project moves."""
        recipe = RECIPES[self.recipe]
        method = rounding_method(self.config.rounding or recipe.rounding).digest
        asked = [_calibration(self.config), self.settings, self.config.export, repr(recipe), method]
        return content_digest(without_folders([*asked, text and data.settings_of(text)]))[:12]


def calibrations_of(config: SweepConfig) -> dict[str, list[Point]]:
    """In the grids' order, and by the name of each calibration's folder."""
    base, groups = replace(group(config, QuantizeConfig), eval=None), dict[str, list[Point]]()
    first_data: dict[tuple[Any, ...], dict[str, Any]] = {}
    cases = ((grid, each) for grid in config.grid for each in itertools.product(*grid.values()))
    for number, (grid, values) in enumerate(cases):
        point = Point(number, replace(base, **dict(zip(grid, values, strict=True))), tuple(grid))
        model = tuple(getattr(point.config, name) for name in _OF_THE_MODEL)
        text = first_data.setdefault(model, vars(group(point.config, DataOptions)))
        if _needs_no_text(point):  # it is the same for every seed, so one job scores it
            point = replace(point, config=replace(point.config, **text))
        groups.setdefault(content_digest(_calibration(point.config))[:8], []).append(point)
    return groups


def texts_of(config: SweepConfig) -> list[EvalText]:
    return [replace(text, cache_dir=text.cache_dir or config.cache_dir) for text in config.eval]


def without_folders(settings: Any) -> Any:
    """With each absolute path cut down to its last part."""
    if isinstance(settings, dict):
        return {key: without_folders(value) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return list(map(without_folders, settings))
    is_path = isinstance(settings, str) and settings.startswith("/")
    return Path(settings).name if is_path else settings


def _needs_no_text(point: Point) -> bool:
    own = point.config
    plan = recipe_plan(point.recipe, own.smooth, rounding="nearest")
    method = rounding_method(own.rounding or RECIPES[point.recipe].rounding)
    chooses = (
        own.layers or own.keep_float or own.promote_to or (method.needs_text and not plan.is_float)
    )
    return not (plan.needs_statistics or chooses or own.kv_cache != "none")


def _calibration(config: QuantizeConfig) -> dict[str, Any]:
    settings = data.settings_of(group(config, DataOptions))
    settings |= {name: getattr(config, name) for name in _OF_THE_MODEL}
    for name in ("model", "act_scales"):
        if settings[name] and Path(settings[name]).exists():
            settings[name] = str(Path(settings[name]).resolve())
    return settings
