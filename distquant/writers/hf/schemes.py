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
# vLLM runs these in Humming's kernels, which come with it. SGLang has only 4 and 8 bits, and zero
# points only for 4.
_IN_HUMMING = SchemeEntry({"vLLM": Gpus(TURING)}, needs_server=True)

SCHEMES: SchemeTable = {
    formats.FP8: SchemeEntry(_FP8_SERVERS, algorithm="FP8"),
    formats.FP8_DYNAMIC: SchemeEntry(_FP8_SERVERS, algorithm="FP8_PER_CHANNEL_PER_TOKEN"),
    # TensorRT-LLM has no kernel for INT8. Given these algorithms it says so, and without them it
    # would take the codes for FP8. The others' kernels fail at the first token on Blackwell.
    formats.INT8: SchemeEntry(
        {"vLLM": Gpus(TURING, newest=HOPPER), "SGLang": Gpus(AMPERE, newest=HOPPER)},
        algorithm="W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
    ),
    formats.INT8_STATIC: SchemeEntry(
        {"vLLM": Gpus(TURING, newest=HOPPER)}, algorithm="W8A8_SQ_PER_CHANNEL"
    ),
    formats.FP8_BLOCK: SchemeEntry(
        {"vLLM": Gpus(ADA, weights_only=TURING), "SGLang": Gpus(ADA), "TensorRT-LLM": Gpus(HOPPER)}
    ),
    formats.MXFP8: SchemeEntry(
        {"vLLM": Gpus(BLACKWELL, weights_only=TURING), "SGLang": Gpus(BLACKWELL)}, needs_server=True
    ),
    formats.W8: SchemeEntry({"vLLM": Gpus(TURING), "SGLang": Gpus(AMPERE)}),
    formats.W4: SchemeEntry({"vLLM": Gpus(TURING), "SGLang": Gpus(AMPERE)}),
    formats.W4.with_zero_points(): SchemeEntry(
        {"vLLM": Gpus(TURING), "SGLang": Gpus(AMPERE)}, needs_server=True
    ),
    formats.W4A8: SchemeEntry({"vLLM": Gpus(HOPPER, newest=HOPPER)}, needs_server=True),
    formats.W8.with_zero_points(): _IN_HUMMING,
    formats.W6: _IN_HUMMING,
    formats.W6.with_zero_points(): _IN_HUMMING,
    formats.W5: _IN_HUMMING,
    formats.W5.with_zero_points(): _IN_HUMMING,
    formats.W3: _IN_HUMMING,
    formats.W2: _IN_HUMMING,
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
