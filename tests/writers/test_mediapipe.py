"""The mediapipe target's plans, refusals, chat formats and readers."""

import json
import shutil
import sys
import zipfile
from collections import defaultdict

import jinja2
import pytest
import torch
from helpers import digests, distquant, refusal, stored_result
from litert_lm_builder import peek_litertlm_file
from mediapipe_tools import PIECES, TEMPLATES, export, save_sentencepiece_model, turns
from transformers import AutoTokenizer

from distquant.config import LayoutOptions, NumberOptions
from distquant.errors import UserError
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.writers import mediapipe
from distquant.writers.mediapipe.bundles import graph_offsets
from distquant.writers.mediapipe.chat import derive_chat
from distquant.writers.mediapipe.text import read_text_format
from distquant.writers.request import plan_export

W4 = ("--recipe", "w4", "--group-size", 32, "--smooth", "none", "--rounding", "nearest")


@pytest.fixture(scope="module")
def sentencepiece_model(tmp_path_factory):
    return save_sentencepiece_model(tmp_path_factory.mktemp("pieces"), TEMPLATES["markers"])


@pytest.fixture(scope="module")
def bundles(sentencepiece_model, tmp_path_factory):
    """The folder of a `w4` export that has both bundles."""
    return export(sentencepiece_model, tmp_path_factory.mktemp("run"), *W4).parent


def source_in(folder):
    return open_source(locate(str(folder)))


def edited_copy(folder, copy, file, **keys):
    """Copy a model's folder, set these keys in one of its JSON files, and return the copy."""
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    content = json.loads((copy / file).read_text())
    (copy / file).write_text(json.dumps(content | keys))
    return copy


def short_name(layer_format):
    """Return a name such as `w4a8`, from the bits of a layer's weights and inputs."""
    if not layer_format.weight:
        return "float"
    weights = f"w{layer_format.weight.codes.bits}"
    return f"{weights}a8" if layer_format.input else weights


@pytest.mark.parametrize(
    ("recipe", "bits", "expected"),
    [
        ("int8", {}, "w8a8 w8a8 w8a8"),
        ("w8", {}, "w8 w8 w8"),
        ("w4", {}, "w4a8 w4a8 w8a8"),
        ("float", {}, "float float float"),
        ("w4", {"attention_bits": 8, "embedding_bits": 4}, "w8a8 w4a8 w4a8"),
        ("w8", {"feed_forward_bits": 4}, "w8 w4a8 w8"),
        ("float", {"embedding_bits": 8}, "float float w8"),
    ],
)
def test_the_plan_says_what_the_runtime_computes(recipe, bits, expected, tiny):
    numbers = NumberOptions(group_size=32)
    source = source_in(tiny())
    plan = plan_export(f"mediapipe:{recipe}", numbers, LayoutOptions(**bits), source).plan
    formats = [short_name(layer) for layer in (plan.attention, plan.feed_forward, plan.head)]
    assert " ".join(formats) == expected
    assert plan.embedding == plan.head.weight


PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 500.0}


@pytest.mark.parametrize(
    ("name", "config", "flags", "message"),
    [
        ("gpt2", {}, "", "llama, mistral, qwen2, qwen3"),
        ("falcon-rw", {}, "", "use mediapipe-bins"),
        ("llama", {}, "--recipe fp8", "int8, w8, w4, float"),
        ("llama", {}, "--kv-cache int8", "Leave out --kv-cache"),
        ("llama", {}, "--recipe w4 --group-size 16", "Use --group-size 32"),
        ("llama", {}, "--recipe w4", "Use a divisor of 32"),
        ("llama", {}, "--context-length 512", "Use 256 or less"),
        ("llama", {}, "--context-length 251", "Use --context-length 250"),
        ("llama", {"hidden_act": "gelu"}, "", "SiLU"),
        ("llama", {"rope_parameters": PROPORTIONAL}, "", "rope scaling `proportional`"),
        ("gemma3_text", {"hidden_activation": "relu"}, "", "this model's is relu"),
        ("opt", {}, "", "no graph for `opt`"),
        ("bloom", {}, "", "no graph for `bloom`"),
        ("mixtral", {}, "", "no graph for `mixtral`"),
        ("qwen3_moe", {}, "", "no graph for `qwen3_moe`"),
    ],
)
def test_refusals(name, config, flags, message, tiny, tmp_path):
    model = edited_copy(tiny(name), tmp_path / "model", "config.json", **config)
    command = ("quantize", model, "--out", tmp_path / "run", "--export", "mediapipe")
    assert message in refusal(*command, *flags.split())


