"""offload_activations gives autograd the tensors that it saved, and keeps few of them in memory."""

import contextlib
import errno
import gc
import random
import re
import resource
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from disk_support import on_disk
from interrupts import at_every_line, handling, noting, press_ctrl_c, through_every_line
from mounts import formatted
from stream_support import layers, twins
from support import fork, in_new_process, memory_status, require
from torch import nn
from torch.utils.checkpoint import checkpoint

from tensorferry._disk.heap import HeapTrimmer
from tensorferry._disk.store import Swap
from tensorferry._native import Store
from tensorferry.torch import offload_activations
from tensorferry.torch._activations.block import Block
from tensorferry.torch._activations.huge_pages import keep_heap_room

SHAPE = (256, 64)
SIZE = 64 << 10  # Of such a tensor, which is the smallest to be offloaded.
CHANGED = "modified by an inplace operation"
IN_MEMORY = contextlib.nullcontext()


@pytest.fixture
def offload(tmp_path):
    """With no room for even one tensor."""
    return offload_activations(tmp_path, SIZE)


@pytest.fixture
def store(tmp_path) -> Store:
    """The one that everything in this directory shares."""
    swap = Swap(tmp_path, SIZE)
    yield swap.store


@pytest.fixture
def moved(monkeypatch):
    """The numbers of the blocks whose transfers were started."""
    numbers = {"write": [], "read": []}
    for name, method in [("write", Block.write), ("read", Block.read)]:

        def noted(block, window, name=name, method=method):
            numbers[name].append(block.number)
            method(block, window)

        monkeypatch.setattr(Block, name, noted)
    return numbers


def leaf(seed=0, shape=SHAPE, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()


def chain(x, length=8):
    """Saves `length` tensors."""
    x = x + 1
    for _ in range(length):
        x = x.sin()
    return x.sum()


def gradient(function, context, seed=0):
    x = leaf(seed)
    with context:
        loss = function(x)
    return torch.autograd.grad(loss, x)[0]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def in_two_checkpoints(x, **options):
    def part(y):
        return y.sin().cos().tanh()

    return chain(checkpoint(part, checkpoint(part, x * 2, **options), **options))


def with_running_statistics(x):
    return chain(nn.BatchNorm1d(x.numel() // 2)((x * 2).view(2, -1)))


def with_sparse(x):
    return chain(torch.sparse.mm((x * 2).relu().to_sparse(), x.T[:, :64] * 3).repeat(1, 2))


def with_nested(x):
    nested = torch.nested.as_nested_tensor([x * 2, x[:9] * 3], layout=torch.jagged)
    return chain(nested.sin().values())


def with_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return chain(nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 128))(x).float())


class Marked(torch.Tensor):
    pass


class Doubles(torch.autograd.Function):
    """Fills its tensor after saving it, in a way that no version counter sees."""

    @staticmethod
    def forward(context, x):
        factor = torch.zeros_like(x)
        context.save_for_backward(factor)
        Doubles.factor = factor
        return x * 2

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0]


def filled_late(x):
    loss = chain(Doubles.apply(x))
    vars(Doubles)["factor"].data.fill_(2)
    del Doubles.factor
    return loss


GRAPHS = {
    "chain": chain,
    "in place": lambda x: chain((x * 2).relu_().mul(x).exp_()),
    "one storage": lambda x: chain(torch.mul(*(x.repeat(1, 2) + 1).chunk(2, dim=1))),
    "masks and indices": lambda x: chain(nn.functional.dropout(x.repeat(4, 1).sort().values)),
    "noise": lambda x: chain(nn.functional.rrelu(x * 2, training=True)),
    "complex": lambda x: chain((torch.complex(x, x * 2).conj() * torch.complex(x, x)).abs()),
    "running statistics": with_running_statistics,
    "sparse": with_sparse,
    "nested": with_nested,
    "subclass": lambda x: chain((x * 2).as_subclass(Marked).sin().as_subclass(torch.Tensor)),
    "autocast": with_autocast,
    "filled late": filled_late,
    "reentrant checkpoint": lambda x: in_two_checkpoints(x, use_reentrant=True),
    "checkpoint": lambda x: in_two_checkpoints(x, use_reentrant=False),
}


