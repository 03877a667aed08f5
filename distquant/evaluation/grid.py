"""Expanding a sweep's grids into points, grouped by the calibration that they share."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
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
from distquant.quant.default_rounding import FEW_BITS, takes_default_rounding
from distquant.quant.numbers import rounding_method
from distquant.quant.plan import RECIPES, recipe_plan
from distquant.store.run import content_digest
from distquant.store.sweep_folder import default_rounding_in
from distquant.store.trials import shown_options


@dataclass(frozen=True)
class Point:
    """One combination of a grid's values, as the config of a `quantize` command."""

    number: int  # This is its place among the points of all the sweep's grids.
    config: QuantizeConfig
    varied: tuple[str, ...]  # These are the options that its grid sets.

    @property
    def recipe(self) -> str:
        """The recipe that `export: TARGET:RECIPE` or `recipe` names, or else the target's usual."""
        export = self.config.export[0] if self.config.export else "hf"
        target, _, recipe = export.partition(":")
        return recipe or self.config.recipe or TARGETS[target]

    @property
    def settings(self) -> dict[str, Any]:
        """The options that make its plan, given a calibration."""
        numbers = group(self.config, NumberOptions)
        layout = group(self.config, LayoutOptions)
        return asdict(numbers) | asdict(layout) | {"recipe": self.recipe}

    @property
    def options(self) -> dict[str, Any]:
        """The options that a table shows for its trial."""
        data_options = _data_options(self.config)
        if "cache_dir" not in self.varied:
            del data_options["cache_dir"]
        values = _model_options(self.config) | {"export": self.config.export} | data_options
        return shown_options(values | self.settings, self.varied)

    def key(self, text: EvalText | None = None) -> str:
        """Identify this point on a test text, to count what is done without opening the model.

        The key stays the same if the project's folder moves.
        """
        recipe = RECIPES[self.recipe]
        method = rounding_method(self.config.rounding or recipe.rounding)
        settings = self.settings
        if settings["head"] is None:  # Stored sweeps have keys that were made without this option.
            del settings["head"]
        inputs = [
            _calibration_settings(self.config),
            settings,
            self.config.export,
            repr(recipe),
            method.digest,
            data.token_settings(text) if text else None,
        ]
        return content_digest(without_folders(inputs))[:12]


def points_by_calibration(config: SweepConfig) -> dict[str, list[Point]]:
    """Group a sweep's points, in order, by the name of their calibration's run folder."""
    default_rounding = default_rounding_in(Path(config.out))
    points_by_folder: dict[str, list[Point]] = {}
    first_data_options: dict[tuple[Any, ...], dict[str, Any]] = {}
    for point in _points(config):
        model = tuple(_model_options(point.config).values())
        first_data_options.setdefault(model, _data_options(point.config))
        if not _needs_text(point, default_rounding):
            # Such a point is the same for every text and seed, so it joins its model's first
            # calibration, and only one job scores it.
            point = replace(point, config=replace(point.config, **first_data_options[model]))
        folder_name = content_digest(_calibration_settings(point.config))[:8]
        points_by_folder.setdefault(folder_name, []).append(point)
    return points_by_folder


def _points(config: SweepConfig) -> Iterator[Point]:
    """Yield every combination of each grid's values, laid over the sweep's other options."""
    base = replace(group(config, QuantizeConfig), eval=None)
    numbers = itertools.count()
    for grid in config.grid:
        for values in itertools.product(*grid.values()):
            chosen = dict(zip(grid, values, strict=True))
            yield Point(next(numbers), replace(base, **chosen), varied=tuple(grid))


def eval_text_options(config: SweepConfig) -> list[EvalText]:
    """Return the options of a sweep's test texts. Each inherits the sweep's `cache_dir`."""
    return [replace(text, cache_dir=text.cache_dir or config.cache_dir) for text in config.eval]


def without_folders(settings: Any) -> Any:
    """Copy nested dicts and lists, cutting each absolute path in them down to its last part."""
    if isinstance(settings, dict):
        return {key: without_folders(value) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [without_folders(item) for item in settings]
    if isinstance(settings, str) and settings.startswith("/"):
        return Path(settings).name
    return settings


def _needs_text(point: Point, default_rounding: str) -> bool:
    """Tell whether a point's result may depend on the calibration text."""
    config = point.config
    if config.layers or config.keep_float or config.max_size or config.kv_cache != "none":
        return True
    if config.head:
        return True
    plan = recipe_plan(point.recipe, config.smooth, rounding="nearest")
    sets_few_bits = FEW_BITS in (config.attention_bits, config.feed_forward_bits)
    has_few_bits = sets_few_bits or takes_default_rounding(plan)
    if has_few_bits and rounding_method(config.rounding or default_rounding).needs_text:
        return True
    method = rounding_method(config.rounding or RECIPES[point.recipe].rounding)
    return plan.needs_statistics or (method.needs_text and not plan.is_float)


def _model_options(config: QuantizeConfig) -> dict[str, Any]:
    """Return the options in which all the points of one run folder must agree, besides the text."""
    return {
        "model": config.model,
        "revision": config.revision,
        "dtype": config.dtype,
        "rotate": config.rotate,
        "act_scales": config.act_scales,
    }


def _data_options(config: QuantizeConfig) -> dict[str, Any]:
    return dict(vars(group(config, DataOptions)))


def _calibration_settings(config: QuantizeConfig) -> dict[str, Any]:
    """Return all the options that a calibration depends on, with local paths made absolute."""
    settings = data.token_settings(group(config, DataOptions)) | _model_options(config)
    for name in ("model", "act_scales"):
        if settings[name] and Path(settings[name]).exists():
            settings[name] = str(Path(settings[name]).resolve())
    return settings
