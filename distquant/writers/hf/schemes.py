"""The schemes that the `hf` target writes. A new format needs only a row here.

A scheme's labels and packing follow from its fields, and transformers reads whatever
compressed-tensors can label. The GPUs that each server needs were read in its source.
"""

from distquant.quant import formats
from distquant.writers.findings import (
    ADA,
    AMPERE,
    BLACKWELL,
    HOPPER,
    TURING,
    Gpus,
    SchemeEntry,
    SchemeTable,
)

_FP8_SERVERS: dict[str, Gpus | None] = {
    "vLLM": Gpus(ADA, weights_only=TURING),
    "SGLang": Gpus(ADA, weights_only=AMPERE),
    "TensorRT-LLM": Gpus(ADA),
}

SCHEMES: SchemeTable = {
    formats.FP8: SchemeEntry(_FP8_SERVERS, algorithm="FP8"),
    formats.FP8_DYNAMIC: SchemeEntry(_FP8_SERVERS, algorithm="FP8_PER_CHANNEL_PER_TOKEN"),
    # TensorRT-LLM has no kernel for INT8. Given these algorithms it says so, and without them it
    # would take the codes for FP8.
    formats.INT8: SchemeEntry(
        {"vLLM": Gpus(TURING), "SGLang": Gpus(AMPERE)},
        algorithm="W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
    ),
    formats.INT8_STATIC: SchemeEntry({"vLLM": Gpus(TURING)}, algorithm="W8A8_SQ_PER_CHANNEL"),
    formats.FP8_BLOCK: SchemeEntry(
        {"vLLM": Gpus(ADA, weights_only=TURING), "SGLang": Gpus(ADA), "TensorRT-LLM": Gpus(HOPPER)}
    ),
    formats.W8: SchemeEntry({"vLLM": Gpus(TURING), "SGLang": Gpus(AMPERE)}),
    formats.W4: SchemeEntry({"vLLM": Gpus(TURING), "SGLang": Gpus(AMPERE)}),
    formats.NVFP4: SchemeEntry(
        {
            "vLLM": Gpus(BLACKWELL, weights_only=TURING),
            "SGLang": Gpus(BLACKWELL, weights_only=AMPERE),
        }
    ),
    formats.NVFP4_WEIGHTS: SchemeEntry({"vLLM": Gpus(TURING), "SGLang": Gpus(AMPERE)}),
    formats.MXFP4: SchemeEntry(
        {"vLLM": Gpus(BLACKWELL, weights_only=AMPERE), "SGLang": Gpus(AMPERE)}
    ),
    formats.MXFP4_WEIGHTS: SchemeEntry({"vLLM": Gpus(AMPERE), "SGLang": Gpus(AMPERE)}),
    formats.FLOAT: SchemeEntry({"vLLM": None, "SGLang": None, "TensorRT-LLM": None}),
}
