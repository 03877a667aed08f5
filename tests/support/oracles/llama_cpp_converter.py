"""Run llama.cpp's converter on some models: SCRIPT FOLDER OUTPUT [FOLDER OUTPUT ...]

It knows a tokenizer only by a hash of a published one, so the vocabulary is left out.
"""

import runpy
import sys
from pathlib import Path

script, *paths = sys.argv[1:]
tree = Path(script).parent
sys.path[:0] = [str(tree), str(tree / "gguf-py")]

from conversion import base  # noqa: E402

prepare_metadata = base.TextModel.prepare_metadata


def without_vocabulary(model, vocab_only):
    model.set_vocab = lambda: None
    prepare_metadata(model, vocab_only)


base.TextModel.prepare_metadata = without_vocabulary
for folder, output in zip(paths[::2], paths[1::2], strict=True):
    sys.argv = [script, folder, "--outtype", "f32", "--outfile", output]
    runpy.run_path(script, run_name="__main__")
