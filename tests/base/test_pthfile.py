"""The streaming `.pth` writer, checked by `torch.load`."""

import zipfile

import pytest
import torch

from distquant.base.pthfile import write_pth
from distquant.base.tensorfile import DTYPE_NAMES, as_bytes


def announce(tensors):
    return [(name, tensor.to("meta")) for name, tensor in tensors]


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_every_type_and_shape(tmp_path, mmap):
    values = torch.arange(15.0).view(5, 3)
    whole = {str(dtype): values.to(dtype) for dtype in DTYPE_NAMES}
    whole["scalar"] = torch.tensor(2.5)
    whole["empty"] = torch.zeros(0, 3)
    whole["columns"] = values[:, 1:]
    chunks = [("chunked", rows) for rows in values.split(2)]
    tensors = [*whole.items(), *chunks]
    write_pth(tmp_path / "a.pth", announce(tensors), tensors)

    loaded = torch.load(tmp_path / "a.pth", weights_only=True, mmap=mmap)
    whole["chunked"] = values
    assert list(loaded) == list(whole)
    for name, tensor in whole.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert as_bytes(loaded[name]).tobytes() == as_bytes(tensor).tobytes()
        assert loaded[name].data_ptr() % 64 == 0
    with zipfile.ZipFile(tmp_path / "a.pth") as archive:
        assert archive.testzip() is None


def test_bytes_do_not_depend_on_the_name(tmp_path):
    tensors = [("a", torch.ones(3)), ("b", torch.zeros(2, 2))]
    for name in ("a.pth", "another.tmp"):
        write_pth(tmp_path / name, announce(tensors), tensors)
    assert (tmp_path / "a.pth").read_bytes() == (tmp_path / "another.tmp").read_bytes()


def test_build_may_wrap_view_and_add_tensors(tmp_path):
    weight = torch.arange(6.0).view(2, 3)

    def build(placeholders):
        placeholder = placeholders["weight"]
        return [torch.nn.Parameter(placeholder), placeholder.T, torch.tensor([7, 8])]

    write_pth(tmp_path / "a.pth", announce([("weight", weight)]), [("weight", weight)], build)
    parameter, view, added = torch.load(tmp_path / "a.pth", weights_only=True)
    assert isinstance(parameter, torch.nn.Parameter) and torch.equal(parameter, weight)
    assert torch.equal(view, weight.T) and added.tolist() == [7, 8]


@pytest.mark.parametrize(
    ("tensors", "build", "message"),
    [
        ([], dict, "announced size"),
        ([("a", torch.ones(1, 2))], dict, "announced size"),
        ([("a", torch.ones(2, 2).half())], dict, "announced type"),
        ([("b", torch.ones(2, 2))], dict, "not announced"),
        (
            [("a", torch.ones(2, 2))],
            lambda placeholders: placeholders["a"].clone(),
            "copied or left out",
        ),
    ],
)
def test_tensors_must_be_as_announced(tmp_path, tensors, build, message):
    with pytest.raises(ValueError, match=message):
        write_pth(tmp_path / "a.pth", announce([("a", torch.ones(2, 2))]), tensors, build)
