"""The backward lap: its gradients, and `--rounding best` on it."""

import os
import shutil
import signal
from unittest.mock import patch

import models
import pytest
import torch
from helpers import digests, distquant, refusal, relative_error, simulated_logits, stored_result
from ring_case import warned_once_made

from distquant.engine import memory
from distquant.model import runner
from distquant.model.gradients import RandomSigns
from distquant.quant.batches import make_batches
from distquant.quant.fisher import Fisher
from distquant.store.run import Run, read_run

BEST = ("--rounding", "best")
BLOCKS = 7


def rings_taps(folder, out, data):
    """For each block, what `Fisher` is shown of each micro-batch."""
    seen = {}

    def observe(fisher, taps, tokens, original=Fisher.observe):
        seen.setdefault(fisher, []).append(taps)
        original(fisher, taps, tokens)

    flags = ("--recipe", "fp8-dynamic", *BEST, "--samples", 4, "--batch-size", 2, "--seq-len", 32)
    with patch.object(Fisher, "observe", observe):
        distquant("quantize", folder, "--out", out, *data, *flags)
    return list(seen.values())[::-1]


def autograds(folder, batch, number):
    """Every parameter's gradient, by transformers' pass over the whole model."""
    model = models.load(folder).requires_grad_(True)
    with torch.enable_grad():
        logits = model(batch.tokens_on("cpu"), use_cache=False).logits.flatten(0, 1)
        signs = RandomSigns(number, *logits.shape, logits.device)
        real = torch.arange(batch.tokens.shape[1]) < torch.tensor(batch.lengths)[:, None]
        logits.backward(signs.logit_gradients(logits.detach(), slice(None)) * real.view(-1, 1))
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "qwen3_moe-mixed", "phi3", "falcon-40b", "gemma2", "bloom", "opt-350m"),
        *("deepseek_v3", "gemma4", "llama4", "qwen3_5_moe", "nemotron_h", "glm_moe_dsa"),
        "deepseek_v4",
    ],
)
def test_the_rings_gradients_are_autograds_on_the_whole_model(name, tiny, data, tmp_path):
    taps = rings_taps(tiny(name), tmp_path, data)
    arch, rows = (
        stored_result(tmp_path).arch,
        [t["input_ids"][:32] for t in map(models.tokenizer(), models.TEXTS[:4])],
    )
    batch = make_batches(rows, 2)[1]
    assert batch.padded
    wanted, compared = autograds(tiny(name), batch, 1), 0
    for index, layout in enumerate(arch.layouts):
        prefix = f"{arch.family.blocks}.{index}."
        got = {
            f"{layout.linears[role].keys[expert]}.weight": gradients
            for role, own in taps[index][1].items()
            for tap in own
            for expert, gradients in zip(
                tap.routed.numbers if tap.routed else [0],
                (tap.gradients.mT @ tap.inputs).view(-1, *layout.linears[role].shape[-2:]),
                strict=True,
            )
        }
        for module, keys, linears in layout.stored_modules():
            parts = [got.get(f"{key}.weight") for key in keys]
            if not linears[0].experts:
                own = layout.by_module({f"{k}.weight": p for k, p in zip(keys, parts, strict=True)})
                want, found = wanted[f"{prefix}{module}.weight"], own[f"{module}.weight"]
            elif parts[0] is not None:
                want, found = experts_share(wanted, prefix, layout.form, module), parts[0]
            else:
                assert not experts_share(wanted, prefix, layout.form, module).any()
                continue
            assert relative_error(found, want) < 1e-3, (index, module)
            compared += 1
    assert compared >= sum(len(layout.modules) for layout in arch.layouts)


def experts_share(gradients, prefix, form, module):
    *_, expert, layer = module.split(".")
    ((parameter, layers),) = (each for each in form.parameters.items() if layer in each[1])
    stack = gradients[f"{prefix}{form.module}.{parameter}"][int(expert)]
    return (stack.T if form.transposed else stack).chunk(len(layers))[layers.index(layer)]


def test_the_square_of_the_random_change_is_twice_the_kl():
    logits, error = 3 * torch.randn(50), 0.01 * torch.randn(50)
    gradients = RandomSigns(0, 20_000, 50, "cpu").logit_gradients(
        logits.expand(20_000, -1), slice(None)
    )
    p, q = logits.double().log_softmax(0), (logits + error).double().log_softmax(0)
    kl = float((p.exp() * (p - q)).sum())
    assert float((gradients @ error).square().mean()) == pytest.approx(2 * kl, rel=0.05)


