"""AdamW's update of a streamed model, which goes on after step() has returned."""

import copy
import errno
import queue
import signal
import threading
import weakref
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from interrupts import at_every_line, press_ctrl_c
from support import MIB, eventually, in_new_process, require, run_python

torch = require("torch")

from stream_support import Experts, Language, layers, saved, streamed, twins  # noqa: E402
from test_stream_training import EXACTLY, TOKENS, X, assert_same_weights, plain  # noqa: E402
from torch import nn  # noqa: E402

import tensorferry.torch as ft  # noqa: E402
from tensorferry._disk.access import Stage  # noqa: E402
from tensorferry._disk.job import Job  # noqa: E402
from tensorferry._disk.tensor import view_of  # noqa: E402
from tensorferry.optim import AdamW, offload  # noqa: E402
from tensorferry.optim._adamw.prefetch import Prefetch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*bytes of a DiskTensor into memory")


def optimizer_for(params, folder, **options):
    return AdamW(params, lr=0.01, swap_dir=folder, memory_limit="4M", **options)


def step(model, optimizer, *inputs):
    optimizer.zero_grad()
    model(*inputs).square().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()


class Hold:
    """Keeps a job from its update number `at`, until something has to wait for it."""

    def __init__(self, monkeypatch, at=0, while_waiting=lambda: None):
        self.released = threading.Event()
        real_fetch, real_wait = Prefetch.fetch, Stage.wait

        def fetch(hooks, update, *arguments):
            if threading.current_thread() is not threading.main_thread() and update >= at:
                hooks._writes.drain()
                assert self.released.wait(60)
            return real_fetch(hooks, update, *arguments)

        def wait(stage):
            if not stage.has_ended and not at:
                while_waiting()
                self.released.set()
            real_wait(stage)

        monkeypatch.setattr(Prefetch, "fetch", fetch)
        monkeypatch.setattr(Stage, "wait", wait)


def after_two_steps(make, inputs, folder):
    """(model, optimizer) in memory, and streamed. The first change of a weight never waits."""
    pairs = [
        (model, optimizer_for(model.parameters(), folder))
        for model in twins(make, folder, swap_dir=folder)
    ]
    for pair in 2 * pairs:
        step(*pair, *inputs)
    return pairs


def test_the_first_layers_run_while_the_last_are_yet_to_change(tmp_path, monkeypatch):
    hold = Hold(monkeypatch, at=24)  # All the biases, and half of the matrices.
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    for each in (resident, model):
        groups = [{"params": [p for p in each.parameters() if p.dim() == dim]} for dim in (2, 1)]
        optimizer = optimizer_for(groups, tmp_path)
        for _ in range(2):
            step(each, optimizer, X)
    assert torch.equal(model[:8](X), resident[:8](X))
    assert view_of(model[8][0].weight).storage.key.unfinished_stage()
    hold.released.set()
    assert torch.equal(model(X), resident(X))


def with_autocast(model, optimizer, folder):
    with torch.autocast("cpu"):
        return model(TOKENS)


def through_a_file(model, optimizer, folder):
    ft.save_model(model, folder / "saved.safetensors")
    return sorted(
        each.double().sum() for each in ft.load_file(folder / "saved.safetensors").values()
    )


def edit(change):
    def use(model, optimizer, folder):
        with torch.no_grad():
            change(model, optimizer)

    return use


def in_a_closure(model, optimizer, folder):
    optimizer.zero_grad()
    optimizer.step(lambda: model(TOKENS).sum().backward())


