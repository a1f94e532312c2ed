"""Both optimizers on parameters and gradients that are DiskTensors."""

import errno
import signal
import tempfile
import threading

import pytest
import torch
from adamw_support import LEAST_MEMORY, SHAPES, assert_equal, make_params
from support import MIB, in_new_process

from tensorferry._disk.store import Swap
from tensorferry._disk.tensor import DiskTensor, load, wrap
from tensorferry._disk.view import View
from tensorferry.optim import AdamW, offload

# The last is read in several spans, and starts in the middle of a chunk of the state.
LARGE = [*SHAPES, (2100, 2101)]


def on_disk(tensor, swap):
    storage = swap.allocate(tensor.nbytes)
    view = View.over(storage, tensor.dtype, tensor.shape, tensor.device, tensor.stride())
    return wrap(view).copy_(tensor.detach())


def twins(folder, shapes=SHAPES, dtype=torch.float32):
    plain, swap = make_params(shapes, dtype), Swap(folder, "64M")
    return [on_disk(each, swap).requires_grad_() for each in plain], plain, swap


def set_gradients(ours, plain, swap, seed):
    noise = make_params([each.shape for each in plain], plain[0].dtype, seed + 100)
    for param, twin, gradient in zip(ours, plain, noise, strict=True):
        twin.grad = gradient.detach()
        param.grad = on_disk(gradient, swap)


def values(params):
    return [load([each])[0] if isinstance(each, DiskTensor) else each.detach() for each in params]


def groups(params):
    return [{"params": params[::2], "lr": 0.1}, {"params": params[1::2], "weight_decay": 0.5}]


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "shapes"),
    [
        (torch.float32, "float32", LARGE),
        (torch.float16, "float32", SHAPES),
        (torch.bfloat16, "bfloat16", SHAPES),
        (torch.bfloat16, "int8", LARGE),
    ],
)
def test_adamw_gives_the_bits_of_resident_weights(tmp_path, dtype, state_dtype, shapes):
    ours, plain, swap = twins(tmp_path, shapes, dtype)
    optimizers = [
        AdamW(groups(params), swap_dir=tmp_path, state_dtype=state_dtype, memory_limit=limit)
        for params, limit in [(ours, LEAST_MEMORY), (plain, "64M")]
    ]
    for seed in range(3):
        set_gradients(ours, plain, swap, seed)
        ours[seed].grad = plain[seed].grad = None
        for optimizer in optimizers:
            optimizer.grad_scale = torch.tensor(4.0)  # As GradScaler leaves it.
            optimizer.step()
    assert_equal(values(ours), values(plain))
    assert_equal(*(each.state_dict()["state"] for each in optimizers))


def test_bfloat16_weights_on_disk_hold_half_of_their_masters(tmp_path):
    ours, plain, swap = twins(tmp_path, [(1 << 20,)], torch.bfloat16)
    set_gradients(ours, plain, swap, 0)
    before = swap.store.stats()["live_bytes"]
    optimizer = AdamW(ours, eps=1, swap_dir=tmp_path)
    optimizer.step()
    assert swap.store.stats()["live_bytes"] - before == 10 << 20

    reference = AdamW(plain, eps=1, swap_dir=tmp_path)
    reference.step()
    assert_equal(values(ours), values(plain))
    master, whole = (
        each.state_dict()["state"][0]["master_weight"].view(torch.int32)
        for each in (optimizer, reference)
    )
    is_tie = whole & 0x1FFFF == 0x8000
    assert is_tie.any()
    assert_equal(master, whole - is_tie.int())


def test_adamw_takes_any_mix_of_places_and_strides(tmp_path):
    plain, swap = make_params([(300, 301)] * 5), Swap(tmp_path, "64M")
    transposed = plain[0].detach().t().contiguous().t()
    ours = [on_disk(transposed, swap), on_disk(plain[1], swap), plain[2].detach().clone()]
    ours += [plain[3].detach().t().contiguous().t(), plain[4].detach().clone()]
    optimizers = [
        AdamW(each, swap_dir=tmp_path, memory_limit=LEAST_MEMORY) for each in (ours, plain)
    ]
    set_gradients(ours, plain, swap, 0)
    for at in 1, 3, 4:
        ours[at].grad = plain[at].grad
    for optimizer in 2 * optimizers:
        optimizer.step()
    assert_equal(values(ours), values(plain))


def test_a_refused_step_spoils_nothing(tmp_path):
    ours, plain, swap = twins(tmp_path)
    optimizer = AdamW(ours, swap_dir=tmp_path)
    set_gradients(ours, plain, swap, 0)
    optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.raises(ValueError, match="learning rate"):
        optimizer.step()
    assert_equal(values(ours), values(plain))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Adagrad])
def test_offload_gives_the_bits_of_the_plain_optimizer(tmp_path, kind):
    ours, plain, swap = twins(tmp_path, [shape for shape in SHAPES if all(shape)])
    optimizer, reference = offload(kind(groups(ours)), tmp_path, "4M"), kind(groups(plain))
    for seed in range(3):
        set_gradients(ours, plain, swap, seed)
        optimizer.step()
        reference.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_equal(values(ours), values(plain))
    assert_equal(optimizer.state_dict()["state"], reference.state_dict()["state"])


@in_new_process
def test_a_failed_step_leaves_weights_that_nothing_can_read(tmp_path, device):
    def with_an_error(step):
        device.errno, device.bad_offset = errno.EIO, MIB
        with pytest.raises(OSError, match="Input/output error"):
            step()
        device.errno = 0

    def interrupt():
        device.wait_until_busy()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        device.stalled = False  # The step ends only once nothing touches its buffers.

    def with_ctrl_c(step):
        with device.stall(), pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            step()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for fail, is_offloaded in (with_an_error, False), (with_an_error, True), (with_ctrl_c, False):
        folder = tempfile.mkdtemp(dir=tmp_path)  # A new store, whose first bytes are the weights.
        ours, plain, swap = twins(folder)
        optimizer = (
            offload(torch.optim.SGD(ours), folder) if is_offloaded else AdamW(ours, swap_dir=folder)
        )
        set_gradients(ours, plain, swap, 0)
        fail(optimizer.step)
        for call in optimizer.step, optimizer.state_dict, ours[0].sum, ours[-1].tolist:
            with pytest.raises(RuntimeError, match="half updated"):
                call()
