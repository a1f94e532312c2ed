"""Signal handlers and Ctrl-C at every line of the optimizers' steps, saves and loads."""

import ctypes
import functools
import itertools
import os
import signal
import threading

import interrupts
import pytest
from interrupts import handling, noting, press_ctrl_c, through_every_line
from saves import optim, ours, torch
from support import fork, in_new_process

from tensorferry._native import Guard, defer_signals, resume_signals

at_every_line = functools.partial(
    interrupts.at_every_line, skipping=["/_formats/", "/_io/batch", "/_io/scan"]
)
MAKERS = {
    "adamw": lambda params, folder: optim.AdamW(params, swap_dir=folder, memory_limit="4M"),
    "offload": lambda params, folder: optim.offload(torch.optim.AdamW(params), folder, "4M"),
}


class Training:
    def __init__(self, name, folder):
        self.params = [torch.nn.Parameter(torch.arange(float(n))) for n in (1100, 33)]
        for param in self.params:
            param.grad = param.detach().cos()
        self.optimizer = MAKERS[name](self.params, folder)
        self.optimizer.step()

    def state(self):
        states = self.optimizer.state_dict()["state"].values()
        return [{key: value.tolist() for key, value in state.items()} for state in states]

    def weights(self):
        return [param.tolist() for param in self.params]


@pytest.fixture(params=MAKERS)
def name(request):
    return request.param


@pytest.fixture
def training(name, tmp_path):
    return Training(name, tmp_path)


@pytest.fixture
def state_in(name, tmp_path):
    reader = Training(name, tmp_path)

    def read(path):
        reader.optimizer.load_state(path)
        return reader.state()

    return read


def on_another_thread(call):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join()


def test_a_handler_in_a_step_saves_a_whole_model_and_state(training, state_in, path):
    found = []

    def handler():
        ours.save(training.params, path, durable=False)
        weights = [each.tolist() for each in ours.load(path)]
        training.optimizer.save_state(path)
        found.append((weights, state_in(path)))

    before = training.weights(), training.state()
    with handling(signal.SIGUSR1, handler) as send:
        through_every_line(training.optimizer.step, send)
    after = training.weights(), training.state()
    assert [each for each, _ in itertools.groupby(found)] == [before, after]


def test_a_handler_in_a_load_saves_a_whole_state(training, path):
    source, found = path.with_name("source"), []

    def handler():
        training.optimizer.save_state(path)
        found.append(path.read_bytes())

    training.optimizer.save_state(source)
    training.optimizer.step()
    handler()
    with handling(signal.SIGUSR1, handler) as send:
        through_every_line(lambda: training.optimizer.load_state(source), send)
    assert [each for each, _ in itertools.groupby(found)] == [found[0], source.read_bytes()]


def test_a_handler_saves_during_a_save(training, path):
    other, save = path.with_name("other"), training.optimizer.save_state

    def handler():
        save(other)
        assert other.read_bytes() == expected
        other.unlink()

    save(path)
    expected = path.read_bytes()
    path.unlink()
    through_every_line(lambda: save(path), handler)
    assert path.read_bytes() == expected


def test_ctrl_c_in_a_save(training, state_in, path):
    optimizer = training.optimizer
    optimizer.save_state(path)
    old = training.state()
    for place, error in at_every_line(lambda: optimizer.save_state(path), press_ctrl_c):
        with noting(place):
            assert isinstance(error, KeyboardInterrupt)
            assert torch.is_grad_enabled()
            assert os.listdir(path.parent) == [path.name]
            current = training.state()
            old, known = state_in(path), (old, current)
            assert old in known
            on_another_thread(optimizer.step)
            assert training.state() != current


@pytest.mark.parametrize("action", ["step", "load_state"])
def test_after_ctrl_c_the_state_is_whole_or_refused_and_a_load_mends_it(training, path, action):
    optimizer = training.optimizer
    optimizer.save_state(path)
    saved = training.state()
    optimizer.step()
    stepped = training.state()
    optimizer.load_state(path)
    call = optimizer.step if action == "step" else lambda: optimizer.load_state(path)
    with handling(signal.SIGUSR1, id):
        handler = signal.getsignal(signal.SIGUSR1)
        for place, error in at_every_line(call, press_ctrl_c):
            with noting(place):
                assert isinstance(error, KeyboardInterrupt)
                assert torch.is_grad_enabled()
                assert signal.getsignal(signal.SIGUSR1) is handler
                try:
                    assert training.state() in (saved, stepped)
                except RuntimeError as refusal:
                    assert "half updated" in str(refusal)
                on_another_thread(lambda: optimizer.load_state(path))
                assert training.state() == saved


def test_a_step_during_a_save_is_refused(training, path):
    state = training.state()
    with pytest.raises(RuntimeError, match="while it is being saved"):
        training.optimizer.save_state(path, progress=lambda *_: training.optimizer.step())
    assert training.state() == state


@in_new_process
def test_a_handler_saves_while_the_device_is_busy(tmp_path, device):
    main, path = threading.main_thread().ident, tmp_path / "saved"

    def interrupt():
        device.wait_until_busy()
        signal.pthread_kill(main, signal.SIGUSR1)
        threading.Timer(0.15, setattr, (device, "stalled", False)).start()

    def check(name):
        training, reader = Training(name, tmp_path), Training(name, tmp_path)
        optimizer = training.optimizer
        for call in (optimizer.step, lambda: optimizer.save_state(tmp_path / "outer")):
            with handling(signal.SIGUSR1, lambda: optimizer.save_state(path)):
                device.stalled = True
                threading.Thread(target=interrupt).start()
                call()
            reader.optimizer.load_state(path)
            assert reader.state() == training.state()
            path.unlink()

    for name in MAKERS:
        check(name)


def system_action(number):
    action = ctypes.create_string_buffer(256)
    assert ctypes.CDLL(None).sigaction(number, None, action) == 0
    return action.raw[:16], action.raw[136:140]  # The handler and its mask; the flags.


def test_deferred_handlers_all_run_once_and_keep_their_flags():
    heard = []

    def leave():
        raise SystemExit

    def in_child():
        signal.raise_signal(signal.SIGUSR2)
        assert heard == ["second"]

    with (
        handling(signal.SIGUSR1, leave) as first,
        handling(signal.SIGUSR2, lambda: heard.append("second")) as second,
    ):
        signal.siginterrupt(signal.SIGUSR2, False)
        before = system_action(signal.SIGUSR2)
        with pytest.raises(SystemExit), Guard((defer_signals, resume_signals)):
            with Guard((defer_signals, resume_signals)):
                first(), second(), second()
            on_another_thread(resume_signals)
            fork(in_child)()
            heard.append("block")
        assert heard == ["block", "second"]
        assert system_action(signal.SIGUSR2) == before
