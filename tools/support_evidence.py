"""What the tests prove of each target, for docs/support.md.

A family or recipe that no entry here covers is claimed for nothing. The vLLM tests take their cases
from the tables at the end, so the page counts exactly what they run.
"""

from dataclasses import dataclass
from itertools import product

from distquant.model.source import Source
from distquant.quant.formats import FP8_BLOCK, MXFP4, MXFP8, W4A8
from distquant.quant.plan import Plan


@dataclass(frozen=True)
class Evidence:
    """One test, and the cells of a target's table that it proves."""

    target: str
    rows: tuple[str, ...] | None  # None means every family in tests/support/models.py.
    recipes: tuple[str, ...]
    test: str
    claim: str
    level: str | None = None  # It is given if the test falls short of the target's entry in PROOFS.
    left_out: tuple[tuple[str, str], ...] = ()  # The test skips these pairs of row and recipe.

    def covers(self, target: str, row: str, recipe: str) -> bool:
        """Return whether the test takes this family in this recipe, for this target."""
        if target != self.target or recipe not in self.recipes or (row, recipe) in self.left_out:
            return False
        if self.rows is None:
            # A row such as `mistral, no window` is a variant that tests/support/models.py lacks.
            return "," not in row
        return row in self.rows


# `run` means that the real consumer runs the target's files in the tests. `matched` means that the
# files equal those of a reference implementation.
PROOFS = {
    "hf": "run",
    "modelopt": "run",
    "gguf": "run",
    "imatrix": "run",
    "ryzen-ai": "run",
    "meta": "run",
    "mediapipe": "run",
    "tensorrt-llm": "matched",
    "npz": "matched",
    "meta-chunks": "matched",
    "mediapipe-bins": "matched",
}

NEVER_RUN_ON = {
    "hf": "vLLM, SGLang or TensorRT-LLM on a GPU",
    "modelopt": "TensorRT-LLM itself, which has never loaded one; SGLang; vLLM on a GPU",
    "gguf": "Ollama or LM Studio; llama.cpp on a GPU",
    "imatrix": "llama.cpp on a GPU",
    "tensorrt-llm": "TensorRT-LLM, on any GPU",
    "ryzen-ai": "AMD's last step, `model_generate`, which needs Windows; a Ryzen AI NPU",
    "npz": "a Ryzen AI NPU",
    "meta": "Meta's code on a GPU",
    "meta-chunks": "tt-metal, on any Tenstorrent device",
    "mediapipe": "a phone, a GPU or MediaPipe's own engines",
    "mediapipe-bins": "a phone or MediaPipe's own engines",
}

_LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
_GEMMAS = ("gemma", "gemma2", "gemma3_text")
_FALCONS = ("falcon-rw", "falcon-7b", "falcon-40b")

GGUF_RECIPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "iq4_nl", "iq4_xs", "q3_k_m", "q2_k")
_GGUF_FAMILIES = (*_LLAMAS, "qwen3_moe", "mixtral", "gemma2", "gemma3_text", "phi3")
_MODELOPT_RECIPES = ("fp8", "fp8-block", "nvfp4", "nvfp4-weights")
# tests/writers/test_hf_vllm.py gives these families and recipes to vLLM's ModelOpt loader.
VLLM_MODELOPT = {"llama": _MODELOPT_RECIPES, "mixtral": _MODELOPT_RECIPES}

