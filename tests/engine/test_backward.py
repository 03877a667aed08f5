"""The backward pass: its gradients, and `--rounding best` on it."""

import os
import shutil
import signal
from unittest.mock import patch

import models
import pytest
import ring_case
import torch
from helpers import digests, distquant, refusal, relative_error, simulated_logits, stored_result

from distquant.engine import memory
from distquant.model import runner
from distquant.model.gradients import RandomSigns
from distquant.quant.batches import make_batches
from distquant.quant.fisher import Fisher
from distquant.store.run import Run, read_run

BEST = ("--rounding", "best")
BLOCKS = 7


def taps_on_the_ring(model, out, data):
    """Return, for each block, the taps that `Fisher` is shown of each micro-batch."""
    taps_by_observer = {}

    def observe(fisher, taps, tokens, original=Fisher.observe):
        taps_by_observer.setdefault(fisher, []).append(taps)
        original(fisher, taps, tokens)

    flags = ("--recipe", "fp8-dynamic", *BEST, "--samples", 4, "--batch-size", 2, "--seq-len", 32)
    with patch.object(Fisher, "observe", observe):
        distquant("quantize", model, "--out", out, *data, *flags)
    return list(reversed(taps_by_observer.values()))  # The last block was observed first.


def gradients_by_autograd(folder, batch, number):
    """Return every parameter's gradient, from transformers' pass over the whole model."""
    model = models.load(folder).requires_grad_(True)
    with torch.enable_grad():
        logits = model(batch.tokens_on("cpu"), use_cache=False).logits.flatten(0, 1)
        signs = RandomSigns(number, *logits.shape, logits.device)
        is_text = torch.arange(batch.tokens.shape[1]) < torch.tensor(batch.lengths)[:, None]
        logits.backward(signs.logit_gradients(logits.detach(), slice(None)) * is_text.view(-1, 1))
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def gradients_from_taps(taps, layout):
    """Return the gradient of each matrix that a block's taps cover, by its stored name."""
    gradients = {}
    for role, layer_taps in taps.items():
        linear = layout.linears[role]
        for tap in layer_taps:
            experts = tap.routed.numbers if tap.routed else [0]
            matrices = (tap.gradients.mT @ tap.inputs).view(-1, *linear.shape[-2:])
            for expert, matrix in zip(experts, matrices, strict=True):
                gradients[f"{linear.keys[expert]}.weight"] = matrix
    return gradients


def gradient_of_expert(gradients, prefix, form, module):
    """Cut one expert's layer out of the gradient of transformers' stacked parameter."""
    *_, expert, layer = module.split(".")
    (parameter,) = [name for name, layers in form.parameters.items() if layer in layers]
    fused_layers = form.parameters[parameter]
    fused = gradients[f"{prefix}{form.module}.{parameter}"][int(expert)]
    if form.transposed:
        fused = fused.T
    return fused.chunk(len(fused_layers))[fused_layers.index(layer)]


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "qwen3_moe-mixed", "phi3", "falcon-40b", "gemma2", "bloom", "opt-350m"),
        *("deepseek_v3", "gemma4", "llama4", "qwen3_5_moe", "nemotron_h", "glm_moe_dsa"),
        "deepseek_v4",
    ],
)
def test_the_rings_gradients_are_autograds_on_the_whole_model(name, tiny, data, tmp_path):
    taps = taps_on_the_ring(tiny(name), tmp_path, data)
    arch = stored_result(tmp_path).arch
    tokenize = models.tokenizer()
    rows = [tokenize(text)["input_ids"][:32] for text in models.TEXTS[:4]]
    batch_number = 1
    batch = make_batches(rows, 2)[batch_number]
    assert batch.padded
    autograds = gradients_by_autograd(tiny(name), batch, batch_number)

    compared = 0
    for index, layout in enumerate(arch.layouts):
        prefix = f"{arch.family.blocks}.{index}."
        ours = gradients_from_taps(taps[index][batch_number], layout)
        for module, keys, linears in layout.stored_modules():
            parts = {f"{key}.weight": ours.get(f"{key}.weight") for key in keys}
            if linears[0].experts:
                expected = gradient_of_expert(autograds, prefix, layout.form, module)
                actual = parts[f"{keys[0]}.weight"]
                if actual is None:  # No token was routed to this expert.
                    assert not expected.any()
                    continue
            else:
                expected = autograds[f"{prefix}{module}.weight"]
                actual = layout.by_module(parts)[f"{module}.weight"]
            assert relative_error(actual, expected) < 1e-3, (index, module)
            compared += 1
    assert compared >= sum(len(layout.modules) for layout in arch.layouts)


def test_the_square_of_the_random_change_is_twice_the_kl():
    logits = 3 * torch.randn(50)
    error = 0.01 * torch.randn(50)
    signs = RandomSigns(0, 20_000, 50, "cpu")
    gradients = signs.logit_gradients(logits.expand(20_000, -1), slice(None))
    p = logits.double().log_softmax(0)
    q = (logits + error).double().log_softmax(0)
    kl = float((p.exp() * (p - q)).sum())
    assert float((gradients @ error).square().mean()) == pytest.approx(2 * kl, rel=0.05)