def test_widths_that_no_group_divides_are_refused(tiny, tmp_path):
    model = tiny("llama", intermediate_size=48)
    command = ("quantize", model, "--out", tmp_path, "--export", "mediapipe")
    assert "Use 8 bits" in refusal(*command, "--feed-forward-bits", 4)


def test_float_layers_and_fixed_groups(tiny, data, tmp_path):
    flags = ("--export", "mediapipe:w8", "--feed-forward-bits", 4, "--keep-float", "1.mlp.up_proj")
    output = distquant("quantize", tiny(), "--out", tmp_path, *data, *flags)
    assert "4-bit layers are in groups of 32" in output.out
    (folder,) = (tmp_path / "exports").iterdir()
    types = {entry.name: entry.dtype for entry in mediapipe.contents(folder)}
    layer_types = [types[f"blocks.1.{role}.weight"] for role in ("o", "gate", "up", "down")]
    assert layer_types == ["int8", "float32", "float32", "int4"]


def test_a_missing_extra_is_named(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    message = refusal("quantize", tiny(), "--out", tmp_path, "--export", "mediapipe")
    assert "distquant[mediapipe]" in message


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", None, "tokenizer.json beside"),
        ("chat_template.jinja", "{{ messages[-1].content }}", "drops, repeats or rewrites"),
        ("chat_template.jinja", "{% for %}", "Put a plain one"),
    ],
)
def test_unusable_tokenizers_are_refused(file, content, message, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    if content is None:
        (model / file).unlink()
    else:
        (model / file).write_text(content)
    assert message in refusal("quantize", model, "--out", tmp_path / "run", "--export", "mediapipe")


@pytest.mark.parametrize("name", TEMPLATES)
def test_our_template_renders_what_the_tokenizers_does(name, sentencepiece_model):
    tokenizer = AutoTokenizer.from_pretrained(sentencepiece_model)
    tokenizer.chat_template = TEMPLATES[name]
    ours = jinja2.Template(derive_chat(tokenizer, "<s>").jinja())
    untidy = turns(" a\n", "b ", "c", "\nd", "e ", system="s\n")
    for messages in (turns("a"), turns("a", "b", "c"), untidy):
        # The runtime may pass a message's content as a list of parts.
        parts = [
            {**message, "content": [{"type": "text", "text": message["content"]}]}
            for message in messages
        ]
        expected = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        for spelling in (messages, parts):
            assert "<s>" + ours.render(messages=spelling, add_generation_prompt=True) == expected


@pytest.mark.parametrize(
    ("last", "tools", "message"),
    [
        ({"role": "tool", "content": "21"}, None, "the role tool"),
        ({"role": "developer", "content": "Be kind."}, None, "the role developer"),
        ({"role": "assistant", "content": "", "tool_calls": [{}]}, None, "tool calls"),
        ({"role": "user", "content": [{"type": "image"}]}, None, "only text"),
        ({"role": "user", "content": "c"}, [{"name": "weather"}], "for tools"),
    ],
)
def test_our_template_raises_on_what_it_cannot_render(last, tools, message, sentencepiece_model):
    tokenizer = AutoTokenizer.from_pretrained(sentencepiece_model)
    ours = derive_chat(tokenizer, "<s>").jinja()
    with pytest.raises(jinja2.TemplateError, match=message):
        tokenizer.apply_chat_template([*turns("a", "b"), last], tools, chat_template=ours)


def test_a_turn_never_ends_inside_a_marker(sentencepiece_model):
    tokenizer = AutoTokenizer.from_pretrained(sentencepiece_model)
    tokenizer.chat_template = TEMPLATES["closing"]
    chat = derive_chat(tokenizer, "<s>")
    assert (chat.user_suffix, chat.answer_prefix) == ("<|end|>\n", "<|turn|>assistant\n")


def test_a_template_with_a_date_and_no_system_role(sentencepiece_model):
    tokenizer = AutoTokenizer.from_pretrained(sentencepiece_model)
    tokenizer.chat_template = (
        "{{ strftime_now('%d %b %Y') }}: {% for m in messages %}{% if m.role == 'system' %}"
        "{{ raise_exception('no system role') }}{% endif %}{{ m.content }}</s>{% endfor %}"
    )
    ours = jinja2.Template(derive_chat(tokenizer, "").jinja())
    assert ours.render(messages=turns("a", system="s")) == "26 Jul 2024: s\n\na</s>"


def test_start_and_stop_tokens(sentencepiece_model, tiny, tmp_path):
    model = edited_copy(
        sentencepiece_model, tmp_path, "generation_config.json", eos_token_id=[7, 9]
    )
    text = read_text_format(source_in(model))
    assert (text.start, text.stops) == (1, [2, 7, 9, PIECES + 1])
    text = read_text_format(source_in(tiny()))
    assert (text.start, text.stops, text.chat) == (None, [0], None)


def test_a_vision_model_gives_its_language_model_and_says_so(tiny, tmp_path):
    output = distquant("quantize", tiny("gemma3"), "--out", tmp_path, "--export", "mediapipe:w8")
    assert "language model only" in output.out
    distquant("verify", tmp_path / "exports/mediapipe-w8")


def test_a_tiktoken_file_is_not_taken_for_sentencepiece(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "tokenizer.model").write_text("IQ== 0\nIg== 1\nIw== 2\n")
    assert not export(model, tmp_path / "run", *W4).with_suffix(".task").exists()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama-biased-tied", (*W4, "--attention-bits", 8, "--embedding-bits", 4)),
        ("qwen3", ("--recipe", "float", "--feed-forward-bits", 8, "--embedding-bits", 8)),
    ],
)
def test_every_parameter_reads_back_exactly(name, flags, tiny, tmp_path, monkeypatch):
    for module in ("distquant.store.result", "distquant.writers.common"):
        monkeypatch.setattr(f"{module}.CHUNK_VALUES", 100 * 64)
    folder = export(tiny(name), tmp_path, *flags).parent
    result = stored_result(tmp_path)
    read = mediapipe.read_back(folder, result.shapes(), LayoutOptions())
    for block in range(3):
        torch.testing.assert_close(dict(read(block)), result.block(block).floats(), rtol=0, atol=0)

    outer_chunks = defaultdict(list)
    for key, rows in read(None):
        outer_chunks[key].append(rows)
    outer = {key: torch.cat(chunks) for key, chunks in outer_chunks.items()}
    expected = {"final_norm.weight": result.source.outer("final_norm.weight")}
    for role in ("embedding", "head"):
        expected[f"{role}.weight"] = torch.cat([chunk.floats() for chunk in result.table(role)])
    torch.testing.assert_close(outer, expected, rtol=0, atol=0)
    listed = {entry.name for entry in mediapipe.contents(folder)}
    assert ("head.weight" in listed) != result.source.tied


