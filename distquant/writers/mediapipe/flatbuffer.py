"""Building a TFLite flatbuffer whose parameters lie after it, so that they can be streamed."""

import struct
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from distquant.writers.mediapipe.weights import SCALES, Parameter

ALIGNMENT = 64
FLOAT32 = schema.TensorType.FLOAT32
INT32 = schema.TensorType.INT32

_SCHEMA_VERSION = 3
# These versions introduced 4-bit and per-row weights. The other operators are at version 1.
_OPERATOR_VERSIONS = {"FULLY_CONNECTED": 12, "EMBEDDING_LOOKUP": 4, "DEQUANTIZE": 5}
# An operator's code is stored twice. The older field is one byte, and holds this for larger codes.
_LARGEST_OLD_CODE = 127
_BUFFER_OFFSET_SLOT = 6  # This is where the field `Buffer.offset` is in the table's vtable.
_NO_TENSOR = -1

Shape = tuple[int, ...]


def align_up(offset: int, alignment: int) -> int:
    """Return the first multiple of `alignment` at or after `offset`."""
    padding = -offset % alignment
    return offset + padding


@dataclass(frozen=True)
class Value:
    """A reference to a tensor of one subgraph."""

    index: int
    shape: Shape
    type: int


class Model:
    """A TFLite model under construction, with the operators and buffers that subgraphs share.

    Buffer 0 stands for no data. The parameters' buffers come next, and then the small constants'.
    """

    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self.parameters = parameters
        self.subgraphs: list[Subgraph] = []
        self.parameter_buffers = {name: number for number, name in enumerate(parameters, 1)}
        self.row_scales = {
            name: _RowScales(parameter.row_scales)
            for name, parameter in parameters.items()
            if parameter.row_scales is not None
        }
        self._operator_indices: dict[str, int] = {}
        self._constant_buffers: dict[bytes, int] = {}

    def constant_buffer(self, data: bytes) -> int:
        """Return the number of the buffer that holds these bytes, adding one if none does."""
        next_number = 1 + len(self.parameter_buffers) + len(self._constant_buffers)
        return self._constant_buffers.setdefault(data, next_number)

    def operator_index(self, operator: str) -> int:
        """Return a builtin operator's place in the model's list, adding it if it is new."""
        return self._operator_indices.setdefault(operator, len(self._operator_indices))

    def pack(self) -> tuple[bytearray, dict[str, int]]:
        """Return the flatbuffer, and the offset in the file at which each parameter must follow."""
        builder = flatbuffers.Builder()
        builder.Finish(self._table().Pack(builder), file_identifier=b"TFL3")
        packed = builder.Output()

        # The offsets depend on the flatbuffer's size, so they are patched in once it is built.
        root = schema.Model.GetRootAs(packed)
        offsets = {}
        end = len(packed)
        for name, parameter in self.parameters.items():
            offsets[name] = align_up(end, ALIGNMENT)
            end = offsets[name] + parameter.size
            buffer = root.Buffers(self.parameter_buffers[name])._tab
            field_position = buffer.Pos + buffer.Offset(_BUFFER_OFFSET_SLOT)
            struct.pack_into("<Q", packed, field_position, offsets[name])
        return packed, offsets

    def _table(self) -> Any:
        """Return the whole model as an object of the schema, with placeholders for the offsets."""
        buffers = [schema.BufferT()]
        for parameter in self.parameters.values():
            # An offset of 0 would get no field, and so could not be patched later.
            buffers.append(schema.BufferT(offset=1, size=parameter.size))
        for data in self._constant_buffers:
            buffers.append(schema.BufferT(np.frombuffer(data, np.uint8)))

        return schema.ModelT(
            version=_SCHEMA_VERSION,
            description="distquant",
            operatorCodes=[_operator_code(operator) for operator in self._operator_indices],
            subgraphs=[subgraph.table() for subgraph in self.subgraphs],
            signatureDefs=[graph.signature(index) for index, graph in enumerate(self.subgraphs)],
            buffers=buffers,
        )


