"""The three kinds of stage in the scoring job: the embedding, a block, and the head.

Each micro-batch carries several *streams* of hidden states. Stream 0 is the float model's, and
stream `n + 1` is that of quantized model `n`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from distquant.engine import memory
from distquant.engine.job import Context, EmbeddingStage, StageProducts
from distquant.engine.jobs.readers import FloatBlock, Reader
from distquant.engine.jobs.simulation import SimulatedBlock
from distquant.errors import first_line
from distquant.model.deferred import LazyTensors, materialize
from distquant.model.kernels import linear
from distquant.model.states import HIDDEN, States, flatten_tree, subtree_tensors
from distquant.quant.batches import Batch
from distquant.quant.diagnosis import SiteDiagnosis
from distquant.quant.figures import TokenScores
from distquant.quant.head import HEAD_INPUT_SCALE
from distquant.quant.questions import ScoredBatch
from distquant.quant.rounding import round_input
from distquant.quant.smoothing import Choices

T = TypeVar("T")
# Logits are as wide as the vocabulary, so they are computed for this many tokens at a time.
LOGIT_ROWS = 128
_STREAMS = "streams"


@dataclass
class StageScores:
    """What one stage measured. Each dict is keyed by the quantized model's number."""

    failures: dict[int, str] = field(default_factory=dict)
    sites: dict[int, dict[str, SiteDiagnosis]] = field(default_factory=dict)
    tokens: dict[int, list[TokenScores]] = field(default_factory=dict)
    drifts: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ScoredModel:
    """One quantized model at one stage."""

    reader: Reader
    context: Context  # It computes in this context, which has the dtype that it is shipped in.
    floats: LazyTensors  # The reader starts from these tensors.


class Embeddings:
    """The first stage, which embeds each micro-batch once for each stream."""

    def __init__(self, context: Context, floats: LazyTensors, models: list[ScoredModel]) -> None:
        self._stages = [EmbeddingStage(context, floats)]
        self._stages += _build_shared(context, models, "embedding", EmbeddingStage)

    def step(self, batch: Batch, states: None) -> States:
        return flatten_tree([stage.step(batch, states) for stage in self._stages], _STREAMS)

    def finish(self) -> StageProducts:
        return StageProducts(report=StageScores())


class Blocks:
    """A stage that runs one block of the float model and of every quantized model."""

    def __init__(
        self, context: Context, index: int, floats: LazyTensors, models: list[ScoredModel]
    ) -> None:
        self._context = context
        self._index = index
        self._dtypes = [model.context.source.dtype for model in models]
        self._report = StageScores()
        self._drifts: dict[int, list[Tensor]] = {}
        self._float_block = context.runner.block(index, floats, context.source.dtype)

        statistics = None
        if any(model.reader.reads_statistics for model in models):
            statistics = context.statistics(index, floats)
        choices: Choices = {}
        self._quantized_blocks: dict[int, SimulatedBlock] = {}
        for number, model in enumerate(models):
            with self._recording_failure(number):
                float_block = FloatBlock(index, model.floats, statistics, choices)
                block = model.reader.block(context, float_block)
                if block.sites is not None:
                    self._report.sites[number] = block.sites
                plan = model.reader.simulated_plan
                self._quantized_blocks[number] = SimulatedBlock(
                    model.context.runner, index, block.tensors, plan, self._dtypes[number]
                )

    def step(self, batch: Batch, states: States) -> States:
        """Advance every stream by this block, and note how far each drifts from the float one."""
        runner = self._context.runner
        float_input, *inputs = _split_streams(states, 1 + len(self._dtypes))
        exact = runner.run(self._float_block, self._index, float_input, self._context.source.dtype)
        squared_lengths = exact[HIDDEN].float().square().sum(-1)

        outputs: dict[int, States] = {}
        for number, block in self._quantized_blocks.items():
            with self._recording_failure(number):
                outputs[number] = block(inputs[number])
                squared_errors = (outputs[number][HIDDEN] - exact[HIDDEN]).float().square().sum(-1)
                drift = (squared_errors / squared_lengths).nanmean()
                self._drifts.setdefault(number, []).append(drift)

        # A model that has failed goes on with the float model's states, to keep its stream's place.
        for number, dtype in enumerate(self._dtypes):
            if number not in outputs:
                outputs[number] = exact | {HIDDEN: exact[HIDDEN].to(dtype)}
        return flatten_tree([exact, *(outputs[number] for number in sorted(outputs))], _STREAMS)

    def finish(self) -> StageProducts:
        for number, drifts in self._drifts.items():
            self._report.drifts[number] = float(torch.stack(drifts).mean())
        return StageProducts(report=self._report)

    @contextmanager
    def _recording_failure(self, number: int) -> Iterator[None]:
        """Put one model's exception in the report, so that the other models are still scored.

        It is raised all the same if there is no other model, or if memory ran out.
        """
        try:
            yield
        except Exception as error:
            if len(self._dtypes) == 1 or memory.is_out_of_memory(error):
                raise
            self._report.failures.setdefault(number, f"Block {self._index}: {first_line(error)}")


