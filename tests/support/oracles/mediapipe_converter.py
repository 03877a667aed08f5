"""Google's converter, up to the weight files. Usage: SITE_WITH_TORCH CASES_AS_JSON."""

import importlib.util
import json
import sys
from pathlib import Path


def import_converter():
    # These two packages import OpenCV and audio libraries, which need more than pip installs.
    for name in ("mediapipe", "mediapipe.tasks.python"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    name = "mediapipe.tasks.python.genai.converter"
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    return importlib.import_module(f"{name}.llm_converter")


def main(site, cases):
    sys.path.append(site)  # last, so that it supplies only what this environment lacks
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
