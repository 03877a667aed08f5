"""Building a TFLite flatbuffer whose parameters lie after it, so that they can be streamed."""

import struct
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from distquant.writers.mediapipe.weights import SCALES, Parameter

ALIGNMENT = 64
FLOAT32, INT32 = schema.TensorType.FLOAT32, schema.TensorType.INT32
# The versions that introduced 4-bit and per-row weights. The other operators are at 1.
_VERSIONS = {"FULLY_CONNECTED": 12, "EMBEDDING_LOOKUP": 4, "DEQUANTIZE": 5}
_OFFSET_FIELD = 6  # where Buffer.offset is in its vtable

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Value:
    """A tensor of one subgraph."""

    index: int
    shape: Shape
    type: int


class Model:
    """What the subgraphs share: the operator codes, and the buffers with their scales."""

    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self.parameters = parameters
        self.subgraphs: list[Subgraph] = []
        self.operators: dict[str, int] = {}
        # Buffer 0 means none, the parameters' come next, and then the small constants'.
        self.buffers = {name: number for number, name in enumerate(parameters, 1)}
        self._constants: dict[bytes, int] = {}
        self.row_scales = {
            name: _RowScales(parameter.row_scales)
            for name, parameter in parameters.items()
            if parameter.row_scales is not None
        }

    def constant_buffer(self, data: bytes) -> int:
        return self._constants.setdefault(data, 1 + len(self.buffers) + len(self._constants))

    def pack(self) -> tuple[bytearray, dict[str, int]]:
        """The flatbuffer, and each parameter's offset from its start."""
        builder = flatbuffers.Builder()
        builder.Finish(self._table().Pack(builder), file_identifier=b"TFL3")
        packed = builder.Output()
        root, offsets, end = schema.Model.GetRootAs(packed), {}, len(packed)
        for name, parameter in self.parameters.items():
            offsets[name] = end + -end % ALIGNMENT
            end = offsets[name] + parameter.size
            table = root.Buffers(self.buffers[name])._tab
            struct.pack_into("<Q", packed, table.Pos + table.Offset(_OFFSET_FIELD), offsets[name])
        return packed, offsets

    def _table(self) -> Any:
        codes = {name: getattr(schema.BuiltinOperator, name) for name in self.operators}
        return schema.ModelT(
            version=3,
            description="distquant",
            operatorCodes=[
                schema.OperatorCodeT(min(code, 127), None, _VERSIONS.get(name, 1), code)
                for name, code in codes.items()
            ],
            subgraphs=[subgraph.table() for subgraph in self.subgraphs],
            signatureDefs=[graph.signature(index) for index, graph in enumerate(self.subgraphs)],
            buffers=[
                schema.BufferT(),
                # An offset of 0 would get no field, and there would be none to correct.
                *(schema.BufferT(offset=1, size=p.size) for p in self.parameters.values()),
                *(schema.BufferT(np.frombuffer(data, np.uint8)) for data in self._constants),
            ],
        )


class Subgraph:
    """One signature. Operators run in the order in which they are added."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name = model, name
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._inputs: dict[str, int] = {}
        self._outputs: dict[str, int] = {}
        self._known: dict[object, Value] = {}
        model.subgraphs.append(self)

    def input(self, name: str, shape: Shape, kind: int = FLOAT32) -> Value:
        value = self._tensor(shape, kind, f"{self._name}_{name}")
        self._inputs[name] = value.index
        return value

    def output(self, name: str, value: Value) -> None:
        self._tensors[value.index].name = f"{self._name}_{name}_out"
        self._outputs[name] = value.index

    def constant(self, values: Any, kind: int = INT32) -> Value:
        array = np.array(values, "<i4" if kind == INT32 else "<f4")
        key = (array.tobytes(), array.shape, kind)
        if key not in self._known:
            buffer = self._model.constant_buffer(array.tobytes())
            self._known[key] = self._tensor(array.shape, kind, buffer=buffer)
        return self._known[key]

    def parameter(self, name: str) -> Value:
        if name not in self._known:
            parameter, scales = self._model.parameters[name], self._model.row_scales.get(name)
            if parameter.group_size:
                scales = _group_scales(self.parameter(name + SCALES), parameter.group_size)
            self._known[name] = self._tensor(
                parameter.shape, parameter.type, name, self._model.buffers[name], scales
            )
        return self._known[name]

    def apply(
        self,
        operator: str,
        inputs: list[Value | None],
        shape: Shape,
        options: Any = None,
        kind: int = FLOAT32,
    ) -> Value:
        """`options` is an object of the schema, such as `SoftmaxOptionsT`."""
        result, codes = self._tensor(shape, kind), self._model.operators
        options_type = type(options).__name__.removesuffix("T") if options else "NONE"
        self._operators.append(
            schema.OperatorT(
                opcodeIndex=codes.setdefault(operator, len(codes)),
                inputs=[-1 if value is None else value.index for value in inputs],
                outputs=[result.index],
                builtinOptionsType=getattr(schema.BuiltinOptions, options_type),
                builtinOptions=options,
            )
        )
        return result

    def elementwise(self, operator: str, *inputs: Value | float) -> Value:
        values = [v if isinstance(v, Value) else self.constant([v], FLOAT32) for v in inputs]
        options = {"ADD": schema.AddOptionsT(), "MUL": schema.MulOptionsT()}.get(operator)
        shape = np.broadcast_shapes(*(value.shape for value in values))
        return self.apply(operator, [*values], shape, options)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.apply("RESHAPE", [x, self.constant(shape)], shape, kind=x.type)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.apply("TRANSPOSE", [x, self.constant(order)], tuple(x.shape[n] for n in order))

    def last_slice(self, x: Value, start: int, size: int) -> Value:
        """Along the last axis."""
        begin, shape = [0] * (len(x.shape) - 1) + [start], (*x.shape[:-1], size)
        inputs = [self.constant(begin), self.constant(shape)]
        return self.apply("SLICE", [x, *inputs], shape, kind=x.type)

    def concatenate(self, parts: list[Value], axis: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        options = schema.ConcatenationOptionsT(axis)
        return self.apply("CONCATENATION", [*parts], tuple(shape), options, parts[0].type)

    def table(self) -> Any:
        inputs, outputs = list(self._inputs.values()), list(self._outputs.values())
        return schema.SubGraphT(self._tensors, inputs, outputs, self._operators, self._name)

    def signature(self, index: int) -> Any:
        inputs, outputs = (
            [schema.TensorMapT(name, tensor) for name, tensor in names.items()]
            for names in (self._inputs, self._outputs)
        )
        return schema.SignatureDefT(inputs, outputs, self._name, index)

    def _tensor(
        self, shape: Shape, kind: int, name: str | None = None, buffer: int = 0, scales: Any = None
    ) -> Value:
        self._tensors.append(schema.TensorT(list(shape), kind, buffer, name, scales))
        return Value(len(self._tensors) - 1, shape, kind)


class _RowScales:
    """Packed once and shared by the subgraphs: at 12 bytes a row, they fill the flatbuffer."""

    def __init__(self, scales: np.ndarray) -> None:
        self._scales = scales
        self._offset: int | None = None

    def Pack(self, builder: Any) -> int:
        if self._offset is None:
            zeros = np.zeros(len(self._scales), np.int64)
            table = schema.QuantizationParametersT(scale=self._scales, zeroPoint=zeros)
            self._offset = int(table.Pack(builder))
        return self._offset


def _group_scales(scales: Value, group_size: int) -> Any:
    return schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales.index, zeroPoints=-1, blockSize=group_size),
    )
