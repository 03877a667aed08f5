"""Finding where a site's smoothing scales can be folded, by trying each candidate.

A trial divides the output of a norm or of an earlier layer by random scales, and multiplies the
input of the site's layers by them. The fold is sound if nothing else in the block then changes.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from distquant.model import experts
from distquant.model.tracing.probe import (
    Observation,
    Probe,
    are_close,
    have_same_values,
    matches_any,
)
from distquant.model.tracing.thin import is_plain_linear, weight_shape

# Trial scales are powers of two, which round nothing, with exponents up to these. A producer's are
# extreme, so that any clamp on the way is reached. A norm that adds 1 to its weight needs less.
_NORM_EXPONENT = 3
_PRODUCER_EXPONENT = 14
_NORM_OFFSETS = (0.0, 1.0)


@dataclass(frozen=True)
class ProducerRows:
    """The rows of a linear module that make a site's input.

    The module's rows form `chunks` equal chunks, and these rows are the last of each chunk. They
    number `rows` in all and form `heads` heads, each of which feeds `copies` heads of the site.
    """

    module: str
    rows: int
    chunks: int
    heads: int
    copies: int


@dataclass(frozen=True)
class Fold:
    """Where a site's scales fold: into a norm, into a producer's rows, or nowhere.

    The fields are those of `Site`, but with the names of modules in place of roles.
    """

    readers: tuple[str, ...]
    norm: str | None = None
    norm_offset: float = 0.0
    producer: ProducerRows | None = None
    sharing: tuple[int, int, int] | None = None


def find_fold(probe: Probe, consumers: list[str]) -> Fold:
    """Return the fold for the input that the `consumers` modules share. A norm is tried first."""
    site_input = probe.token_input(consumers[0])
    assert site_input is not None
    channels = site_input.shape[-1]
    no_fold = Fold(readers=_find_readers(probe, consumers, site_input))
    if any(matches_any(name, probe.block.corrections.unsmoothed) for name in consumers):
        return no_fold
    takers = [*consumers, *no_fold.readers]

    for norm in _norms_that_made(probe, site_input):
        for offset in _NORM_OFFSETS:
            scales = _random_scales(channels, _NORM_EXPONENT)
            with _norm_divided(probe.modules[norm], scales, offset):
                observation = _observe_with_scaled_inputs(probe, takers, scales)
            if probe.matches_baseline(observation, but_for=norm):
                return replace(no_fold, norm=norm, norm_offset=offset)

    for producer in _candidate_producers(probe, consumers[0], channels):
        row_scales = _random_scales(producer.rows, _PRODUCER_EXPONENT)
        scales = row_scales.view(producer.heads, 1, -1).expand(-1, producer.copies, -1).flatten()
        with _rows_divided(probe.modules[producer.module], producer, row_scales):
            observation = _observe_with_scaled_inputs(probe, takers, scales)
        if probe.matches_baseline(observation, but_for=producer.module):
            sharing = _head_sharing(probe, producer, observation)
            return replace(no_fold, producer=producer, sharing=sharing)
    return no_fold


def can_fold_inside_experts(probe: Probe) -> bool:
    """Return whether a scale on the rows of each expert's `up` passes through to its `down`."""
    form = probe.form
    assert form is not None
    if matches_any(form.module, probe.block.corrections.unsmoothed):
        return False

    up = probe.modules[f"{form.module}.*.{form.layers[-2]}"]
    down = probe.modules[f"{form.module}.*.{form.layers[-1]}"]
    scales = _random_scales(down.shape[-1], _PRODUCER_EXPONENT)
    with _output_divided(up, scales), _input_multiplied(down, scales):
        observation = probe.observe()
    return probe.matches_baseline(observation)


def _find_readers(probe: Probe, consumers: list[str], site_input: Tensor) -> tuple[str, ...]:
    """Return the modules with a matrix that take a site's input but stay in float."""
    readers = []
    for name in probe.baseline.inputs:
        shape = weight_shape(probe.modules[name])
        fits = len(shape) == 2 and shape[1] == site_input.shape[-1]
        if fits and name not in consumers and have_same_values(probe.token_input(name), site_input):
            readers.append(name)
    return tuple(readers)


def _norms_that_made(probe: Probe, site_input: Tensor) -> Iterator[str]:
    """Yield each module that has one weight for each channel, and whose output is `site_input`."""
    for name in probe.baseline.inputs:
        has_channel_weights = weight_shape(probe.modules[name]) == (site_input.shape[-1],)
        first_output = probe.baseline.outputs.get(f"{name}/0")
        if has_channel_weights and have_same_values(first_output, site_input):
            yield name