EVIDENCE = (
    Evidence(
        "hf",
        None,
        ("fp8", "fp8-dynamic", "int8", "int8-static", "w8", "w4"),
        "test_transformers_computes_what_eval_simulates",
        "transformers loads the export, and its logits are close to those that `eval` simulates. "
        "It leaves the inputs of experts unrounded, and can't load their `int8` or `int8-static`",
        left_out=tuple(product(("mixtral", "qwen3_moe"), ("int8", "int8-static"))),
    ),
    Evidence(
        "hf",
        ("llama", "phi3"),
        ("nvfp4", "nvfp4-weights", "mxfp4", "mxfp4-weights"),
        "test_transformers_runs_fp4",
        "transformers runs FP4 exports, whose weights it decodes to bfloat16, with logits close to "
        "those that `eval` simulates",
    ),
    Evidence(
        "hf",
        ("llama", "phi3"),
        ("fp8-block",),
        "test_transformers_runs_block_fp8",
        "transformers runs block FP8 exports, with logits close to those that `eval` simulates",
    ),
    Evidence(
        "hf",
        ("llama",),
        ("mxfp8", "w6", "w5", "w4a8", "w3", "w2"),
        "test_transformers_runs_each_format_with_each_rounding",
        "transformers runs these formats after each rounding method, and gives the logits that "
        "`eval` simulates",
    ),
    Evidence(
        "hf",
        None,
        ("float",),
        "test_smoothing_alone_keeps_the_logits",
        "transformers gives the original's logits from a float export",
    ),
    Evidence(
        "modelopt",
        tuple(VLLM_MODELOPT),
        _MODELOPT_RECIPES,
        "test_vllms_modelopt_loader_gives_the_logits_of_the_hf_export",
        "vLLM's ModelOpt loader gives the logits of the matching `hf` export, with stand-in "
        "arithmetic where [the `hf` export needs it](#in-vllm)",
    ),
    Evidence(
        "modelopt",
        ("llama", "qwen3_moe"),
        (*_MODELOPT_RECIPES, "w4"),
        "test_names_shapes_types_and_labels_equal_modelopts",
        "names, shapes, types and labels equal those of ModelOpt's own export, but for "
        "[experts in block FP8](targets/modelopt.md#where-it-differs-from-modelopt)",
        level="matched",
        left_out=(("qwen3_moe", "fp8-block"), ("qwen3_moe", "w4")),
    ),
    Evidence(
        "gguf",
        _GGUF_FAMILIES,
        ("float",),
        "test_a_float_file_gives_transformers_tokens_and_logits",
        "llama.cpp gives transformers' tokens and logits from a float file. This test and the "
        "next also take the traced families that [the target's page](targets/gguf.md#families) "
        "lists",
    ),
    Evidence(
        "gguf",
        _GGUF_FAMILIES,
        ("q4_k_m",),
        "test_llama_cpp_gives_the_logits_that_eval_simulates",
        "llama.cpp gives logits close to those that `eval` simulates",
    ),
    Evidence(
        "gguf",
        ("llama",),
        GGUF_RECIPES,
        "test_each_recipe_runs_with_its_default_rounding",
        "the same holds for every recipe, on Llama and on Granite with experts",
    ),
    Evidence(
        "imatrix",
        ("llama", "mixtral", "phi3"),
        ("float",),
        "test_each_tensor_has_llama_quantizes_type",
        "`llama-quantize` makes a model with the matrix",
    ),
    Evidence(
        "imatrix",
        ("llama",),
        ("float",),
        "test_our_importance_is_llama_imatrixs",
        "the values are those that `llama-imatrix` measures on the same tokens",
    ),
    Evidence(
        "ryzen-ai",
        (*_LLAMAS, "phi3"),
        ("w4",),
        "test_onnxruntime_gives_the_logits_that_eval_simulates",
        "onnxruntime-genai 0.14's model builder, which is AMD's first step, makes ONNX of it, and "
        "onnxruntime gives the logits that `eval` simulates",
    ),
    Evidence(
        "tensorrt-llm",
        (*_LLAMAS, *_GEMMAS, "phi3", "mixtral", "bloom", "gpt2", "gptj", *_FALCONS),
        ("fp8",),
        "test_every_tensor_equals_modelopts",
        "`fp8` tensors equal NVIDIA ModelOpt's",
    ),
    Evidence(
        "tensorrt-llm",
        ("llama",),
        ("fp8-dynamic",),
        "test_every_tensor_equals_modelopts",
        "Llama's `fp8-dynamic` tensors equal NVIDIA ModelOpt's",
    ),
    Evidence(
        "npz",
        None,
        ("int8-npu",),
        "test_unsmoothed_files_equal_torchs",
        "with `--smooth none`, the files equal those of torch's `quantize_dynamic`",
    ),
    Evidence(
        "meta",
        ("llama",),
        ("float",),
        "test_llama_models_gives_transformers_logits",
        "Meta's `llama-models` gives transformers' logits. FP8 loads there too, but runs only "
        "with a stand-in for its GPU kernels",
    ),
    Evidence(
        "meta-chunks",
        ("llama",),
        ("float",),
        "test_chunks_equal_the_single_shard",
        "the chunks equal the single shard that `llama-models` runs",
    ),
    Evidence(
        "mediapipe",
        ("llama", *_GEMMAS, "phi3"),
        ("int8", "w8", "w4"),
        "test_every_recipe_generates",
        "Google's LiteRT-LM generates text from the bundle",
    ),
    Evidence(
        "mediapipe",
        ("llama",),
        ("float",),
        "test_a_float_real_model_says_what_transformers_says",
        "in `float`, LiteRT-LM generates the same text as transformers from a trained Llama",
    ),
    Evidence(
        "mediapipe",
        (*_GEMMAS, "phi3"),
        ("float",),
        "test_gemma_and_phi_say_what_transformers_says",
        "in `float`, LiteRT-LM generates the same text as transformers from random models of Gemma "
        "and Phi-3",
    ),
    Evidence(
        "mediapipe",
        ("mistral", "qwen2", "qwen3"),
        ("float",),
        "test_float_logits_equal_transformers",
        "for other families, the graph gives transformers' logits in LiteRT's interpreter",
        level="matched",
    ),
    Evidence(
        "mediapipe",
        ("mistral", "qwen2", "qwen3"),
        ("int8", "w8", "w4"),
        "test_the_graph_computes_what_eval_simulates",
        "for those families, the quantized graph's error against transformers is at most 1.25 "
        "times what `eval` simulates",
        level="matched",
    ),
    Evidence(
        "mediapipe-bins",
        ("falcon-rw", "gemma", "gemma2"),
        ("w8", "w4"),
        "test_files_equal_googles_byte_for_byte",
        "unsmoothed files equal those of Google's converter, with 4 and 8 bits for each kind of "
        "layer",
    ),
)