@pytest.mark.parametrize(
    ("name", "recipe"), [("llama", "nvfp4-weights"), ("mixtral", "mxfp4-weights")]
)
def test_best_is_closer_to_float_than_gptq(name, recipe, tiny, data, tmp_path):
    tokens, errors = models.some_tokens(256), []
    want = models.load(tiny(name))(tokens).logits.log_softmax(-1)
    for rounding in ("nearest", "gptq", "best"):
        flags = ("--recipe", recipe, "--rounding", rounding, "--samples", 100)
        distquant("quantize", tiny(name), "--out", tmp_path / rounding, *data, *flags)
        got = simulated_logits(stored_result(tmp_path / rounding), tokens).log_softmax(-1)
        errors.append(float((want.exp() * (want - got)).sum(-1).median()))
    assert errors[0] > errors[1] > errors[2], errors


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
    assert "Running forwards" not in jobs.run(*command(folder)).err  # calibration kept the inputs
    assert (
        not (folder / "backward").exists() and "backward" not in (folder / "run.json").read_text()
    )
    return folder


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def same(run, reference):
    return all(digests(run / part) == digests(reference / part) for part in ("results", "exports"))


@pytest.mark.slow
def test_three_workers_give_the_bytes_of_one_though_one_dies(
    jobs, warm, command, reference, tmp_path
):
    flags, before = ("--workers", 3, "--checkpoint-every", 0), r"os\.rmdir .*after-0004"
    with jobs.held(*command(tmp_path, *flags), before=before, **warm) as job:
        os.kill(job.workers[1][1], signal.SIGKILL)
        job.finish()
    assert job.err.count("Lost a worker") == 1 and same(tmp_path, reference)


@pytest.mark.slow
def test_large_inputs_are_kept_for_few_blocks(
    command, reference, tmp_path, monkeypatch, one_thread
):
    def commit(run, original=Run.commit):
        counts.append(len(list(tmp_path.glob("backward/after-*"))))
        original(run)

    counts = []
    monkeypatch.setattr(Run, "commit", commit)
    monkeypatch.setattr(memory, "KEPT_BYTES", 0)
    monkeypatch.setattr(runner, "RESIDENT_VALUES", 0)
    assert "Running forwards" in distquant(*command(tmp_path)).err
    assert 3 < max(counts) <= 5 and same(tmp_path, reference)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [None, "after-0000", "gradients-*"])
def test_a_stopped_lap_resumes(command, reference, tmp_path, damage, one_thread):
    with warned_once_made("results/.*/block-0004"):
        distquant(*command(tmp_path), status=75)
    assert len(list(tmp_path.glob("results/*/*"))) == 4
    assert sorted(path.name for path in (tmp_path / "backward").iterdir())[-2:] == [
        "after-0001",
        "gradients-0003",
    ]
    if damage:
        min(tmp_path.glob(f"backward/{damage}/*")).write_bytes(b"")
    err = distquant(*command(tmp_path)).err
    assert ("Resuming backwards at block 2" in err) == (damage != "gradients-*")
    assert ("Running forwards" in err) == bool(damage) and "Calibrating" not in err
    assert same(tmp_path, reference) and not (tmp_path / "backward").exists()


@pytest.mark.slow
def test_a_later_export_and_a_damaged_block_make_their_own_lap(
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
    assert all(bool(weight.scale.min() < 0) == signed for weight in weights)


def test_a_gradient_that_overflows_is_named(tiny, data, tmp_path):
    with patch.object(RandomSigns, "logit_gradients", lambda _, logits, rows: logits * torch.inf):
        err = distquant("quantize", tiny(), "--out", tmp_path, *data, *BEST, status=2).err
    assert "Block 2 has a non-finite gradient" in err


def test_it_needs_text(tiny, tmp_path):
    torch.save({}, maxima := tmp_path / "maxima.pt")
    flags = ("--out", tmp_path / "run", "--act-scales", maxima, *BEST)
    assert "needs text" in refusal("quantize", tiny(), *flags)