@pytest.mark.parametrize(
    ("name", "recipe"), [("llama", "nvfp4-weights"), ("mixtral", "mxfp4-weights")]
)
def test_best_is_closer_to_float_than_gptq(name, recipe, tiny, data, tmp_path):
    tokens = models.some_tokens(256)
    exact = models.load(tiny(name))(tokens).logits.log_softmax(-1)

    def median_kl(rounding):
        flags = ("--recipe", recipe, "--rounding", rounding, "--samples", 100)
        distquant("quantize", tiny(name), "--out", tmp_path / rounding, *data, *flags)
        quantized = simulated_logits(stored_result(tmp_path / rounding), tokens).log_softmax(-1)
        return float((exact.exp() * (exact - quantized)).sum(-1).median())

    assert median_kl("nearest") > median_kl("gptq") > median_kl("best")


@pytest.fixture(scope="module")
def command(tiny, data):
    model = tiny(
        "qwen3_moe-mixed", num_hidden_layers=BLOCKS, intermediate_size=64, moe_intermediate_size=32
    )
    flags = ("--recipe", "w4", "--group-size", 32, *BEST, "--batch-size", 4)
    return lambda out, *more: ("quantize", model, "--out", out, *data, *flags, *more)


@pytest.fixture(scope="module")
def reference(jobs, command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("best")
    # Calibration has kept the blocks' inputs, so the backward pass needs no forward one.
    assert "Running forwards" not in jobs.run(*command(folder)).err
    assert not (folder / "backward").exists()
    assert "backward" not in (folder / "run.json").read_text()
    return folder


@pytest.fixture
def one_thread():
    with ring_case.one_thread():
        yield


def assert_same_bytes(run, reference):
    for part in ("results", "exports"):
        assert digests(run / part) == digests(reference / part)


@pytest.mark.slow
def test_three_workers_give_the_bytes_of_one_though_one_dies(
    jobs, warm, command, reference, tmp_path
):
    flags = ("--workers", 3, "--checkpoint-every", 0)
    before = r"os\.rmdir .*after-0004"
    with jobs.held(*command(tmp_path, *flags), before=before, **warm) as job:
        _, second_pid, _ = job.workers[1]
        os.kill(second_pid, signal.SIGKILL)
        job.finish()
    assert job.err.count("Lost a worker") == 1
    assert_same_bytes(tmp_path, reference)


@pytest.mark.slow
def test_large_inputs_are_kept_for_few_blocks(
    command, reference, tmp_path, monkeypatch, one_thread
):
    inputs_on_disk = []

    def commit(run, original=Run.commit):
        inputs_on_disk.append(len(list(tmp_path.glob("backward/after-*"))))
        original(run)

    monkeypatch.setattr(Run, "commit", commit)
    monkeypatch.setattr(memory, "KEPT_BYTES", 0)
    monkeypatch.setattr(runner, "RESIDENT_VALUES", 0)
    assert "Running forwards" in distquant(*command(tmp_path)).err
    assert 3 < max(inputs_on_disk) <= 5
    assert_same_bytes(tmp_path, reference)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [None, "after-0000", "gradients-*"])
def test_a_stopped_backward_pass_resumes(command, reference, tmp_path, damage, one_thread):
    with ring_case.warned_once_made("results/.*/block-0004"):
        distquant(*command(tmp_path), status=75)
    assert len(list(tmp_path.glob("results/*/*"))) == 4
    snapshots = sorted(path.name for path in (tmp_path / "backward").iterdir())
    assert snapshots[-2:] == ["after-0001", "gradients-0003"]
    if damage:
        min(tmp_path.glob(f"backward/{damage}/*")).write_bytes(b"")
    err = distquant(*command(tmp_path)).err
    assert ("Resuming backwards at block 2" in err) == (damage != "gradients-*")
    assert ("Running forwards" in err) == bool(damage)
    assert "Calibrating" not in err
    assert_same_bytes(tmp_path, reference)
    assert not (tmp_path / "backward").exists()


@pytest.mark.slow
def test_a_later_export_and_a_damaged_block_get_their_own_backward_pass(
    command, reference, tmp_path, one_thread
):
    distquant(*command(tmp_path, "--rounding", "nearest"))
    shutil.rmtree(tmp_path / "exports")
    assert "Calibrating" not in distquant("export", tmp_path, *BEST).err
    assert digests(tmp_path / "exports") == digests(reference / "exports")
    (name,) = read_run(reference).results
    (tmp_path / f"results/{name}/block-0005.safetensors").write_bytes(b"")
    assert "Rounding: 3/3" in distquant("export", tmp_path, *BEST).err
    assert digests(tmp_path / "results" / name) == digests(reference / "results" / name)


@pytest.mark.parametrize(
    ("flags", "signed"),
    [((), True), (("--scales", "positive"), False), (("--export", "mediapipe:w4"), False)],
)
def test_scales_are_signed_only_where_the_consumer_reads_them(flags, signed, tiny, data, tmp_path):
    recipe = ("--recipe", "w4", "--group-size", 32, *BEST)
    distquant("quantize", tiny(num_hidden_layers=1), "--out", tmp_path, *data, *recipe, *flags)
    weights = stored_result(tmp_path).block(0).weights.values()
    assert {bool(weight.scale.min() < 0) for weight in weights} == {signed}


def test_a_gradient_that_overflows_is_named(tiny, data, tmp_path):
    with patch.object(RandomSigns, "logit_gradients", lambda _, logits, rows: logits * torch.inf):
        err = distquant("quantize", tiny(), "--out", tmp_path, *data, *BEST, status=2).err
    assert "Block 2 has a non-finite gradient" in err


def test_best_rounding_needs_text(tiny, tmp_path):
    maxima = tmp_path / "maxima.pt"
    torch.save({}, maxima)
    flags = ("--out", tmp_path / "run", "--act-scales", maxima, *BEST)
    assert "needs text" in refusal("quantize", tiny(), *flags)