def test_contents_lists_both_bundles(bundles):
    listed = {(entry.file, entry.name): entry for entry in mediapipe.contents(bundles)}
    for file in ("model.litertlm", "model.task"):
        up = listed[file, "blocks.2.up.weight"]
        table = listed[file, "embedding.weight"]
        assert (up.dtype, up.shape, up.size) == ("int4", (160, 64), 160 * 32)
        assert listed[file, "blocks.2.up.weight.scales"].shape == (160, 2)
        assert table.dtype == "int8" and 0 < table.scales[0] < table.scales[1]


def test_other_readers_find_the_same_aligned_graph(bundles, tmp_path):
    with (tmp_path / "listing").open("w") as listing:
        peek_litertlm_file(str(bundles / "model.litertlm"), str(tmp_path), listing)
    (graph,) = tmp_path.glob("*.tflite")
    with zipfile.ZipFile(bundles / "model.task") as archive:
        assert archive.read("TF_LITE_PREFILL_DECODE") == graph.read_bytes()
    assert graph_offsets(bundles / "model.task")[0] % 64 == 0


def test_the_same_bytes_every_time(sentencepiece_model, bundles, tmp_path):
    assert digests(export(sentencepiece_model, tmp_path, *W4).parent) == digests(bundles)


@pytest.mark.parametrize("file", ["model.litertlm", "model.task"])
@pytest.mark.parametrize("kept_bytes", [0, 40, 20000, -200])
def test_a_truncated_bundle_is_reported(file, kept_bytes, bundles, tmp_path):
    folder = shutil.copytree(bundles, tmp_path / "copy")
    (folder / file).write_bytes((bundles / file).read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=f"{file} is missing, cut short or damaged"):
        mediapipe.contents(folder)
