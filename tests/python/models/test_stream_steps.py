"""Nothing that a streamed model holds in memory outlives the step that changes it."""

import gc
from functools import partial

import pytest
from support import MIB, require

torch = require("torch")

from stream_support import layers, twins  # noqa: E402
from test_stream_training import EXACTLY, X, assert_same_weights  # noqa: E402

import tensorferry.torch as ft  # noqa: E402
from tensorferry._disk.heap import USUAL_SLACK, HeapTrimmer  # noqa: E402
from tensorferry.optim import AdamW  # noqa: E402
from tensorferry.torch._stream import recycling, widening  # noqa: E402
from tensorferry.torch._stream.large import LargeParameter  # noqa: E402
from tensorferry.torch._stream.recycling import Recycler  # noqa: E402


@pytest.mark.parametrize("casts", [(1, 1, 1), (1, 0, 0, 1)])
def test_a_cast_that_is_read_ahead_has_the_last_steps_values(tmp_path, casts):
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    for each in (model, resident):
        optimizer = AdamW(each.parameters(), lr=0.01, swap_dir=tmp_path, memory_limit="4M")
        for is_cast in casts:
            with torch.autocast("cpu", enabled=bool(is_cast)):
                loss = each(X).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, resident, **EXACTLY)


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    recycler = Recycler(most_idle=MIB)
    make = partial(recycler.empty, (300, 500), torch.float32)
    row = make()[0]
    address = row.data_ptr()
    assert make().data_ptr() != address
    del row
    assert make().data_ptr() == address


def test_the_memory_for_gradients_is_kept_until_a_save(tmp_path, monkeypatch):
    sizes, empty = [], recycling.empty
    monkeypatch.setattr(recycling, "empty", lambda size: sizes.append(size) or empty(size))
    _, model = twins(partial(layers, 6, 1024), tmp_path, 1, swap_dir=tmp_path)
    for _ in range(3):
        model(torch.ones(2, 1024)).sum().backward()
        model.zero_grad()
    assert sizes in ([4 * MIB], [4 * MIB] * 2)  # One may be made while another is written.
    sizes.clear()
    ft.save(model.state_dict(), tmp_path / "saved.pt")
    model(torch.ones(2, 1024)).sum().backward()
    assert sizes


def test_memory_that_is_a_little_too_large_is_used_again():
    recycler = Recycler(most_idle=16 * MIB)
    address = recycler.empty([6 * MIB], torch.uint8).data_ptr()
    assert recycler.empty([3 * MIB], torch.uint8).data_ptr() != address
    assert recycler.empty([4 * MIB], torch.uint8).data_ptr() == address


def test_gradients_that_a_hook_keeps_are_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(widening, "cpu_multiplies", lambda dtype: False)
    kept = [], []
    both = twins(partial(layers, 6, 768), tmp_path, 0.5, torch.bfloat16, swap_dir=tmp_path)
    for model, gradients in zip(both, kept, strict=True):
        for layer in model:
            layer[0].weight.register_hook(lambda each, to=gradients: to.append(each[:2]))
        model(torch.linspace(-1, 1, 1536).view(2, 768).bfloat16()).square().sum().backward()
    assert type(both[1][0][0].weight) is LargeParameter
    torch.testing.assert_close(*kept, rtol=0.05, atol=0.01)


def test_the_heap_may_keep_what_the_last_passs_activations_took(tmp_path, monkeypatch):
    gc.collect()  # Other tests' garbage would count as activations, if it went in backward.
    slacks = []
    monkeypatch.setattr(HeapTrimmer, "trim", lambda self, used, slack: slacks.append(slack))
    _, model = twins(partial(layers, 2), tmp_path, 2, swap_dir=tmp_path)

    def slack_after(saved):
        for _ in range(2):
            x = model[0](torch.ones(64, 256))  # Too small for malloc to map it apart.
            for _ in range(saved // x.nbytes):
                x = x.tanh()
            model[1](x).sum().backward()
            model.zero_grad()
        return slacks[-1]

    assert 48 * MIB < slack_after(64 * MIB) < 80 * MIB
    assert slack_after(MIB) == USUAL_SLACK
