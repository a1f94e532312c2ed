"""A pass that follows close behind AdamW's update gets its weights without reading them."""

import errno
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
from interrupts import at_every_line, press_ctrl_c
from support import require

torch = require("torch")

from stream_support import layers, read_by, twins  # noqa: E402
from test_stream_background import optimizer_for, step  # noqa: E402
from test_stream_training import EXACTLY, X, assert_same_weights  # noqa: E402

import tensorferry.torch as ft  # noqa: E402
from tensorferry._disk.access import Stage  # noqa: E402
from tensorferry._disk.tensor import view_of  # noqa: E402
from tensorferry.optim._adamw.prefetch import Prefetch  # noqa: E402
from tensorferry.torch._stream.handover import Handover  # noqa: E402

MATRIX_BYTES = 256 * 256 * 4


class Lockstep:
    """A job begins a parameter only while something waits for it, as on a slow drive."""

    def __init__(self, monkeypatch):
        self.failing_at = None
        changed, awaited = threading.Condition(), []
        real_fetch, real_wait = Prefetch.fetch, Stage.wait

        def fetch(hooks, update, *arguments):
            if threading.current_thread() is not threading.main_thread():
                hooks._writes.drain()
                with changed:
                    assert changed.wait_for(lambda: any(not s.has_ended for s in awaited), 60)
                if update == self.failing_at:
                    raise OSError(errno.EIO, "broken")
            return real_fetch(hooks, update, *arguments)

        def wait(stage):
            with changed:
                awaited.append(stage)
                changed.notify()
            real_wait(stage)

        monkeypatch.setattr(Prefetch, "fetch", fetch)
        monkeypatch.setattr(Stage, "wait", wait)


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """(model, optimizer) in memory, and streamed with an update under way."""
    lockstep = Lockstep(monkeypatch)
    models = twins(layers, tmp_path, share=0.6, swap_dir=tmp_path)
    pairs = [(model, optimizer_for(model.parameters(), tmp_path)) for model in models]
    for pair in 3 * pairs:
        step(*pair, X)
    yield *pairs, lockstep
    pairs[1][1].zero_grad()
    pairs[1][1].load_state_dict(pairs[0][1].state_dict())  # It waits for the job.


def supply_of(model):
    return view_of(model[0][0].weight).storage.backing.supply


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_the_pass_reads_next_to_nothing(trained, mode):
    (resident, _), (model, _), _ = trained

    def compare():
        with mode():
            assert torch.equal(model(X), resident(X))

    # At its end it reads ahead for the next pass, which costs the same either way.
    ahead = supply_of(model)._ahead.size
    assert read_by(model, compare) <= ahead + MATRIX_BYTES
    assert read_by(model, compare) > ahead + MATRIX_BYTES


@pytest.mark.parametrize("refused", [1, 2, 3])
def test_weights_that_the_job_has_begun_are_read_after_it(trained, monkeypatch, refused):
    real, asked = Handover.ask, []

    def ask(handover, *arguments):
        asked.append(None)
        return len(asked) % refused != 0 and real(handover, *arguments)

    monkeypatch.setattr(Handover, "ask", ask)
    for pair in 2 * trained[:2]:
        step(*pair, X)
    assert len(asked) > 6
    assert_same_weights(trained[1][0], trained[0][0], **EXACTLY)


def test_a_part_is_handed_over_whole_or_refused(trained):
    weight, handover = view_of(trained[1][0][0][0].weight).storage.key, Handover()
    source = torch.arange(MATRIX_BYTES // 4, dtype=torch.int32).view(torch.uint8)
    parts = [weight.part(at, at + 64) for at in range(0, 256, 64)]
    targets = torch.zeros(4, MATRIX_BYTES // 4, dtype=torch.uint8)
    cut = parts[1].offset + 4
    handover.give(0, source[:cut])
    assert list(map(handover.ask, parts, targets)) == [False, False, True, True]
    handover.withdraw(parts[3])
    handover.give(cut, source[cut : parts[2].offset + 8])
    handover.give(parts[2].offset + 8, source[parts[2].offset + 8 :])
    assert torch.equal(targets[2], source.view(4, -1)[2])
    assert not targets[[0, 1, 3]].any()


@pytest.mark.parametrize("last", [5, 6, 7])
def test_a_pass_that_turns_back_takes_its_buffers_from_the_job(trained, last):
    (resident, _), (model, optimizer), _ = trained
    with torch.no_grad():
        model[:10](X)
        for at in range(last, 0, -1):
            model[at](X)
        optimizer.zero_grad()
        optimizer.step()  # It waits for the job, and leaves the buffers as they are.
        for at in [*range(1, 16), 0]:
            assert torch.equal(model[at](X), resident[at](X)), at


def test_an_edit_reaches_what_was_handed_over(trained):
    (resident, _), (model, _), _ = trained
    with torch.no_grad():
        for each in resident, model:
            each[:4](X)
            for layer in each:
                layer[0].weight[5].neg_()
        assert torch.equal(model[4:](X), resident[4:](X))


def test_what_a_failed_job_was_to_hand_over_is_never_used(trained, tmp_path):
    (resident, _), (model, _), lockstep = trained
    lockstep.failing_at = 16 + 6  # After the biases.
    for call in model, model[7:]:
        with pytest.raises(RuntimeError, match=r"half updated.*broken"):
            call(X)
    ft.save_model(resident, tmp_path / "good.safetensors")
    ft.load_model(model, tmp_path / "good.safetensors")
    assert torch.equal(model[6:](X), resident[6:](X))


def test_ctrl_c_at_any_line_of_it_harms_nothing(trained):
    (resident, reference), (model, optimizer), _ = trained
    own, package = {"buffers.py", "handover.py"}, Path(ft.__file__).parents[1]
    others = [f"/{each.name}" for each in package.rglob("*.py") if each.name not in own]
    others.append(threading.__file__)  # The lockstep has a lock there.
    for place, _ in at_every_line(partial(model, X), press_ctrl_c, skipping=others):
        assert torch.equal(model(X), resident(X)), place
        reference.step()
        optimizer.step()
