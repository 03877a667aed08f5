"""The Python interface takes a model that is already loaded, and leaves it as it was."""

import copy
import json

import models
import peft
import pytest
import torch
from helpers import digests
from helpers import distquant as command
from transformers import AutoTokenizer

import distquant

SMALL = {"data": models.TEXTS, "samples": 8, "seq_len": 64}
SCORED = {"data": models.TEXTS[100:], "samples": 2, "seq_len": 48}


@pytest.fixture
def loaded(tiny):
    """The arguments that give a tiny model as objects."""
    return {"model": models.load(tiny()), "tokenizer": AutoTokenizer.from_pretrained(tiny())}


def weights_digest(export):
    return digests(export)["model.safetensors"]


def state(model):
    """Return all of a model that saving it might change."""
    tensors = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    trained = [parameter.requires_grad for parameter in model.parameters()]
    return copy.deepcopy([tensors, trained, vars(model.config), repr(model)])


def test_a_loaded_model_gives_what_its_folder_gives_and_is_found_again(loaded, tiny, tmp_path):
    loaded["model"].config.architectures = None  # `save_pretrained` would set this.
    before = state(loaded["model"])
    output = distquant.quantize(**loaded, out=tmp_path / "run", recipe="int8", **SMALL)
    from_folder = distquant.quantize(tiny(), out=tmp_path / "folder", recipe="int8", **SMALL)
    assert weights_digest(output.exports[0]) == weights_digest(from_folder.exports[0])
    assert state(loaded["model"]) == before

    command("export", output.run, "--to", "hf:w8")
    loaded["tokenizer"]("A call leaves these on.", truncation=True, max_length=3)
    again = distquant.quantize(**loaded, out=tmp_path / "run", recipe="int8", **SMALL)
    assert "Kept" in again.summary and len(list(tmp_path.glob("distquant-models/*"))) == 1


def test_a_model_that_has_changed_spoils_no_earlier_run(loaded, tmp_path):
    first = distquant.quantize(**loaded, out=tmp_path / "run", recipe="w8")
    loaded["model"].model.layers[1].mlp.up_proj.weight[3, 3] += 1
    with pytest.raises(distquant.UserError, match="holds work on"):
        distquant.quantize(**loaded, out=tmp_path / "run", recipe="w8")
    second = distquant.quantize(**loaded, out=tmp_path / "second", recipe="w8")
    assert weights_digest(first.exports[0]) != weights_digest(second.exports[0])
    distquant.verify(first.run)


def test_sweep_choose_and_a_reference_take_one_too(loaded, tmp_path):
    job = SMALL | loaded | {"eval": SCORED, "rounding": "nearest"}
    (row,) = distquant.sweep(**job, recipe="w8", out=tmp_path / "sweep")
    choice = distquant.choose(**job, gpu="L4", among=["w8"], max_kl=1, out=tmp_path / "choice")
    assert choice.chosen.name == "w8" and choice.chosen.kl == pytest.approx(row["kl"], rel=0.01)
    (scores,) = distquant.evaluate(
        choice.exports[0], reference=loaded["model"], tokenizer=loaded["tokenizer"], **SCORED
    )
    assert scores.kl == pytest.approx(choice.scores[0].kl, rel=0.01)

    with pytest.raises(distquant.GateFailed) as failure:
        distquant.choose(**job, gpu="L4", among=["w8"], max_kl=1e-12, out=choice.run)
    assert failure.value.result.nearest.name == "w8" and not failure.value.result.exports


@pytest.mark.parametrize("adapter", ["default", "mine"])
def test_a_peft_model_is_merged_as_peft_merges_it(adapter, loaded, tmp_path):
    settings = peft.LoraConfig(
        target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    model = peft.get_peft_model(loaded["model"], settings, adapter_name=adapter)
    with torch.no_grad():
        model.get_base_model().lm_head.modules_to_save[adapter].weight *= 1.5
    before = [state(model), copy.deepcopy(model.peft_config)]
    job = loaded | {"model": model, "out": tmp_path / "run", "recipe": "float"}
    (export,) = distquant.quantize(**job).exports
    assert [state(model), model.peft_config] == before

    tokens = models.some_tokens()
    torch.testing.assert_close(models.load(export)(tokens).logits, model(tokens).logits)
    model.merge_adapter()
    with pytest.raises(distquant.UserError, match="not merged"):
        distquant.quantize(**job)


def test_a_mistake_a_dry_run_and_a_failed_save_leave_no_files(loaded, tiny, tmp_path, monkeypatch):
    job = loaded | SMALL | {"out": tmp_path / "run"}
    for mistake, message in [
        ({"sample": 3}, "Did you mean"),
        ({"tokenizer": None}, "needs its tokenizer"),
        ({"model": tiny()}, "goes only with"),
        ({"model": torch.nn.Linear(2, 2)}, "This is a Linear"),
        ({"config": {"model": loaded["model"]}}, "can't be a loaded"),
    ]:
        with pytest.raises(distquant.UserError, match=message):
            distquant.quantize(**job | mistake)
    assert "fp8" in distquant.quantize(**job, dry_run=True).summary
    assert not list(tmp_path.iterdir())

    def disk_full(model, folder, **_):
        (folder / "config.json").write_text(json.dumps({}))
        raise OSError("No space left on device")

    monkeypatch.setattr(type(loaded["model"]), "save_pretrained", disk_full)
    with pytest.raises(OSError, match="No space"):
        distquant.quantize(**job)
    assert not list(tmp_path.glob("*/*"))
