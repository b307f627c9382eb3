"""The way that weights take to a GPU. Without one, it ends in ordinary memory."""

import pytest
import torch

from headrace.core.errors import LaunchError
from headrace.kernels.reference import Ops
from headrace.models import formats, loading, stored
from headrace.parallel import Mesh
from tests.models.driver import CPU, load
from tests.quantization.writers import convert, fp8
from tests.tiny import tiny_checkpoint

DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU


def plain(size):
    return torch.empty(size, dtype=torch.uint8)


def held(weight):
    first, count = weight.first_row, len(weight.axes[0].own)
    if isinstance(weight.target, torch.Tensor):
        return weight.target[first : first + count].cpu()
    return weight.target.read(first, count).cpu()


@pytest.mark.parametrize(
    ("family", "quantized"), [("gpt2", False), ("gpt_oss", False), ("llama", True)]
)
def test_copied_chunks_give_the_weights_of_mapped_ones(tmp_path, monkeypatch, family, quantized):
    folder, mesh, sizes = tiny_checkpoint(tmp_path / "source", family), Mesh(2, 1, 1), []
    if quantized:
        folder, _ = convert(folder, tmp_path, fp8(), {"quant_method": "fp8"})
    expected = load(folder, mesh=mesh).weights

    def counting(allocate):
        return formats.reading_into(lambda size: sizes.append(size) or (allocate or plain)(size))

    monkeypatch.setattr(loading, "reading_into", counting)
    monkeypatch.setattr(stored, "CHUNK_ELEMENTS", 5000)
    monkeypatch.setattr(formats, "_LEAST_COPIED_BYTES", 1)
    actual = load(folder, mesh=mesh, ops=Ops(DEVICE, torch.float32)).weights
    assert len(sizes) > len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert not ours.elements or torch.equal(held(ours), held(theirs)), ours.name


def test_a_file_that_shrinks_while_it_is_read_is_named(tmp_path):
    path = tiny_checkpoint(tmp_path) / "model.safetensors"
    file = formats.open_tensors(path)
    path.write_bytes(path.read_bytes()[:10000])
    with formats.reading_into(plain), pytest.raises(LaunchError, match="ends within lm_head"):
        file.read("lm_head.weight", (slice(None),))