class Subgraph:
    """One function of the model, such as `decode`. Operators run in the order they are added."""

    def __init__(self, model: Model, name: str) -> None:
        self._model = model
        self._name = name
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._inputs: dict[str, int] = {}
        self._outputs: dict[str, int] = {}
        self._constants: dict[tuple[bytes, Shape, int], Value] = {}
        self._parameters: dict[str, Value] = {}
        model.subgraphs.append(self)

    def input(self, name: str, shape: Shape, dtype: int = FLOAT32) -> Value:
        """Add a named input to the signature, and return its tensor."""
        value = self._add_tensor(shape, dtype, f"{self._name}_{name}")
        self._inputs[name] = value.index
        return value

    def output(self, name: str, value: Value) -> None:
        """Make a tensor a named output of the signature."""
        self._tensors[value.index].name = f"{self._name}_{name}_out"
        self._outputs[name] = value.index

    def constant(self, values: Any, dtype: int = INT32) -> Value:
        """Return a small constant tensor, stored in the flatbuffer. Equal constants are one."""
        array = np.array(values, "<i4" if dtype == INT32 else "<f4")
        key = (array.tobytes(), array.shape, dtype)
        if key not in self._constants:
            buffer = self._model.constant_buffer(array.tobytes())
            self._constants[key] = self._add_tensor(array.shape, dtype, buffer=buffer)
        return self._constants[key]

    def parameter(self, name: str) -> Value:
        """Return the tensor of one of the model's parameters, with its scales attached."""
        if name not in self._parameters:
            parameter = self._model.parameters[name]
            if parameter.group_size:
                scales = _group_scales(self.parameter(name + SCALES), parameter.group_size)
            else:
                scales = self._model.row_scales.get(name)
            buffer = self._model.parameter_buffers[name]
            self._parameters[name] = self._add_tensor(
                parameter.shape, parameter.type, name, buffer, scales
            )
        return self._parameters[name]

    def apply(
        self,
        operator: str,
        inputs: list[Value | None],
        shape: Shape,
        options: Any = None,
        dtype: int = FLOAT32,
    ) -> Value:
        """Add a builtin operator, and return its output, which has this shape and type.

        `options` is an object of the schema, such as `SoftmaxOptionsT`. An input that is None is
        an optional one that is left out.
        """
        output = self._add_tensor(shape, dtype)
        options_type = type(options).__name__.removesuffix("T") if options else "NONE"
        self._operators.append(
            schema.OperatorT(
                opcodeIndex=self._model.operator_index(operator),
                inputs=[_NO_TENSOR if value is None else value.index for value in inputs],
                outputs=[output.index],
                builtinOptionsType=getattr(schema.BuiltinOptions, options_type),
                builtinOptions=options,
            )
        )
        return output

    def elementwise(self, operator: str, *inputs: Value | float) -> Value:
        """Apply an elementwise operator to tensors and plain numbers, which are broadcast."""
        operands = [
            operand if isinstance(operand, Value) else self.constant([operand], FLOAT32)
            for operand in inputs
        ]
        options = {"ADD": schema.AddOptionsT(), "MUL": schema.MulOptionsT()}.get(operator)
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        return self.apply(operator, [*operands], shape, options)

    def reshape(self, value: Value, *shape: int) -> Value:
        """Return the tensor in another shape."""
        return self.apply("RESHAPE", [value, self.constant(shape)], shape, dtype=value.type)

    def transpose(self, value: Value, *order: int) -> Value:
        """Return a float tensor with its axes permuted into this order."""
        shape = tuple(value.shape[axis] for axis in order)
        return self.apply("TRANSPOSE", [value, self.constant(order)], shape)

    def slice_last_axis(self, value: Value, start: int, size: int) -> Value:
        """Return `value[..., start : start + size]`."""
        leading_shape = value.shape[:-1]
        begin = [0] * len(leading_shape) + [start]
        shape = (*leading_shape, size)
        bounds = [self.constant(begin), self.constant(shape)]
        return self.apply("SLICE", [value, *bounds], shape, dtype=value.type)

    def concatenate(self, parts: list[Value], axis: int) -> Value:
        """Join tensors along an axis. A single tensor needs no operator."""
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        options = schema.ConcatenationOptionsT(axis)
        return self.apply("CONCATENATION", [*parts], tuple(shape), options, parts[0].type)

    def table(self) -> Any:
        """Return the finished subgraph as an object of the schema."""
        inputs = list(self._inputs.values())
        outputs = list(self._outputs.values())
        return schema.SubGraphT(self._tensors, inputs, outputs, self._operators, self._name)

    def signature(self, index: int) -> Any:
        """Return the names by which the runtime calls this subgraph, the model's `index`th."""
        inputs = [schema.TensorMapT(name, tensor) for name, tensor in self._inputs.items()]
        outputs = [schema.TensorMapT(name, tensor) for name, tensor in self._outputs.items()]
        return schema.SignatureDefT(inputs, outputs, self._name, index)

    def _add_tensor(
        self, shape: Shape, dtype: int, name: str | None = None, buffer: int = 0, scales: Any = None
    ) -> Value:
        self._tensors.append(schema.TensorT(list(shape), dtype, buffer, name, scales))
        return Value(len(self._tensors) - 1, shape, dtype)


class _RowScales:
    """An INT8 weight's scales, which are packed once and shared by all the subgraphs.

    They take 12 bytes for each row, which is most of the flatbuffer.
    """

    def __init__(self, scales: np.ndarray) -> None:
        self._scales = scales
        self._offset: int | None = None

    def Pack(self, builder: Any) -> int:
        """Return the scales' offset in the flatbuffer, packing them on the schema's first call."""
        if self._offset is None:
            zeros = np.zeros(len(self._scales), np.int64)
            table = schema.QuantizationParametersT(scale=self._scales, zeroPoint=zeros)
            self._offset = int(table.Pack(builder))
        return self._offset


def _group_scales(scales: Value, group_size: int) -> Any:
    """Return the quantization parameters of an INT4 weight whose scales are another tensor."""
    return schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(
            scales.index, zeroPoints=_NO_TENSOR, blockSize=group_size
        ),
    )


def _operator_code(operator: str) -> Any:
    """Return the model's entry for a builtin operator, given its name."""
    code = getattr(schema.BuiltinOperator, operator)
    return schema.OperatorCodeT(
        deprecatedBuiltinCode=min(code, _LARGEST_OLD_CODE),
        version=_OPERATOR_VERSIONS.get(operator, 1),
        builtinCode=code,
    )