@pytest.mark.parametrize("is_inside", [False, True], ids=["after", "inside"])
@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_gradients_are_the_same(offload, moved, graph, is_inside):
    def run(context):
        torch.manual_seed(0)
        x = leaf()
        with context:
            loss = graph(x)
            if is_inside:
                loss.backward()
        if not is_inside:
            loss.backward()
        return x.grad

    assert_same(run(offload), run(IN_MEMORY))
    assert moved["read"]


VIEWS = {
    "transposed": lambda x: x.T,
    "with gaps": lambda x: x[3::2, 1::3],
    "expanded": lambda x: x[5].expand(7, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 8, 3),
    "one number": lambda x: x[7, 7],
    "conjugated": lambda x: x.conj(),
    "negated": lambda x: x.conj().imag,
    "another dtype": lambda x: x.view(torch.float32),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_comes_back_as_it_was(offload, moved, view):
    values = leaf(dtype=torch.complex64).detach()
    given = view(values.clone())
    address = given.data_ptr()
    with offload:
        node = (leaf(shape=()) * given).grad_fn
        del given
    back, expected = node._saved_other, view(values)
    assert len(moved["read"]) == 1
    assert_same(back, expected)
    for fact in ("stride", "storage_offset", "is_conj", "is_neg"):
        assert getattr(back, fact)() == getattr(expected, fact)()
    assert back.data_ptr() % 4096 == address % 4096


def test_a_storage_that_is_saved_several_times_moves_once(tmp_path, moved):
    def thrice(x):
        y = x + 1
        return chain(y * y.T.T + y[:1].sin(), 20)

    assert_same(
        gradient(thrice, offload_activations(tmp_path, "512K")), gradient(thrice, IN_MEMORY)
    )
    assert len(moved["write"]) == 21 - 3  # Three fit in half of the limit.
    assert len(moved["read"]) == len(set(moved["read"])) > 0


def test_what_would_free_no_memory_is_not_written(offload, moved, tmp_path):
    weight, frozen = nn.Parameter(leaf()), nn.Parameter(leaf(1), requires_grad=False)
    batch, disk = leaf(2).detach(), on_disk(leaf(3).detach(), Swap(tmp_path, "16M"))

    def run(context):
        x = leaf(shape=SHAPE[1:])
        with context:
            products = [x * each for each in (weight, weight[1:], frozen, batch, disk, disk[1:])]
            loss = sum(each.sum() for each in products).sin()
        return torch.autograd.grad(loss, [x, weight])

    assert_same(run(offload), run(IN_MEMORY))
    assert moved["write"] == []


def test_what_fits_in_half_the_limit_is_not_written(tmp_path, moved):
    gradient(chain, offload_activations(tmp_path, 18 * SIZE))
    assert moved["write"] == []


@pytest.mark.parametrize("shape", [(3,), SHAPE], ids=["kept", "offloaded"])
@pytest.mark.parametrize("through", [lambda y: y, lambda y: y[1:], torch.Tensor.detach])
def test_a_change_in_place_raises(offload, shape, through):
    with offload:
        y = leaf(shape=shape) + 1
        loss = y.sin().sum()
        through(y).add_(1)
        del y
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


def test_a_step_before_the_backward_pass_raises(offload):
    layer = nn.Linear(64, 256)
    with offload:
        loss = layer(leaf()).sum()
    nn.init.zeros_(layer.weight)
    with pytest.raises(RuntimeError, match=CHANGED):
        loss.backward()


def test_a_change_to_what_was_read_back_raises_and_is_saved_anew(offload, moved):
    with offload:
        old = (leaf() + 1).sin().grad_fn
    with offload:
        back = old._saved_self.detach().zero_()
        new = (leaf() * back).grad_fn
        del back
    with pytest.raises(RuntimeError, match=CHANGED):
        _ = old._saved_self
    assert not new._saved_other.any()
    assert len(moved["read"]) == 2


def test_a_storage_that_its_owner_frees_and_fills_again(offload):
    """As sharded training does with its weights."""
    x, weight = leaf(), leaf(1).detach()
    with offload:
        loss = (x * weight).sum()
        weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        loss.backward(retain_graph=True)
    weight.untyped_storage().resize_(SIZE)
    weight.data.fill_(3)
    assert torch.autograd.grad(loss, x)[0].eq(3).all()


def test_a_retained_graph_and_a_second_derivative(offload):
    def run(context):
        x = leaf()
        with context:
            loss = chain(x)
            first, again = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
            penalty = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return first, again, torch.autograd.grad(penalty, x)[0]

    assert_same(run(offload), run(IN_MEMORY))


def bytes_in_memory(offload):
    """Found apart from the pool's own records, but for writes whose tensors have gone."""
    blocks = [use.block for each in list(offload._pool._uses.values()) if (use := each())]
    return sum(b.nbytes for b in set(blocks) if b.memory is not None or b.is_reading)


@pytest.mark.parametrize("seed", range(4))
def test_micro_batches_in_any_order_stay_within_the_limit(tmp_path, store, seed):
    limit, chance = 8 * SIZE, random.Random(seed)
    offload, waiting, peaks = offload_activations(tmp_path, limit), [], []

    def watched(x):
        for _ in range(12):
            x = (x + 1).sin()
            x.register_hook(lambda _: peaks.append(bytes_in_memory(offload)))
            peaks.append(bytes_in_memory(offload))
        return x.sum()

    expected = [gradient(watched, IN_MEMORY, batch) for batch in range(6)]
    for batch in range(6):
        x = leaf(batch)
        with offload:
            waiting.append((watched(x), x, expected[batch]))
        while waiting and (batch == 5 or chance.random() < 0.4):
            loss, x, wanted = waiting.pop(chance.randrange(len(waiting)))
            assert_same(torch.autograd.grad(loss, x)[0], wanted)
    assert limit // 2 < max(peaks) <= limit + SIZE  # One is in use.
    assert len(store) == 0


def test_reads_start_before_their_tensors_are_needed(tmp_path, moved):
    x, started = leaf(), []
    with offload_activations(tmp_path, 8 * SIZE):
        y = x + 1
        for _ in range(30):
            y.register_hook(lambda _: started.append(len(moved["read"])))
            y = y.sin()
    y.sum().backward()
    kept = 30 - len(moved["read"])
    assert all(started[used - 1] >= used - kept + 3 for used in range(8, 27))
    assert moved["read"] == sorted(set(moved["read"]), reverse=True)


def test_what_an_operation_is_using_pushes_out_nothing_that_was_read(tmp_path, moved):
    offload, weight, nodes = offload_activations(tmp_path, 4 * SIZE), leaf(1), []
    with offload:
        nodes += [(weight[:] * (leaf() + 1)).grad_fn for _ in range(12)]
    while nodes:
        in_use = [nodes[-1]._saved_other]
        offload._pool._reads.drain()
        in_use.append(nodes.pop()._saved_self)
    assert sorted(moved["read"]) == sorted(set(moved["read"])) != []


def test_a_dropped_graph_gives_everything_back_with_no_collection(offload, store):
    gc.disable()
    try:
        with offload:
            small = leaf(shape=(3,)).exp()  # It saves its own output.
            loss = chain(leaf().exp()) + small.sum()
        assert len(store) == 9
        small = weakref.ref(small.untyped_storage())
        del loss
        assert (len(store), small(), offload._pool._uses) == (0, None, {})
    finally:
        gc.enable()


def test_steps_reuse_their_disk_space_which_goes_with_the_object(tmp_path, store):
    offload, sizes = offload_activations(tmp_path, SIZE), set()
    for _ in range(5):
        gradient(lambda x: chain(x.repeat(4, 1)), offload)
        sizes.add(store.stats()["disk_bytes"])
    assert len(sizes) == 1
    assert 32 * SIZE <= sizes.pop() < 48 * SIZE
    del offload
    assert store.stats()["disk_bytes"] <= 4 * SIZE


def test_threads_share_one_object(tmp_path):
    offload = offload_activations(tmp_path, 4 * SIZE)
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda seed: gradient(chain, offload, seed), range(9)))
    assert_same(results, [gradient(chain, IN_MEMORY, seed) for seed in range(9)])