class _Head:
    """One model's layers after its last block: the final norm, and the output head."""

    def __init__(self, context: Context, tensors: LazyTensors) -> None:
        self._runner = context.runner
        weights = dict(tensors)
        scale = weights.pop(HEAD_INPUT_SCALE, None)
        self.input_scale = None if scale is None else materialize(scale).to(self._runner.device)
        self._tensors = self._runner.place_outer(weights, context.source.dtype)
        head_name = self._runner.arch.family.outer["head"]
        self._weight = self._tensors[f"{head_name}.weight"]
        self._bias = self._tensors.get(f"{head_name}.bias")

    def inputs(self, states: States) -> Tensor:
        """Turn the last block's output into the head's input, of [windows, tokens, hidden]."""
        return self._runner.head_input(self._tensors, states)

    def log_probabilities(self, rows: Tensor) -> Tensor:
        """Turn inputs of [tokens, hidden] into log-probabilities of [tokens, vocabulary]."""
        scores = linear(rows.to(self._weight.dtype), self._weight, self._bias)
        return self._runner.logits(scores).float().log_softmax(-1)


class Heads:
    """The last stage, which compares each quantized model's predictions with the float model's."""

    def __init__(self, context: Context, floats: LazyTensors, models: list[ScoredModel]) -> None:
        self._float_head = _Head(context, floats)
        self._heads = _build_shared(context, models, "head", _Head)
        self._input_formats = [model.reader.simulated_plan.head.input for model in models]
        # For each micro-batch, these are [models, 2, places] and [1 + models, 2, questions].
        self._comparisons: list[Tensor] = []
        self._answers: list[Tensor] = []

    def step(self, batch: Batch, states: States) -> None:
        """Compare the models' predictions at each of a micro-batch's places."""
        assert isinstance(batch, ScoredBatch)
        float_states, *quantized_states = _split_streams(states, 1 + len(self._heads))
        all_inputs = [self._float_head.inputs(float_states)]
        models = zip(self._heads, self._input_formats, quantized_states, strict=True)
        for head, input_format, last_states in models:
            inputs = head.inputs(last_states)
            if input_format is not None:
                inputs = round_input(inputs, input_format, head.input_scale)
            all_inputs.append(inputs)

        device = all_inputs[0].device
        places = torch.tensor(batch.places).to(device, non_blocking=True)
        questions = torch.tensor(np.stack([batch.asked_at % LOGIT_ROWS, batch.asked_tokens]))
        questions = questions.to(device, non_blocking=True)
        comparisons = []
        answers = []
        for start in range(0, len(places), LOGIT_ROWS):
            rows = [
                inputs.flatten(0, 1)[places[start : start + LOGIT_ROWS]] for inputs in all_inputs
            ]
            asked = slice(*np.searchsorted(batch.asked_at, [start, start + LOGIT_ROWS]))
            chunk_comparisons, chunk_answers = self._score_rows(rows, *questions[:, asked])
            comparisons.append(chunk_comparisons)
            answers.append(chunk_answers)
        self._comparisons.append(torch.cat(comparisons, 2))
        self._answers.append(torch.cat(answers, 2))

    def finish(self) -> StageProducts:
        # Joining the micro-batches first makes the host wait for the device only twice.
        comparisons = _on_host(self._comparisons)
        answers = _on_host(self._answers)
        report = StageScores()
        for number in range(len(self._heads)):
            report.tokens[number] = [
                TokenScores(
                    kl=compared[number, 0],
                    agreement=compared[number, 1] > 0,
                    float_loss=answered[0, 0],
                    float_is_first=answered[0, 1] > 0,
                    loss=answered[number + 1, 0],
                    is_first=answered[number + 1, 1] > 0,
                )
                for compared, answered in zip(comparisons, answers, strict=True)
            ]
        return StageProducts(report=report)

    def _score_rows(
        self, rows: list[Tensor], asked_at: Tensor, asked_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Score some of the head's inputs, of which the float model's come first.

        Return each quantized model's KL and agreement at each row. Also return each model's loss
        for each asked token, and whether that token ranks first.
        """

        def answer(log_probs: Tensor, choice: Tensor) -> Tensor:
            is_first = (choice[asked_at] == asked_tokens).float()
            return torch.stack([-log_probs[asked_at, asked_tokens], is_first])

        float_log_probs = self._float_head.log_probabilities(rows[0])
        float_probs = float_log_probs.exp()
        float_choice = float_log_probs.argmax(-1)

        comparisons = []
        answers = [answer(float_log_probs, float_choice)]
        for head, inputs in zip(self._heads, rows[1:], strict=True):
            log_probs = head.log_probabilities(inputs)
            choice = log_probs.argmax(-1)
            answers.append(answer(log_probs, choice))
            # This is sum(p * (log p - log q)), computed in place since the tensors are large.
            kl = log_probs.neg_().add_(float_log_probs).mul_(float_probs).sum(-1)
            comparisons.append(torch.stack([kl, (choice == float_choice).float()]))
        return torch.stack(comparisons), torch.stack(answers)


def _on_host(tensors: list[Tensor]) -> list[np.ndarray]:
    """Copy tensors that differ only in their last axis to the host, in one transfer."""
    lengths = [tensor.shape[-1] for tensor in tensors]
    return [part.numpy() for part in torch.cat(tensors, -1).cpu().split(lengths, -1)]


def _build_shared(
    context: Context,
    models: list[ScoredModel],
    table: str,
    build: Callable[[Context, LazyTensors], T],
) -> list[T]:
    """Build each model's `embedding` or `head` from its tensors. Equal ones are built once."""
    built: dict[object, T] = {}
    for model in models:
        key = model.reader.tables_key()
        if key not in built:
            built[key] = build(model.context, model.reader.outer(context, table, model.floats))
    return [built[model.reader.tables_key()] for model in models]


def _split_streams(states: States, count: int) -> list[States]:
    """Separate a micro-batch's states into those of each of its `count` streams."""
    return [subtree_tensors(states, f"{_STREAMS}/#{number}") for number in range(count)]
