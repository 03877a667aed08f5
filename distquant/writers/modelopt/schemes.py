"""The schemes that the `modelopt` target writes. Their packing is in `tensors.py`."""

from distquant.quant.formats import FP8, FP8_BLOCK, NVFP4, NVFP4_WEIGHTS, W4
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

SCHEMES: SchemeTable = {
    FP8: SchemeEntry(
        algorithm="FP8",
        servers={
            "TensorRT-LLM": Gpus(ADA),
            "vLLM": Gpus(ADA, weights_only=TURING),
            "SGLang": Gpus(ADA, weights_only=AMPERE),
        },
    ),
    FP8_BLOCK: SchemeEntry(
        algorithm="FP8_PB_WO",
        servers={"TensorRT-LLM": Gpus(HOPPER), "vLLM": Gpus(ADA, weights_only=TURING)},
    ),
    NVFP4: SchemeEntry(
        algorithm="NVFP4",
        servers={
            "TensorRT-LLM": Gpus(BLACKWELL),
            "vLLM": Gpus(BLACKWELL, weights_only=TURING),
            "SGLang": Gpus(BLACKWELL, weights_only=AMPERE),
        },
    ),
    NVFP4_WEIGHTS: SchemeEntry(
        algorithm="W4A16_NVFP4",
        servers={"TensorRT-LLM": None, "vLLM": Gpus(TURING), "SGLang": Gpus(AMPERE)},
    ),
    W4: SchemeEntry(algorithm="W4A16_AWQ", servers={"TensorRT-LLM": None}),
}