def test_it_nests_and_ends_with_its_block(offload, tmp_path, moved):
    def nested(x):
        with offload, offload_activations(tmp_path, "1G"):
            x = x.exp().sin()
        return chain(x)

    expected = gradient(nested, IN_MEMORY)
    assert moved["write"] == []
    assert_same(gradient(nested, offload), expected)
    assert len(moved["write"]) == 8


def test_a_forked_child_is_refused_and_harms_nothing(offload):
    x = leaf()
    with offload:
        node = (x + 1).sin().grad_fn

    def child():
        with pytest.raises(RuntimeError, match="belongs to the process that made it"):
            _ = node._saved_self

    fork(child)()
    assert_same(node._saved_self, x + 1)


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="swap_dir does not exist"):
        offload_activations(tmp_path / "absent")
    with pytest.raises(TypeError, match="swap_dir must be a directory"):
        offload_activations(None)
    with pytest.raises(ValueError, match="memory_limit"):
        offload_activations(tmp_path, "plenty")


def test_ctrl_c_at_every_line(tmp_path, store):
    offload, x = offload_activations(tmp_path, 3 * SIZE), leaf()
    expected, losses = gradient(lambda x: chain(x, 5), IN_MEMORY), []

    def step():
        losses.append(chain(x, 5))
        torch.autograd.grad(losses[0], x, retain_graph=True)

    with offload:
        for place, error in at_every_line(step, press_ctrl_c, skipping=["_compat", "heap.py"]):
            with noting(place):
                assert isinstance(error, KeyboardInterrupt)
                loss = losses.pop() if losses else chain(x, 5)
                assert_same(torch.autograd.grad(loss, x)[0], expected)
    error = loss = None
    losses.clear()
    gc.collect()
    assert len(store) == 0