USES = {
    "forward": lambda model, *_: model(TOKENS),
    "rows": lambda model, *_: model.embedding(TOKENS),
    "autocast": with_autocast,
    "a cast": lambda model, *_: model.head.weight.double().tolist(),
    "a deep copy": lambda model, *_: copy.deepcopy(model.body[3])(X[:, :128]),
    "a save": through_a_file,
    "the state": lambda _, optimizer, __: optimizer.state_dict()["state"],
    "a moment": lambda model, optimizer, _: optimizer.state[model.head.bias]["exp_avg"].tolist(),
    "an edit": edit(lambda model, _: model.head.weight[3].mul_(2)),
    "zeroed gradients": edit(lambda _, optimizer: optimizer.zero_grad(set_to_none=False)),
    "a scaled gradient": edit(lambda model, _: model.head.bias.grad.mul_(-3)),
    "a new rate": edit(lambda _, optimizer: optimizer.param_groups[0].update(lr=5)),
    "the same step again": lambda _, optimizer, __: optimizer.step(),
    "another optimizer": lambda model, _, at: optimizer_for(model.parameters(), at).step(),
    "a closure": in_a_closure,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_whatever_follows_a_step_sees_all_of_it(tmp_path, monkeypatch, use):
    hold = Hold(monkeypatch)
    (resident, reference), (model, optimizer) = after_two_steps(Small, [TOKENS], tmp_path)
    assert not hold.released.is_set()
    found, expected = use(model, optimizer, tmp_path), use(resident, reference, tmp_path)
    torch.testing.assert_close(found, expected, **EXACTLY)
    assert_same_weights(model, resident, **EXACTLY)


class Small(Language):
    """None of its gradients is made in pieces, so the bits are a resident model's."""

    def __init__(self):
        super().__init__(is_tied=False)
        self.embedding, self.head = nn.Embedding(4099, 32), nn.Linear(128, 500)
        self.body.insert(0, nn.Linear(32, 128))


def test_experts_wait_for_their_stack(tmp_path, monkeypatch):
    Hold(monkeypatch)
    inputs = X[:, :128], torch.tensor([3, 30])
    (resident, _), (model, _) = after_two_steps(partial(Experts, "index"), inputs, tmp_path)
    assert torch.equal(model.stacks[2][inputs[1]], resident.stacks[2][inputs[1]])


def test_memory_that_a_job_will_write_is_not_given_to_another_weight(tmp_path, monkeypatch):
    hold = Hold(monkeypatch, at=18)
    (resident, _), (model, _) = after_two_steps(layers, [X], tmp_path)
    with torch.no_grad():
        for _ in range(10):  # Until they displace others from memory.
            model[:2](X)
    hold.released.set()
    assert_same_weights(model, resident, **EXACTLY)


def test_parameters_in_memory_change_before_it_returns_or_not_at_all(tmp_path, monkeypatch):
    hold, results = Hold(monkeypatch), []
    for body in twins(layers, tmp_path, swap_dir=tmp_path):
        torch.manual_seed(1)
        model = nn.Sequential(body, nn.Linear(256, 2))
        optimizer = optimizer_for([{"params": each.parameters()} for each in model], tmp_path)
        step(model, optimizer, X)
        for group in optimizer.param_groups:
            group["lr"] = float("nan")
            with pytest.raises(ValueError, match="learning rate"):
                optimizer.step()
            group["lr"] = 0.01
        step(model, optimizer, X)
        assert not hold.released.is_set()
        results.append((model[1].weight.clone(), model))
    assert torch.equal(results[0][0], results[1][0])
    assert_same_weights(results[1][1], results[0][1], **EXACTLY)


def with_another_model(gradient, folder):
    _, other = twins(partial(layers, 6), folder, swap_dir=folder)
    optimizer = optimizer_for(other.parameters(), folder)
    step(other, optimizer, X)
    optimizer.zero_grad()
    other[0][0].weight.grad = gradient
    optimizer.step()
    gradient.zero_()


def as_state(gradient, folder):
    weight = nn.Parameter(torch.ones(gradient.shape))
    weight.grad, optimizer = torch.ones_like(weight), optimizer_for([weight], folder)
    optimizer.state[weight] = {"step": 1, "exp_avg": gradient, "exp_avg_sq": weight.grad.clone()}
    optimizer.step()


@pytest.mark.parametrize("use", [with_another_model, as_state])
def test_a_gradient_that_another_optimizer_is_given_is_kept_for_the_job(tmp_path, monkeypatch, use):
    (resident, reference), (model, optimizer) = after_two_steps(layers, [X], tmp_path)
    reference.step()
    optimizer.state_dict()
    begun, real_run, real_wait = threading.Event(), Job._run, Stage.wait
    with monkeypatch.context() as patch:
        jobs = queue.SimpleQueue()
        patch.setattr(Job, "_run", lambda job: (jobs.put(job), begun.wait(60), real_run(job)))
        optimizer.step()
        held = jobs.get()._stages
    monkeypatch.setattr(Stage, "wait", lambda at: (at in held and begun.set(), real_wait(at)))
    (tmp_path / "other").mkdir()
    use(model[0][0].weight.grad, tmp_path / "other")
    assert_same_weights(model, resident, **EXACTLY)


def test_the_state_of_a_job_that_fails_is_refused_before_it_replaces_any(tmp_path, monkeypatch):
    def fill_the_drive():
        monkeypatch.setattr(Prefetch, "commit", Mock(side_effect=OSError(errno.ENOSPC, "full")))

    Hold(monkeypatch, while_waiting=fill_the_drive)
    (_, reference), (model, optimizer) = after_two_steps(layers, [X], tmp_path)
    before = reference.state_dict()
    state = {at: optimizer.state[each] for at, each in enumerate(model.parameters())}
    with pytest.raises(RuntimeError, match=r"half updated.*full"):
        reference.load_state_dict(before | {"state": state})
    torch.testing.assert_close(reference.state_dict()["state"], before["state"], **EXACTLY)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_parameters_that_share_their_values_get_every_update(tmp_path, is_offloaded):
    resident, model = twins(partial(layers, 6), tmp_path, swap_dir=tmp_path)
    for each in (resident, model):
        each[1][0].weight.data = each[2][0].weight.data = each[3][0].weight.data
        optimizer = torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3, foreach=False)
        if each is model and is_offloaded:
            optimizer = offload(optimizer, swap_dir=tmp_path)
        elif each is model:
            optimizer = optimizer_for(each.parameters(), tmp_path, eps=1e-3)
        for _ in range(3):
            step(each, optimizer, X)
    assert_same_weights(model, resident)


