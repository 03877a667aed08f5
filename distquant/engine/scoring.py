"""Scoring on the ring: the float and the quantized model's hidden states travel together."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distquant.engine.job import EMBEDDING, Context, EmbeddingStage, Outcome, Stage, read_stage
from distquant.engine.simulation import SimulatedBlock
from distquant.model.architecture import Tensors
from distquant.model.kernels import linear
from distquant.model.source import Source
from distquant.quant.batches import Batch
from distquant.quant.plan import Plan
from distquant.quant.rounding import round_input
from distquant.result import Result
from distquant.run import result_file, result_folder

LOGIT_ROWS = 128  # logits exist for this many tokens at a time


@dataclass(frozen=True)
class WindowScore:
    """Means over one window's tokens."""

    float_loss: float
    loss: float
    kl: float
    agreement: float


@dataclass(frozen=True)
class ScoringJob:
    name: str
    plan: Plan
    batches: list[Batch]  # of whole windows, with no padding
    streams = 2

    def inputs(self, position: int) -> list[str]:
        return [result_file(self.name, position)]

    def read(self, source: Source, position: int) -> Tensors:
        return read_stage(source, position, ("final_norm", "head"))

    def stage(self, context: Context, position: int, tensors: Tensors) -> Stage:
        result = Result(context.source, self.plan, context.folder / result_folder(self.name))
        if position == EMBEDDING:
            return _Embeddings(context, result, tensors)
        if position < result.arch.blocks:
            return _Blocks(context, result, position, tensors)
        return _Heads(context, result, tensors)


class _Embeddings:
    def __init__(self, context: Context, result: Result, tensors: Tensors) -> None:
        rounded = dict(tensors)
        if result.plan.embedding is not None:
            rounded["embedding.weight"] = torch.cat([c.floats() for c in result.table("embedding")])
        self._stages = [EmbeddingStage(context, version) for version in (tensors, rounded)]

    def step(self, batch: Batch, hidden: None) -> Tensor:
        return torch.stack([stage.step(batch, hidden) for stage in self._stages])

    def finish(self) -> Outcome:
        return Outcome()


class _Blocks:
    def __init__(self, context: Context, result: Result, index: int, tensors: Tensors) -> None:
        self._runner, self._index = context.runner, index
        plan, dtype, block = result.plan, context.source.dtype, result.block(index)
        self._float = context.runner.block(index, tensors, dtype)
        block = block.rounded(plan, index) if plan.rounded_by_target else block
        self._quantized = SimulatedBlock(context.runner, index, block, plan, dtype)

    def step(self, batch: Batch, hidden: Tensor) -> Tensor:
        reference = self._runner.run(self._float, self._index, hidden[0])
        return torch.stack([reference, self._quantized(hidden[1])])

    def finish(self) -> Outcome:
        return Outcome()


class _Heads:
    def __init__(self, context: Context, result: Result, tensors: Tensors) -> None:
        self._norm = context.runner.outer("final_norm", tensors, context.source.dtype)
        tensors = {name: tensor.to(context.runner.device) for name, tensor in tensors.items()}
        self._float = self._quantized = tensors["head.weight"]
        self._bias = tensors.get("head.bias")
        self._input = result.plan.head.input
        if result.plan.head.weight is not None:
            chunks = [chunk.floats().to(self._float) for chunk in result.table("head")]
            self._quantized = torch.cat(chunks)
        self._windows: list[Tensor] = []

    def step(self, batch: Batch, hidden: Tensor) -> None:
        reference, quantized = self._norm(hidden)
        if self._input is not None:
            quantized = round_input(quantized, self._input, None)
        for window in zip(reference, quantized, batch.tokens_on(hidden.device), strict=True):
            self._windows.append(self._score(*window))

    def finish(self) -> Outcome:
        return Outcome(report=[WindowScore(*window.tolist()) for window in self._windows])

    def _score(self, reference: Tensor, quantized: Tensor, tokens: Tensor) -> Tensor:
        columns = []
        chunks = (part.split(LOGIT_ROWS) for part in (reference, quantized, tokens.roll(-1)))
        for float_rows, rows, targets in zip(*chunks, strict=True):
            want = linear(float_rows, self._float, self._bias).float().log_softmax(-1)
            got = linear(rows, self._quantized, self._bias).float().log_softmax(-1)
            losses = [-p.gather(1, targets[:, None])[:, 0] for p in (want, got)]
            agreement = (want.argmax(-1) == got.argmax(-1)).float()
            kl = (want - got).mul_(want.exp()).sum(-1)
            columns.append(torch.stack([*losses, kl, agreement]))
        per_token = torch.cat(columns, 1).double()
        # The last token has nothing to predict.
        return torch.cat([per_token[:2, :-1].mean(1), per_token[2:].mean(1)])