def test_a_signal_handler_may_run_a_step_of_its_own(tmp_path):
    offload, results = offload_activations(tmp_path, 3 * SIZE), []

    def step():
        with torch.enable_grad():
            results.append(gradient(lambda x: chain(x, 5), offload))

    with handling(signal.SIGUSR1, step) as send:
        through_every_line(step, send)
    assert len(results) > 20
    assert_same(results, [gradient(lambda x: chain(x, 5), IN_MEMORY)] * len(results))


def test_a_full_disk_raises_and_is_left_empty(may_mount, tmp_path):
    with formatted(tmp_path, "ext4", 16) as folder:
        offload = offload_activations(folder, SIZE)
        with pytest.raises(OSError, match="bytes") as caught:
            gradient(lambda x: chain(x.repeat(16, 1), 20), offload)
        assert caught.value.errno == errno.ENOSPC
        del caught
        (folder / "checkpoint").write_bytes(bytes(6 << 20))
        assert_same(gradient(chain, offload), gradient(chain, IN_MEMORY))
        del offload


@in_new_process
def test_a_failing_drive_raises_and_loses_nothing(tmp_path, device):
    offload, x = offload_activations(tmp_path, SIZE), leaf()
    expected = gradient(chain, IN_MEMORY)
    device.errno, device.bad_offset = errno.EIO, SIZE // 2
    with pytest.raises(OSError, match="Input/output error"), offload:
        y = x + 1
        node = y.sin().grad_fn
        del y
    assert_same(node._saved_self, x + 1)
    del node

    device.errno = 0
    with offload:
        loss = chain(x)
    device.errno = errno.EIO
    with pytest.raises(OSError, match="Input/output error"):
        torch.autograd.grad(loss, x, retain_graph=True)
    device.errno = 0
    assert_same(torch.autograd.grad(loss, x)[0], expected)

    # The forward pass does not wait for writes that fit, and their tensors can be used meanwhile.
    offload = offload_activations(tmp_path, 10 * SIZE)
    with device.stall():
        with offload:
            loss = chain(x)
        device.wait_until_busy()
        assert_same(torch.autograd.grad(loss, x)[0], expected)