def test_gradients_go_when_the_job_ends(tmp_path):
    _, (model, optimizer) = after_two_steps(layers, [X], tmp_path)
    storage = weakref.ref(view_of(model[0][0].weight.grad).storage)
    optimizer.zero_grad()
    optimizer.step()
    assert storage() is None


def test_ctrl_c_ends_the_wait_and_not_the_update(tmp_path, monkeypatch):
    presses = iter([press_ctrl_c])
    Hold(monkeypatch, while_waiting=lambda: next(presses, bool)())
    (resident, _), (model, _) = after_two_steps(layers, [X], tmp_path)
    with pytest.raises(KeyboardInterrupt):
        model(X)
    assert torch.equal(model(X), resident(X))


def test_ctrl_c_at_any_line_of_the_hand_over_is_all_or_nothing_or_refused(tmp_path):
    make, x = partial(layers, 1, 64), X[:, :64]
    resident, path = saved(make, tmp_path)
    model = streamed(make, path, "64K", swap_dir=tmp_path)
    optimizer = optimizer_for(model.parameters(), tmp_path)
    empty, before = optimizer.state_dict(), resident.state_dict()
    step(model, optimizer, x)
    after, outcomes = plain(model.state_dict()), set()

    def restore():
        optimizer.load_state_dict(empty)
        model.load_state_dict(before)

    restore()
    own = {"job.py", "step.py", "_on_disk.py", "backing.py", "rewrite.py"}
    package = Path(ft.__file__).parents[1]
    others = [f"/{each.name}" for each in package.rglob("*.py") if each.name not in own]
    for place, _ in at_every_line(optimizer.step, press_ctrl_c, skipping=others):
        try:
            found = plain(model.state_dict())
        except RuntimeError as error:
            assert "half updated" in str(error), place
            outcomes.add("refused")
        else:
            has_moved = not torch.equal(found["0.0.bias"], before["0.0.bias"])
            torch.testing.assert_close(found, after if has_moved else before, **EXACTLY, msg=place)
            outcomes.add(has_moved)
        restore()
    assert outcomes >= {False, "refused"}