def _candidate_producers(probe: Probe, consumer: str, channels: int) -> Iterator[ProducerRows]:
    """Yield the rows that might make a consumer's input of `channels`, the nearest layer first.

    Only earlier layers of the same parent module are tried, and only their last rows: in every
    fused layer that we know of, v and up come last, in the whole matrix or in each head.
    """
    heads = probe.block.heads
    kv_heads = probe.block.kv_heads
    queries_per_kv_head = max(1, heads // kv_heads)
    # Each is (chunks, heads, copies), as in `ProducerRows`.
    arrangements = [
        (1, 1, 1),  # The last rows map one to one onto the channels.
        (1, kv_heads, queries_per_kv_head),  # Each KV head feeds several query heads.
        (heads, 1, 1),  # Each head has its own q, k and v rows.
        (kv_heads, kv_heads, queries_per_kv_head),  # Each KV head follows its query heads.
    ]

    call_order = list(probe.baseline.inputs)
    earlier_modules = call_order[: call_order.index(consumer)]
    parent = consumer.rpartition(".")[0]
    for name in reversed(earlier_modules):
        is_sibling = name.rpartition(".")[0] == parent
        if not (is_sibling and probe.is_quantizable(name)) or probe.token_input(name) is None:
            continue
        module_rows = weight_shape(probe.modules[name])[0]
        for chunks, producer_heads, copies in dict.fromkeys(arrangements):
            rows = channels // copies
            divides_evenly = (
                channels % (chunks * copies) == 0
                and module_rows % chunks == 0
                and rows % producer_heads == 0
            )
            # If the rows are the whole module, more chunks than one would only repeat a trial.
            fits = rows <= module_rows if chunks == 1 else rows < module_rows
            if divides_evenly and fits:
                yield ProducerRows(name, rows, chunks, producer_heads, copies)


def _head_sharing(
    probe: Probe, producer: ProducerRows, trial: Observation
) -> tuple[int, int, int] | None:
    """Return a site's `sharing` if the trial shows that its producer makes attention's values."""
    scales_the_cache = not are_close(trial.cached_values, probe.baseline.cached_values)
    if scales_the_cache or producer.copies > 1:
        return producer.heads, producer.copies, producer.rows // producer.heads
    return None


def _observe_with_scaled_inputs(probe: Probe, takers: list[str], scales: Tensor) -> Observation:
    """Run the block with the input of each `takers` module multiplied by `scales`, [channels]."""
    names = []
    for name in takers:
        if probe.form and name == probe.experts_module:
            names += [f"{name}.*.{layer}" for layer in probe.form.layers[:-1]]
        else:
            names.append(name)

    with ExitStack() as changes:
        for name in names:
            module = probe.modules[name]
            if is_plain_linear(module) or isinstance(module, experts.StackedLinear):
                changes.enter_context(_input_multiplied(module, scales))
            else:
                # A router does more than multiply, so it is changed as smoothing would change it.
                scaled = {"weight": module.weight * scales}
                changes.enter_context(_parameters_replaced(module, scaled))
        return probe.observe()


def _norm_divided(norm: Any, scales: Tensor, offset: float) -> AbstractContextManager[None]:
    """Divide a norm's output by `scales` for a while, if it multiplies by `weight + offset`."""
    parameters = {"weight": (norm.weight + offset) / scales - offset}
    if getattr(norm, "bias", None) is not None:
        parameters["bias"] = norm.bias / scales
    return _parameters_replaced(norm, parameters)


def _rows_divided(module: nn.Module, producer: ProducerRows, scales: Tensor) -> Any:
    """Divide the producer's rows of a module's output by `scales`, [rows], for a while."""
    divisors = torch.ones(weight_shape(module)[0])
    rows_per_chunk = producer.rows // producer.chunks
    divisors.view(producer.chunks, -1)[:, -rows_per_chunk:] = scales.view(producer.chunks, -1)
    return _output_divided(module, divisors)


def _output_divided(module: nn.Module, divisors: Tensor) -> Any:
    """Add a hook that divides a module's output. Leaving the returned context removes it."""
    return module.register_forward_hook(lambda _module, _args, output: output / divisors)


def _input_multiplied(module: nn.Module, scales: Tensor) -> Any:
    """Add a hook that multiplies a module's input. Leaving the returned context removes it."""
    return module.register_forward_pre_hook(lambda _module, args: (args[0] * scales, *args[1:]))


@contextmanager
def _parameters_replaced(module: nn.Module, parameters: dict[str, Tensor]) -> Iterator[None]:
    """Give a module other parameters within the context, and then restore its own."""
    originals = {name: getattr(module, name) for name in parameters}
    for name, tensor in parameters.items():
        setattr(module, name, nn.Parameter(tensor, requires_grad=False))
    try:
        yield
    finally:
        for name, tensor in originals.items():
            setattr(module, name, tensor)


def _random_scales(count: int, largest_exponent: int) -> Tensor:
    """Return `count` random powers of two, which are the same on every call."""
    generator = torch.Generator().manual_seed(count)
    exponents = torch.randint(
        -largest_exponent, largest_exponent + 1, (count,), generator=generator
    )
    return 2.0**exponents