@in_new_process
def test_the_process_stays_small(tmp_path):
    offload = offload_activations(tmp_path, "8M")
    gradient(chain, offload)
    before = memory_status("VmHWM")
    gradient(lambda x: chain(x.repeat(16, 1), 256), offload)  # 256 MiB.
    assert memory_status("VmHWM") - before < 100 << 20


def mapping_of(tensor):
    """Its entry in smaps."""
    for entry in re.split(r"\n(?=\w+-\w+ )", Path("/proc/self/smaps").read_text()):
        start, end = (int(each, 16) for each in entry.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return entry


@in_new_process
def test_large_tensors_of_the_backward_pass_get_room_in_huge_pages(tmp_path):
    offload = offload_activations(tmp_path, "8M")
    assert "[heap]" not in mapping_of(torch.empty(16 << 20))
    step = partial(gradient, lambda x: chain(x.repeat(16, 1), 128), offload)
    expected = step()
    with offload:
        pass
    tensors = [torch.empty(16 << 20) for _ in range(16)]  # Holes that the pass left fill first.
    marks = [" hg" in entry for entry in map(mapping_of, tensors) if "[heap]" in entry]
    assert marks and any(marks) == Path("/sys/kernel/mm/transparent_hugepage").exists()
    with ThreadPoolExecutor(1) as thread:  # Whose memory is not in that heap.
        assert_same(thread.submit(step).result(), expected)


@pytest.mark.parametrize("is_limited", [False, True])
@in_new_process
def test_heap_room_is_bounded_as_batches_grow(is_limited):
    if is_limited:
        resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
    before, heap = [memory_status(name) for name in ("VmSize", "VmHWM")], HeapTrimmer()
    for mib in range(64, 513, 32):
        keep_heap_room(mib << 20)
        heap.trim(0, 0)
    assert memory_status("VmSize") - before[0] < (8 if is_limited else 1800) << 20
    assert memory_status("VmHWM") - before[1] < 48 << 20


@pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:`gradient_checkpointing")
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_trainer_ends_with_the_same_weights(tmp_path, moved, monkeypatch, reentrant):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers = require("transformers")

    def train(context):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            n_layer=3, n_embd=64, n_head=2, vocab_size=99, bos_token_id=0, eos_token_id=0
        )
        model = transformers.GPT2LMHeadModel(config)
        examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (32, 32))]
        arguments = transformers.TrainingArguments(
            str(tmp_path / "run"),
            max_steps=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=reentrant is not None,
            gradient_checkpointing_kwargs={"use_reentrant": bool(reentrant)},
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        with context:
            transformers.Trainer(model, arguments, train_dataset=examples).train()
        return model.state_dict()

    assert_same(train(offload_activations(tmp_path, 2 * SIZE)), train(IN_MEMORY))
    assert moved["read"]


def test_a_streamed_model_saves_its_activations_and_none_of_its_weights(offload, moved, tmp_path):
    resident, streamed = twins(layers, tmp_path)

    def through(model):
        return lambda x: model(x.view(64, 256)).sum()

    expected = gradient(through(resident), IN_MEMORY)
    assert_same(gradient(through(streamed.requires_grad_(False)), offload), expected)
    assert len(moved["write"]) == 16
