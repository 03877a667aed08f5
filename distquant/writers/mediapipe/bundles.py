"""Writing the two kinds of bundle, `.litertlm` and `.task`, and finding the graph in them.

Google's builder for `.litertlm` takes the graph as a finished file, and stamps a UUID and the
time into it. We stream the graph and want the same bytes each time, so we use only its schema.
"""

import struct
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import flatbuffers
from litert_lm_builder import litertlm_core as core
from litert_lm_builder import litertlm_header_schema_py_generated as schema

from distquant.store.result import Result
from distquant.writers.mediapipe.flatbuffer import ALIGNMENT, align_up
from distquant.writers.mediapipe.graph import tflite_bytes
from distquant.writers.mediapipe.metadata import litertlm_metadata, task_metadata
from distquant.writers.mediapipe.text import read_text_format, sentencepiece_bytes, tokenizer_json

Chunks = Iterable[bytes | memoryview]

# A `.litertlm` opens with its magic bytes, three version numbers, and its section table's end.
_PREAMBLE = struct.Struct("<8s3I4xQ")
_VERSION = (1, 7, 0)
_SECTION_TYPES = schema.AnySectionDataType

_TASK_GRAPH = "TF_LITE_PREFILL_DECODE"
_TASK_LEADING_BYTES = 4  # MediaPipe's bundler puts this many zeros before the zip archive.
# A zip entry's header ends with the lengths of the name and of the extra fields that follow it.
_ZIP_HEADER = struct.Struct("<26x2H")
_ZIP64_FIELD_BYTES = 20
_ZIP_FIELD_HEADER = struct.Struct("<2H")  # An extra field opens with its id and its length.
_ZIP_PADDING_ID = 0xD935  # Android's tools align entries with this extra field.


def write_litertlm(result: Result, context: int, path: Path) -> None:
    """Write LiteRT-LM's bundle: a section table, then the metadata, the tokenizer and the graph."""
    text = read_text_format(result.source)
    tokenizer = tokenizer_json(text)
    compressed_tokenizer = [len(tokenizer).to_bytes(8, "little"), zlib.compress(tokenizer)]
    graph_labels = [_key_value("model_type", "tf_lite_prefill_decode")]
    sections: list[tuple[int, list[Any], Chunks]] = [
        (_SECTION_TYPES.LlmMetadataProto, [], [litertlm_metadata(text, context)]),
        (_SECTION_TYPES.HF_Tokenizer_Zlib, [], compressed_tokenizer),
        (_SECTION_TYPES.TFLiteModel, graph_labels, tflite_bytes(result, context)),
    ]

    # Each section starts on a multiple of the format's block size. The first block is left for the
    # table, which is written last, when the sections' sizes are known.
    table_entries = []
    end = core.BLOCK_SIZE
    with path.open("wb") as file:
        for section_type, labels, chunks in sections:
            begin = file.seek(align_up(end, core.BLOCK_SIZE))
            file.writelines(chunks)
            end = file.tell()
            table_entries.append(schema.SectionObjectT(labels, begin, end, section_type))

        table = _section_table(table_entries)
        file.seek(0)
        file.write(_PREAMBLE.pack(core.HEADER_MAGIC_BYTES, *_VERSION, _PREAMBLE.size + len(table)))
        file.write(table)


def write_task(result: Result, context: int, path: Path) -> None:
    """Write MediaPipe's bundle: an uncompressed zip of the graph, tokenizer and metadata."""
    text = read_text_format(result.source)
    entries: dict[str, Chunks] = {
        _TASK_GRAPH: tflite_bytes(result, context),
        "TOKENIZER_MODEL": [sentencepiece_bytes(result.source, text)],
        "METADATA": [task_metadata(text)],
    }
    with path.open("wb") as file:
        file.write(bytes(_TASK_LEADING_BYTES))
        with zipfile.ZipFile(file, "w") as archive:
            for name, chunks in entries.items():
                entry = _aligned_zip_entry(name, file.tell())
                with archive.open(entry, "w", force_zip64=True) as stream:
                    stream.writelines(chunks)


def _aligned_zip_entry(name: str, header_start: int) -> zipfile.ZipInfo:
    """Return a zip entry padded so that its content is aligned, since the runtime maps it."""
    header_bytes = _ZIP_HEADER.size + len(name) + _ZIP64_FIELD_BYTES + _ZIP_FIELD_HEADER.size
    padding = -(header_start + header_bytes) % ALIGNMENT
    entry = zipfile.ZipInfo(name)
    entry.extra = _ZIP_FIELD_HEADER.pack(_ZIP_PADDING_ID, padding) + bytes(padding)
    return entry


def graph_offsets(path: Path) -> tuple[int, int]:
    """Return the offsets at which the TFLite graph begins and ends, in a bundle of either kind."""
    with path.open("rb") as file:
        magic, *_, table_end = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
        if magic == core.HEADER_MAGIC_BYTES:
            return _graph_in_litertlm(file.read(table_end - file.tell()))
        return _graph_in_task(file)


def _graph_in_litertlm(section_table: bytes) -> tuple[int, int]:
    """Return the offsets that a `.litertlm` file's section table gives for its one graph."""
    table = schema.LiteRTLMMetaData.GetRootAs(section_table).SectionMetadata()
    sections = [table.Objects(index) for index in range(table.ObjectsLength())]
    (graph,) = [section for section in sections if section.DataType() == _SECTION_TYPES.TFLiteModel]
    return graph.BeginOffset(), graph.EndOffset()


def _graph_in_task(file: BinaryIO) -> tuple[int, int]:
    """Return the offsets at which the graph's zip entry begins and ends in a `.task` file."""
    entry = zipfile.ZipFile(file).getinfo(_TASK_GRAPH)
    file.seek(entry.header_offset)
    name_bytes, extra_bytes = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
    begin = file.tell() + name_bytes + extra_bytes
    return begin, begin + entry.file_size


def _section_table(sections: list[Any]) -> bytes:
    """Return the flatbuffer that lists a `.litertlm` file's sections."""
    system = schema.SystemMetadataT([_key_value("producer", "distquant")])
    table = schema.LiteRTLMMetaDataT(system, schema.SectionMetadataT(sections))
    builder = flatbuffers.Builder()
    builder.Finish(table.Pack(builder))
    return bytes(builder.Output())


def _key_value(key: str, value: str) -> Any:
    return schema.KeyValuePairT(key, schema.VData.StringValue, schema.StringValueT(value))
