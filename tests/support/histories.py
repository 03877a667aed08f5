"""What the random histories are played on and checked against: a place that a user reaches with
their own tools, and the exports and scores that a run with no history gives."""

import functools
import json
import shutil
from pathlib import Path

import fsspec
import models
import torch
from helpers import digests, distquant

WEIGHTS = 3  # versions of the model
TEXTS = 2  # versions of the calibration text, and as many test texts
SIZES = ("--samples", 4, "--seq-len", 32)


class Place:
    """A folder or a prefix, through fsspec alone."""

    def __init__(self, address):
        self.address = str(address)
        self.storage, self._root = fsspec.url_to_fs(self.address, use_listings_cache=False)

    def __truediv__(self, name):
        return Place(f"{self.address}/{name}")

    def __str__(self):
        return self.address

    def names(self):
        """Of the files that a user sees, so none that is hidden."""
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
    """Each answer is worked out once, in a new folder."""

    def __init__(self, folder):
        self._folder = folder
        self.model = functools.cache(self._model)
        self.export = functools.cache(self._export)
        self.score = functools.cache(self._score)
        for number in range(2 * TEXTS):
            rows = models.TEXTS[20 * number : 20 * number + 20]
            self.text(number).write_text("".join(json.dumps({"text": r}) + "\n" for r in rows))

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
        """Of the export's files, as anyone's checkpoint is scored."""
        flags = ("--reference", self.model(weights), "--data", self.test_text(test), *SIZES)
        scored = distquant("eval", self.export(weights, text, target), *flags, "--json")
        return json.loads(scored.out)["folders"][0]

    def origins(self, folder, target):
        """The versions of the weights and the text that give exactly this export's files."""
        found = _shipped(folder)
        versions = ((weights, text) for weights in range(WEIGHTS) for text in range(TEXTS))
        return [each for each in versions if _shipped(self.export(*each, target)) == found]


def _shipped(folder):
    return {name: digest for name, digest in digests(folder).items() if name != "distquant.json"}
