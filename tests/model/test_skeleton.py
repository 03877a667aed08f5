"""Looking at a model of real size must suit a login node."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distquant.errors import UserError
from distquant.model import skeleton
from distquant.model.formats.hub import locate
from distquant.model.opening import open_source
from distquant.model.tracing.thin import make_thin


class Allocations(TorchDispatchMode):
    """Records the size in bytes of each real tensor that is made, even if it is freed at once."""

    def __init__(self):
        super().__init__()
        self.sizes = [0]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not (result.is_meta or function.is_view):
            self.sizes.append(result.nbytes)
        return result


def test_a_skeleton_allocates_none_of_its_weights():
    config = {"model_type": "qwen2", "hidden_size": 8192, "num_hidden_layers": 4}
    with Allocations() as allocations:
        skeleton.build_skeleton(config | {"num_attention_heads": 64, "num_key_value_heads": 8})
    assert sum(allocations.sizes) < 1e6


@torch.no_grad()
def test_tracing_runs_granites_mamba_layers_in_small_chunks():
    config = {"model_type": "granitemoehybrid", "hidden_size": 1024, "num_local_experts": 0}
    config.update(num_hidden_layers=1, layer_types=["mamba"], vocab_size=64)
    model = make_thin(skeleton.build_skeleton(config))
    with Allocations() as allocations:
        model(input_ids=torch.zeros(2, 9, dtype=torch.long), use_cache=False)
    assert max(allocations.sizes) < 1e8


@pytest.mark.parametrize("place", ["skeleton.init_empty_weights", "tracing.Proof"])
def test_a_lack_of_memory_is_not_blamed_on_the_model(place, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "olmo2", "hidden_size": 96}))
    monkeypatch.setattr(f"distquant.model.{place}", lambda *_: torch.empty(1 << 55))
    with pytest.raises(UserError, match=r"^This process ran out of memory"):
        open_source(locate(str(tmp_path)), weights=False)
