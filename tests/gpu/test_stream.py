import contextlib

import pytest
import torch
from stream_support import Language, layers, read_by, saved, size_of, streamed

from tensorferry._disk.tensor import load, view_of
from tensorferry.torch._stream import gpu as streamed_gpu
from tensorferry.torch._stream import statistics


@pytest.mark.parametrize("host_memory", [0, 4 << 20, 64 << 20])
def test_weights_come_from_the_gpu_the_host_or_the_drive(
    tmp_path, device, side_stream, monkeypatch, host_memory
):
    monkeypatch.setattr(streamed_gpu, "spare_host_memory", lambda: host_memory)
    resident, path = saved(layers, tmp_path)
    model = streamed(layers, path, 1600 << 10, device=device)
    assert {parameter.device for parameter in model.parameters()} == {device}
    resident.to(device)

    def compare():
        x = torch.randn(3, 256).to(device)
        with torch.no_grad():
            torch.testing.assert_close(model(x).cpu(), resident(x).cpu())

    reads = [read_by(model, compare) for _ in range(4)]
    held = statistics(model)
    assert held["resident_bytes"] + held["window_bytes"] <= 1600 << 10
    assert held["host_bytes"] <= host_memory // 2
    assert bool(held["host_bytes"]) == (device.type == "cuda" and host_memory > 0)
    assert reads[-1] <= size_of(model) - held["resident_bytes"] - held["host_bytes"]


def test_rows_pieces_and_casts(tmp_path, device):
    resident, path = saved(Language, tmp_path, torch.bfloat16)
    model, tokens = streamed(Language, path, "1M", device=device), torch.tensor([[0, 4098, 7, 8]])
    with torch.no_grad():
        for _ in range(2):
            found = model(tokens.to(device)).cpu()
            torch.testing.assert_close(found, resident.float()(tokens), rtol=1e-3, atol=1e-3)


def test_a_buffer_is_not_reused_under_a_kernel_of_another_stream(tmp_path, device, copy_late):
    resident, path = saved(layers, tmp_path)
    model = streamed(layers, path, "1M", device=device)
    x, late = torch.randn(3, 256), torch.zeros(3, 256).to(device)
    on_device = x.to(device)
    with torch.no_grad():
        copy_late(late, on_device)
        first = model(late)
        with torch.cuda.stream(torch.cuda.Stream(device)) if late.is_cuda else torch.no_grad():
            second = model(on_device).cpu()
        for found in (first.cpu(), second):
            torch.testing.assert_close(found, resident(x), rtol=1e-3, atol=1e-3)


def test_a_weight_is_not_copied_while_another_stream_fills_it(tmp_path, device, copy_late):
    resident, path = saved(layers, tmp_path)
    bias = streamed(layers, path, "1M", device=device)[0][0].bias
    storage = view_of(bias).storage
    kept = storage.backing.supply._resident.values[storage.key.whole]
    values = kept.clone()
    copy_late(kept.zero_(), values)
    with torch.cuda.stream(torch.cuda.Stream(device)) if kept.is_cuda else torch.no_grad():
        assert torch.equal(load([bias])[0].cpu(), resident[0][0].bias)


def test_a_model_is_not_moved_to_a_gpu(tmp_path, device):
    resident, path = saved(layers, tmp_path)
    model, x = streamed(layers, path, "1M"), torch.randn(3, 256)
    refusal = pytest.raises(RuntimeError, match="give device='cuda:0' to stream")
    with refusal if device.type == "cuda" else contextlib.nullcontext():
        model.to(device)
    assert statistics(model) and torch.equal(model(x), resident(x))
