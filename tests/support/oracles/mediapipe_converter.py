"""Run Google's converter as far as the weight files. Usage: SITE_WITH_TORCH CASES_AS_JSON."""

import importlib.util
import json
import sys
from pathlib import Path


def import_converter():
    """Import Google's `llm_converter` without running the `__init__` of the packages above it.

    Those import OpenCV and audio libraries, which need more than pip installs.
    """
    package = "mediapipe.tasks.python.genai.converter"
    for name in ("mediapipe", "mediapipe.tasks.python", package):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    return importlib.import_module(f"{package}.llm_converter")


def main(site, cases):
    sys.path.append(site)  # It comes last, so it supplies only what this environment lacks.
    google = import_converter()
    # Its __init__ binds the native library, which only combines the files of a full-sized model.
    converter = object.__new__(google._LlmConverter)
    for folder, (checkpoint, kind, model, options) in json.loads(cases).items():
        config = google.ConversionConfig(checkpoint, kind, model, output_dir=folder, **options)
        loader = google.converter_factory.create_ckpt_loader(
            kind, ckpt_path=checkpoint, special_model=model, **options
        )
        converter.maybe_quantize_and_write_tensors_to_bins(loader, config)
        converter.sort_layer_info(str(Path(folder) / "layer_info.txt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