_HF_RECIPES = (
    "fp8",
    "fp8-dynamic",
    "int8",
    "int8-static",
    "w8",
    "w4",
    "float",
    "fp8-block",
    "nvfp4",
    "nvfp4-weights",
    "mxfp4",
    "mxfp4-weights",
    "mxfp8",
    "w6",
    "w5",
    "w4a8",
    "w3",
    "w2",
)
_RUN_IN_FP8_ONLY = (
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    *_GEMMAS,
    "phi3",
    "opt",
    "opt-350m",
    "gptj",
    *_FALCONS,
    "qwen2_moe",
    "deepseek_v3",
    "kimi_k25",
    "glm4_moe",
    "minimax_m2",
    "granite",
    "granitemoeshared",
    "granitemoe_swa",
    "granitemoehybrid",
    "mistral4",
    "olmo2",
    "cohere2",
    "smollm3",
    "gpt_neox",
    "qwen3_vl",
    "mistral3",
)
# tests/writers/test_hf_vllm.py runs the `hf` export of each family in vLLM, in these recipes.
VLLM_RUNS: dict[str, tuple[str, ...]] = {
    "llama": _HF_RECIPES,
    "mixtral": tuple(recipe for recipe in _HF_RECIPES if recipe != "int8-static"),
    **dict.fromkeys(_RUN_IN_FP8_ONLY, ("fp8",)),
    "bloom": ("fp8-dynamic",),
    "gpt2": ("float",),
    # These families' experts are stacked in float and apart in FP8, so both are run.
    "aria": ("fp8", "float"),
    "gemma4": ("fp8", "float"),
    "granitemoe": ("fp8", "float", "w4"),
    "llama4": ("fp8", "float"),
    "qwen3_vl_moe": ("fp8", "float"),
    "gpt_oss": ("float", "mxfp4-weights"),
}
# vLLM has no CPU kernels for these families in float32, so the tests only load their exports.
VLLM_LOADS: dict[str, tuple[str, ...]] = {
    "qwen3_5": ("fp8",),
    "qwen3_5_moe": ("fp8",),
    "qwen3_next": ("fp8",),
    "nemotron_h": ("fp8",),
    "deepseek_v32": ("fp8",),
    "glm_moe_dsa": ("fp8",),
    "hy_v4": ("fp8",),
    "deepseek_v4": ("float",),
}


def needs_stand_in(plan: Plan, source: Source) -> bool:
    """Return whether vLLM lacks a CPU kernel for a plan, so that the tests do its arithmetic.

    With AVX2, vLLM has kernels for float layers, and for most dense layers with quantized inputs.
    """
    layer = plan.attention
    if layer.weight is None:
        return False
    if source.arch.experts or layer.input is None:
        return True
    return layer.scheme in (FP8_BLOCK, MXFP4, MXFP8, W4A8)
