"""Folders from which another model could be read than the one that the user means."""

import json
import shutil

import models
import pytest
import torch
import transformers
from helpers import distquant, relative_error
from hub_standin import model_repository, point_at, serve
from safetensors.torch import load_file, save_file

from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source

NORM = "model.norm.weight"
LOUDER = """
class {0}(transformers.{0}):
    def forward(self, *args, **kwargs):
        return 4 * super().forward(*args, **kwargs)
"""
MAKERS_CODE = """
from transformers.modeling_utils import PreTrainedModel
from transformers.models.llava.modeling_llava import LlavaCausalLMOutputWithPast
class {0}(PreTrainedModel):
    def forward(self, tokens):
        return self.lm_head(self.model(tokens))
"""


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def opened(folder):
    return open_source(locate(str(folder)))


def write_index(folder, files):
    """Save shards, and an index that gives each tensor to the first shard that holds it."""
    weight_map = {}
    for file, tensors in files.items():
        save_file(tensors, folder / file)
        for name in tensors:
            weight_map.setdefault(name, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("family", "code", "is_taken"),
    [
        ("llama", "import transformers" + LOUDER, False),
        ("deepseek_v3", MAKERS_CODE, True),
        ("deepseek_v3", "import transformers" + LOUDER, False),
        ("deepseek_v3", "from transformers import {0}\n{0}.forward = print", False),
        ("deepseek_v3", "from .inner import {0}", False),
        ("llama", MAKERS_CODE, False),
        ("llama", "from .inner import {0}", False),
        ("llama", "import transformers\nclass {0}(transformers.{0}):\n    'A new name.'", True),
    ],
)
def test_code_that_keeps_transformers_class_name(family, code, is_taken, tiny, tmp_path):
    folder = shutil.copytree(tiny(family), tmp_path / "model")
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    (folder / "modeling_own.py").write_text(code.format(name))
    (folder / "inner.py").write_text("import transformers" + LOUDER.format(name))
    models.edit_config(folder, auto_map={"AutoModelForCausalLM": f"modeling_own.{name}"})
    if is_taken:
        assert opened(folder).class_name == name
    else:
        with pytest.raises(UserError, match=r"own model code, with what is in \w+\.py"):
            opened(folder)


@pytest.mark.parametrize(
    "auto_map",
    [{"AutoConfig": "own.LlamaConfig"}, {"AutoModelForCausalLM": "org/code--own.LlamaForCausalLM"}],
)
def test_code_for_the_config_or_in_another_repository_counts_too(auto_map, model):
    (model / "own.py").write_text("class LlamaConfig(Base):\n    rope_theta = 5")
    models.edit_config(model, auto_map=auto_map)
    with pytest.raises(UserError, match="own model code"):
        opened(model)


@pytest.mark.parametrize("file", ["mtp.safetensors", "draft.safetensors"])
def test_a_draft_layer_outside_the_index_is_exported(file, model, tmp_path):
    models.edit_config(model, num_nextn_predict_layers=1)
    draft = {"model.layers.3.eh_proj.weight": torch.randn(64, 128)}
    save_file(draft, model / file)
    save_file({"v_head.weight": torch.ones(1, 64)}, model / "value_head.safetensors")
    save_file({"model.layers.0.mlp.up_proj.weight": torch.ones(1)}, model / "old.safetensors")
    distquant("convert", model, "--to", "hf", "--out", tmp_path / "out")
    got = load_file(tmp_path / "out/model.safetensors")
    want = load_file(model / "model.safetensors") | draft
    assert got.keys() == want.keys()
    assert all(torch.equal(got[name], want[name]) for name in want)


def test_a_draft_layer_is_fetched_from_the_hub(model, tmp_path, monkeypatch):
    save_file({"mtp.fc.weight": torch.ones(2, 2)}, model / "mtp.safetensors")
    with serve({"org/model": model_repository(model)}) as hub:
        point_at(hub.url, monkeypatch, tmp_path)
        assert list(opened("org/model").unused_tensors) == ["mtp.fc.weight"]


def test_of_a_tensor_in_two_shards_the_index_names_one(model):
    tensors = load_file(model / "model.safetensors")
    write_index(model, {"a.safetensors": tensors, "b.safetensors": {NORM: 2 * tensors[NORM]}})
    (model / "model.safetensors").unlink()
    assert torch.equal(opened(model).read(NORM), tensors[NORM])


def test_shards_beside_a_whole_file_must_be_the_same_model(model):
    tensors = load_file(model / "model.safetensors")
    write_index(model, {"a.safetensors": tensors})
    assert torch.equal(opened(model).read(NORM), tensors[NORM])
    write_index(model, {"a.safetensors": tensors | {NORM: 2 * tensors[NORM]}})
    with pytest.raises(UserError, match=f"holds two models, which differ in {NORM}"):
        opened(model)


def test_two_spellings_of_a_tensor_must_agree(model):
    models.edit_tensors(model, lambda tensors: tensors | {"norm.weight": 2 * tensors[NORM]})
    with pytest.raises(UserError, match="holds one tensor twice"):
        opened(model)


def test_a_config_that_names_other_weights_is_refused(model):
    shutil.copy(model / "model.safetensors", model / "tuned.safetensors")
    models.edit_config(model, transformers_weights="tuned.safetensors")
    with pytest.raises(UserError, match=r"its weights are in tuned.safetensors"):
        opened(model)


TEXT = {
    "vocab_size": models.VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
AUDIO = {"d_model": 32, "encoder_ffn_dim": 128, "encoder_layers": 1, "encoder_attention_heads": 2}


def audio_model(model_type):
    if model_type == "qwen2_5_omni":
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
        thinker = {"text_config": TEXT | {"rope_parameters": rope}, "vision_config": vision}
        fields = {"thinker_config": thinker | {"audio_config": AUDIO}, "enable_audio_output": False}
    elif model_type == "voxtral":
        audio = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
        fields = {"text_config": dict(TEXT), "audio_config": audio | {"num_attention_heads": 2}}
    else:
        fields = {"text_config": dict(TEXT), "audio_config": dict(AUDIO)}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    return transformers.AutoModelForMultimodalLM.from_config(config)


@pytest.mark.parametrize("model_type", ["voxtral", "qwen2_audio", "qwen2_5_omni"])
def test_an_audio_tower_is_carried_over_in_float(model_type, data, tmp_path):
    folder = tmp_path / "model"
    model = audio_model(model_type)
    model.save_pretrained(folder)
    if model_type == "qwen2_5_omni":
        with pytest.raises(UserError, match=r"generates audio.*Load its `thinker`"):
            opened(folder)
        model.thinker.save_pretrained(folder)
    models.tokenizer().save_pretrained(folder)
    distquant("quantize", folder, "--out", tmp_path / "run", "--recipe", "fp8", *data)
    export = tmp_path / "run/exports/hf-fp8"
    before = load_file(folder / "model.safetensors")
    after = load_file(export / "model.safetensors")
    tower = [name for name in before if "audio_tower" in name]
    assert tower
    assert all(torch.equal(after[name], before[name]) for name in tower)

    want = models.load(folder)(input_ids=models.some_tokens()).logits
    got = models.load(export)(input_ids=models.some_tokens()).logits
    assert 0 < relative_error(got, want) < 0.1
