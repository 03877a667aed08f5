"""Support for the random histories: storage as a user's own tools see it, and fresh references.

A reference is the export or the score that a run with no history gives.
"""

import functools
import itertools
import json
import shutil
from pathlib import Path

import fsspec
import models
import torch
from helpers import digests, distquant

WEIGHTS = 3  # The model has this many versions.
TEXTS = 2  # The calibration text has this many versions, and there are as many test texts.
SIZES = ("--samples", 4, "--seq-len", 32)


class Place:
    """A path in a folder or in object storage, reached through fsspec alone."""

    def __init__(self, address):
        self.address = str(address)
        self.storage, self._root = fsspec.url_to_fs(self.address, use_listings_cache=False)

    def __truediv__(self, name):
        return Place(f"{self.address}/{name}")

    def __str__(self):
        return self.address

    def names(self):
        """List the files below this place that a user sees, so none that is hidden."""
        names = (key[len(self._root) + 1 :] for key in self.storage.find(self._root))
        return sorted(name for name in names if name and "/." not in f"/{name}")

    def read(self):
        return self.storage.cat_file(self._root) if self.storage.isfile(self._root) else None

    def write(self, content):
        if "://" not in self.address:
            Path(self.address).parent.mkdir(parents=True, exist_ok=True)
        self.storage.pipe_file(self._root, content)

    def remove(self):
        if self.read() is not None:
            self.storage.rm_file(self._root)

    def copy_to(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        for name in self.names():
            Place(folder / name).write((self / name).read())
        return folder


class Fresh:
    """Models, exports and scores with no history. Each is made once, in a new folder."""

    def __init__(self, folder):
        self._folder = folder
        self.model = functools.cache(self._model)
        self.export = functools.cache(self._export)
        self.score = functools.cache(self._score)
        for number in range(2 * TEXTS):
            rows = models.TEXTS[20 * number : 20 * number + 20]
            self.text(number).write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))

    def text(self, version):
        return self._folder / f"text-{version}.jsonl"

    def test_text(self, number):
        return self.text(TEXTS + number)

    def _model(self, weights):
        def retrained(tensors):
            noise = torch.Generator().manual_seed(weights)
            name = "model.layers.1.mlp.down_proj.weight"
            tensors[name] += 0.05 * torch.randn(tensors[name].shape, generator=noise)

        folder = models.save_model("llama", self._folder / f"model-{weights}", num_hidden_layers=2)
        models.edit_tensors(folder, retrained)
        return folder

    def _export(self, weights, text, target):
        run = self._folder / f"run-{weights}-{text}-{target.replace(':', '-')}"
        flags = ("--data", self.text(text), *SIZES, "--export", target)
        distquant("quantize", self.model(weights), "--out", run, *flags)
        (export,) = run.glob("exports/*")
        return export

    def _score(self, weights, text, target, test):
        """Score the export's files as a third-party checkpoint would be scored."""
        flags = ("--reference", self.model(weights), "--data", self.test_text(test), *SIZES)
        scored = distquant("eval", self.export(weights, text, target), *flags, "--json")
        return json.loads(scored.out)["folders"][0]

    def origins(self, folder, target):
        """List the versions of the weights and the text that give exactly this export's files."""
        files = _shipped(folder)
        return [
            (weights, text)
            for weights, text in itertools.product(range(WEIGHTS), range(TEXTS))
            if _shipped(self.export(weights, text, target)) == files
        ]


def _shipped(folder):
    """Hash an export's files, but for its record and its card."""
    return {name: digest for name, digest in digests(folder).items() if name != "distquant.json"}
