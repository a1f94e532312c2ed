"""AdamW on a device that fails or stalls, and its memory. Each test pays for importing torch."""

import errno
import signal
import threading
from pathlib import Path

import pytest
import torch
from adamw_support import LEAST_MEMORY, assert_equal, copy_params, make_params, train
from support import GIB, MIB, in_new_process, memory_status

from tensorferry.optim import AdamW


@in_new_process
def test_after_an_error_or_ctrl_c_only_a_load_resumes_training(tmp_path, device):
    params, unharmed = make_params(), make_params()
    optimizer, reference = (
        AdamW(each, swap_dir=tmp_path, memory_limit=LEAST_MEMORY) for each in (params, unharmed)
    )
    path = tmp_path / "state.safetensors"
    train(optimizer, reference)
    optimizer.save_state(path)

    def fails(call):
        device.errno, device.bad_offset = errno.EIO, MIB
        with pytest.raises(OSError, match="Input/output error") as caught:
            call()
        device.errno = 0
        return caught.value

    def refuses_until_loaded(cause):
        for call in optimizer.step, optimizer.state_dict, lambda: optimizer.save_state(path):
            with pytest.raises(RuntimeError, match=f"half updated.*{cause}"):
                call()
        optimizer.load_state(path)
        copy_params(params, unharmed)
        train(optimizer, reference)
        assert_equal(params, unharmed)
        optimizer.save_state(path)

    assert str(fails(optimizer.step).filename) == str(tmp_path)
    refuses_until_loaded("OSError")

    state = optimizer.state_dict()
    fails(lambda: optimizer.load_state_dict(state))
    refuses_until_loaded("loading")

    # A failed save harms neither the old file nor the optimizer.
    saved = path.read_bytes()
    train(optimizer, reference)
    fails(lambda: optimizer.save_state(path))
    assert path.read_bytes() == saved
    optimizer.save_state(path)

    def interrupt():
        device.wait_until_busy()  # runs Python, which shows that the step has let go of the GIL
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with device.stall(), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        optimizer.step()
    refuses_until_loaded("KeyboardInterrupt")


@pytest.mark.slow
@in_new_process
def test_memory_stays_within_the_limit(tmp_path):
    limit, path = 32 * MIB, tmp_path / "state.safetensors"
    # 1 GiB of state, for parameters that share their memory. One is strided.
    values, gradient = torch.ones(4096, GIB // 32 // 4096), torch.ones(4096, GIB // 32 // 4096)
    params = [torch.nn.Parameter(view) for view in (values, values, values, values.t())]
    for param in params:
        param.grad = gradient.view(param.shape)
    torch.optim.AdamW([torch.zeros(1)]).step()  # torch imports its compiler

    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    optimizer = AdamW(params, swap_dir=tmp_path, memory_limit=limit)
    optimizer.step()
    optimizer.save_state(path)
    optimizer.load_state(path)
    optimizer.step()
    assert memory_status("VmHWM") - before <= limit + 64 * MIB
    assert path.stat().st_size > GIB
    assert torch.allclose(values[-1], torch.tensor(1 - 8 * 1.01e-3), atol=1e-5)
