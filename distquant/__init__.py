"""Post-training quantization for LLMs at cluster scale.

The command line, its config keys and the names below are public. The modules are internal.
"""

__version__ = "0.3.0"

from distquant.api import (
    Choice,
    Output,
    choose,
    convert,
    evaluate,
    export,
    inspect,
    prepare,
    quantize,
    read_statistics,
    register_family,
    register_recipe,
    register_rounding,
    report,
    submit,
    sweep,
    verify,
)
from distquant.errors import GateFailed, UserError
from distquant.model.families import Site
from distquant.quant.formats import InputFormat, WeightFormat

__all__ = [
    "Choice",
    "GateFailed",
    "InputFormat",
    "Output",
    "Site",
    "UserError",
    "WeightFormat",
    "choose",
    "convert",
    "evaluate",
    "export",
    "inspect",
    "prepare",
    "quantize",
    "read_statistics",
    "register_family",
    "register_recipe",
    "register_rounding",
    "report",
    "submit",
    "sweep",
    "verify",
]