@in_new_process
def test_a_failed_job_is_raised_by_every_use_until_a_checkpoint_is_loaded(tmp_path, device):
    def break_the_drive():
        device.errno, device.bad_offset = errno.EIO, 2 * MIB

    with pytest.MonkeyPatch.context() as patch:
        Hold(patch, while_waiting=break_the_drive)
        (resident, reference), (model, optimizer) = after_two_steps(layers, [X], tmp_path)
        for call in (
            partial(model, X),
            partial(ft.save_model, model, tmp_path / "half.safetensors"),
            partial(optimizer.save_state, tmp_path / "half.safetensors"),
            optimizer.step,
            model[0][0].bias.tolist,
        ):
            with pytest.raises(RuntimeError, match=r"half updated.*a step.*Input/output error"):
                call()
            device.errno = 0
    assert not (tmp_path / "half.safetensors").exists()

    ft.save_model(resident, tmp_path / "good.safetensors")
    ft.load_model(model, tmp_path / "good.safetensors")
    optimizer.load_state_dict(reference.state_dict())
    for pair in 2 * [(model, optimizer), (resident, reference)]:
        step(*pair, X)
    assert_same_weights(model, resident, **EXACTLY)


@in_new_process
def test_a_signal_handler_that_interrupts_the_wait_saves_the_whole_step(tmp_path, device):
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    reference, optimizer = (optimizer_for(m.parameters(), tmp_path) for m in (resident, model))
    for pair in (resident, reference), (resident, reference), (model, optimizer):
        step(*pair, X)
    optimizer.zero_grad()
    model(X).square().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)

    def save(*_):
        device.stalled = False
        ft.save_model(model, tmp_path / "saved.safetensors")

    signal.signal(signal.SIGALRM, save)
    with device.stall():
        optimizer.step()
        eventually(lambda: device.held_transfers > 0)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        assert torch.equal(model(X), resident(X))
    found = ft.load_file(tmp_path / "saved.safetensors")
    torch.testing.assert_close(found, dict(resident.state_dict()), **EXACTLY)


EXITS_AT_ONCE = """
import atexit, pathlib, sys
from test_stream_background import *
folder = pathlib.Path(sys.argv[1])
pairs = after_two_steps(layers, [X], folder)

@atexit.register
def finish():
    for pair in pairs:
        step(*pair, X)
    assert not view_of(pairs[1][0][-1][0].weight).storage.key.unfinished_stage()
    assert_same_weights(pairs[1][0], pairs[0][0], **EXACTLY)
    print("whole")
"""


def test_a_program_may_end_during_a_step_and_step_as_it_ends(tmp_path):
    result = run_python(EXITS_AT_ONCE, tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "whole\n", "")


INTERRUPTED_AT_EXIT = """
import atexit, os, pathlib, sys

@atexit.register
def last():
    try:
        model(X)
    except RuntimeError as error:
        print(error)

from test_stream_background import *
_, (model, optimizer) = after_two_steps(layers, [X], pathlib.Path(sys.argv[1]))
optimizer.state_dict()
real_wait = Stage.wait

def interrupted(stage):
    Stage.wait = real_wait
    raise KeyboardInterrupt

def never_ending(hooks, *_):
    while True:
        hooks._poll()
        X.sum()

Prefetch.fetch = never_ending
optimizer.step()
Stage.wait = interrupted
"""


def test_ctrl_c_while_the_program_ends_stops_the_update(tmp_path):
    result = run_python(INTERRUPTED_AT_EXIT, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "a step ended with KeyboardInterrupt" in result.stdout
