"""The two containers, and finding the graph in them.

Google's builder for `.litertlm` takes the graph as a finished file, and stamps a UUID and the
time, so only its schema is used.
"""

import struct
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import flatbuffers
from litert_lm_builder import litertlm_core as core
from litert_lm_builder import litertlm_header_schema_py_generated as schema

from distquant.store.result import Result
from distquant.writers.mediapipe.flatbuffer import ALIGNMENT
from distquant.writers.mediapipe.graph import tflite_bytes
from distquant.writers.mediapipe.metadata import litertlm_metadata, task_metadata
from distquant.writers.mediapipe.text import read_text_format, sentencepiece_bytes, tokenizer_json

Chunks = Iterable[bytes | memoryview]

_PREAMBLE = struct.Struct("<8s3I4xQ")  # magic, version, and where the section table ends
_VERSION = (1, 7, 0)
_SECTIONS = schema.AnySectionDataType
_TASK_GRAPH = "TF_LITE_PREFILL_DECODE"
_ZIP_HEADER = struct.Struct("<26x2H")  # it ends with the lengths of the name and the extra fields
_ZIP_PADDING_ID = 0xD935  # the extra field that Android's tools align entries with


def write_litertlm(result: Result, context: int, path: Path) -> None:
    text = read_text_format(result.source)
    tokenizer = tokenizer_json(text)
    compressed = [len(tokenizer).to_bytes(8, "little"), zlib.compress(tokenizer)]
    graph_type = [_pair("model_type", "tf_lite_prefill_decode")]
    sections: list[tuple[int, list[Any], Chunks]] = [
        (_SECTIONS.LlmMetadataProto, [], [litertlm_metadata(text, context)]),
        (_SECTIONS.HF_Tokenizer_Zlib, [], compressed),
        (_SECTIONS.TFLiteModel, graph_type, tflite_bytes(result, context)),
    ]
    listed, end = [], core.BLOCK_SIZE  # the first block is the section table's
    with path.open("wb") as file:
        for kind, labels, chunks in sections:
            begin = file.seek(end + -end % core.BLOCK_SIZE)
            file.writelines(chunks)
            end = file.tell()
            listed.append(schema.SectionObjectT(labels, begin, end, kind))
        table = _section_table(listed)
        file.seek(0)
        file.write(_PREAMBLE.pack(core.HEADER_MAGIC_BYTES, *_VERSION, _PREAMBLE.size + len(table)))
        file.write(table)


def write_task(result: Result, context: int, path: Path) -> None:
    """An uncompressed zip whose entries are aligned, since the runtime maps them in place."""
    text = read_text_format(result.source)
    entries: dict[str, Chunks] = {
        _TASK_GRAPH: tflite_bytes(result, context),
        "TOKENIZER_MODEL": [sentencepiece_bytes(result.source, text)],
        "METADATA": [task_metadata(text)],
    }
    with path.open("wb") as file:
        file.write(bytes(4))  # as MediaPipe's bundler does
        with zipfile.ZipFile(file, "w") as archive:
            for name, chunks in entries.items():
                entry = zipfile.ZipInfo(name)
                # Zip64's extra field takes 20 bytes, and the padding's own label 4.
                padding = -(file.tell() + _ZIP_HEADER.size + len(name) + 24) % ALIGNMENT
                entry.extra = struct.pack("<2H", _ZIP_PADDING_ID, padding) + bytes(padding)
                with archive.open(entry, "w", force_zip64=True) as stream:
                    stream.writelines(chunks)


def graph_span(path: Path) -> tuple[int, int]:
    """Where the .tflite begins and ends in a bundle of either kind."""
    with path.open("rb") as file:
        magic, *_, table_end = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
        if magic == core.HEADER_MAGIC_BYTES:
            header = schema.LiteRTLMMetaData.GetRootAs(file.read(table_end - file.tell()))
            table = header.SectionMetadata()
            sections = map(table.Objects, range(table.ObjectsLength()))
            (graph,) = (entry for entry in sections if entry.DataType() == _SECTIONS.TFLiteModel)
            return graph.BeginOffset(), graph.EndOffset()
        entry = zipfile.ZipFile(file).getinfo(_TASK_GRAPH)
        file.seek(entry.header_offset)
        begin = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + file.tell()
        return begin, begin + entry.file_size


def _section_table(sections: list[Any]) -> bytes:
    builder = flatbuffers.Builder()
    system = schema.SystemMetadataT([_pair("producer", "distquant")])
    builder.Finish(
        schema.LiteRTLMMetaDataT(system, schema.SectionMetadataT(sections)).Pack(builder)
    )
    return bytes(builder.Output())


def _pair(key: str, value: str) -> Any:
    return schema.KeyValuePairT(key, schema.VData.StringValue, schema.StringValueT(value))
