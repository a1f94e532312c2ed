"""DiskTensor against plain tensors."""

import copy
import errno
import io
import operator
import pickle
import random
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint
from disk_support import in_memory, on_disk, use_tiny_pieces
from older_torch import REFUSES_ADDRESSES
from support import MIB, fork, in_new_process, memory_status

from tensorferry._disk.store import Swap
from tensorferry.torch import DiskTensor

VIEWS = {
    "transpose": lambda x, n: x.transpose(0, n % x.dim()),
    "narrow": lambda x, n: x[n % 3 : len(x) - n % 2],
    "step": lambda x, n: x[..., n % 2 :: 1 + n % 3],
    "select": lambda x, n: x.select(n % x.dim(), n % 2),
    "view": lambda x, n: x.view(-1),
    "reshape": lambda x, n: x.reshape(2, -1),
    "unsqueeze": lambda x, n: x.unsqueeze(n % (x.dim() + 1)),
    "diagonal": lambda x, n: x.diagonal(),
    "chunk": lambda x, n: x.chunk(2, -1)[n % 2],
    "unbind": lambda x, n: x.unbind()[-1],
    "data": lambda x, n: x.data,
    "conj": lambda x, n: x.conj(),
    "imag": lambda x, n: x.imag,
    "detach and t_": lambda x, n: x.detach().transpose_(0, -1),
    "clone": lambda x, n: x.clone(),
    "contiguous": lambda x, n: x.contiguous(),
    "cast": lambda x, n: x.to(torch.complex128 if x.is_complex() else torch.float64),
    "scaled": lambda x, n: x * 2,
    "deepcopy": lambda x, n: copy.deepcopy(x.resolve_conj()),
}
# Each gets a tensor, and another of its shape.
EDITS = {
    "zero_": lambda x, y: x.zero_(),
    "fill_": lambda x, y: x.fill_(torch.tensor(3)),
    "mul_": lambda x, y: x.mul_(-1),
    "add_": lambda x, y: x.add_(y, alpha=2),
    "add_ itself": lambda x, y: x.sub_(x),
    "broadcast": lambda x, y: x.add_(y[-1:]),
    "copy_": lambda x, y: x.copy_(y),
    "clamp_": lambda x, y: x.clamp_(-3, 5),
    "out=": lambda x, y: torch.add(y, 1, out=x),
    "masked_fill_": lambda x, y: x.masked_fill_(y == 2, 7),
    "mask": lambda x, y: x.__setitem__(x == 1, 9),
    "index": lambda x, y: x.__setitem__([0, -1], 4),
    "cumsum_": lambda x, y: x.copy_(x.cumsum(-1) == 0),
    "tril_": lambda x, y: x.tril_(),
    "halves": lambda x, y: x[: len(x) // 2].copy_(x[len(x) - len(x) // 2 :].flip(0)),
    "foreach": lambda x, y: torch._foreach_add_([x, x], [y, y], alpha=-1),
    "foreach of others": lambda x, y: torch._foreach_addcmul_([x], [y], [y], 0),
    "random": lambda x, y: x.random_(5, generator=torch.Generator().manual_seed(1)).mul_(0),
}
READS = {
    "sum": lambda x, y: [x.sum(), x.sum(0), x.sum(dim=None, keepdim=True)],
    "mean": lambda x, y: x.mean(),
    "norms": lambda x, y: [x.norm(), x.norm(1), x.norm(0), x.norm(float("inf"))],
    "foreach": lambda x, y: [*torch._foreach_norm([x, y]), *torch._foreach_mul([x, y], 2)],
    "extremes": lambda x, y: [x.max(), x.amin(), x.argmax(), *x.max(0)],
    "tests": lambda x, y: [x.any(), (x != 1).all(), x.count_nonzero(), x.isfinite()],
    "equal": lambda x, y: [torch.equal(x, y), torch.equal(x, x), torch.allclose(x, y)],
    "arithmetic": lambda x, y: [x + y, y - x, torch.where(x == 0, y, x), x * torch.tensor(0.5)],
    "expanded": lambda x, y: [x.expand(2, *x.shape) + 1, x.expand(2, *x.shape).flip(0)],
    "like": lambda x, y: [torch.zeros_like(x), torch.full_like(x, 2), x.new_ones(3)],
    "cat": lambda x, y: torch.cat([x, y]),
    "into memory": lambda x, y: torch.empty(x.shape, dtype=torch.complex128).copy_(x),
    "tolist": lambda x, y: x.tolist(),
    "pickle": lambda x, y: pickle.loads(pickle.dumps(x)),
    "bytes": lambda x, y: x.view(torch.uint8)[..., 1:].ne(77).sum() >= 0,
}
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.complex64]
SHAPES = [(6, 10), (2, 3, 20), (150,), (4, 70), (2, 2), (), (0, 3)]


@pytest.fixture
def swap(tmp_path):
    return Swap(tmp_path, "1M")


def small_numbers(shape, dtype, seed):
    """Whole ones, so that the order of a sum does not matter."""
    generator = torch.Generator().manual_seed(seed)
    parts = torch.randint(-3, 4, (2, *shape), generator=generator)
    return (parts[0] + 1j * parts[1] if dtype.is_complex else parts[0]).to(dtype)


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        ours, theirs = in_memory(ours).resolve_conj(), theirs.resolve_conj()
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def run_program(swap, dtype, draw, done):
    """Each step takes a view of, edits or reads one of the tensors so far, and its plain twin."""
    first = small_numbers(draw.choice(SHAPES), dtype, 0)
    twins = [(on_disk(first, swap), first)]
    for _ in range(25):
        table = draw.choice([VIEWS, EDITS, READS])
        name, number, at = draw.choice(list(table)), draw.randrange(12), draw.randrange(len(twins))
        ours, theirs = twins[at]
        their_other = our_other = number
        if table is not VIEWS:
            their_other = our_other = small_numbers(theirs.shape, theirs.dtype, number)
            our_other = on_disk(their_other, swap) if number % 2 else our_other
        try:
            table[name](copy.deepcopy(theirs), their_other)  # A failure may have changed it.
            expected = table[name](theirs, their_other)
        except (RuntimeError, IndexError, TypeError, ZeroDivisionError):
            continue
        done.append((at, theirs.shape, theirs.stride(), name, number))
        found = table[name](ours, our_other)
        if table is VIEWS:
            assert found.stride() == expected.stride() or found.numel() < 2 or 1 in found.shape
            twins.append((found, expected))
        elif table is EDITS and expected is theirs:
            assert found is ours
        elif table is READS:
            assert_same(found, expected)
    for twin in twins:
        assert_same(*twin)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_any_program_gives_what_plain_tensors_give(swap, monkeypatch, dtype):
    use_tiny_pieces(monkeypatch)
    steps = 0
    for seed in range(25):
        done = []
        try:
            with torch.inference_mode(seed % 4 == 3):
                run_program(swap, dtype, random.Random(f"{dtype} {seed}"), done)
        except BaseException as error:
            error.add_note(f"seed {seed}: {done}")
            raise
        steps += len(done)
    assert steps > 400


def test_mistakes_raise_as_in_torch_and_harm_nothing(swap, monkeypatch):
    use_tiny_pieces(monkeypatch)
    plain = torch.arange(200).view(10, 20)
    ours = on_disk(plain, swap)
    for mistake in [
        lambda x: x.mul_(0.5),
        lambda x: x.add_(torch.ones(3, dtype=torch.long)),
        lambda x: x.add_(torch.ones(2, 10, 20, dtype=torch.long)),
        lambda x: x[0].expand(5, 20).add_(1),
        lambda x: x.norm(),
        lambda x: x.t().view(-1),
        lambda x: x.as_strided((300,), (1,)),
    ]:
        for tensor in (plain, ours):
            with pytest.raises(RuntimeError):
                mistake(tensor)
    assert_same(ours, plain)
    with pytest.raises(TypeError, match="can't be made directly"):
        DiskTensor([1.0])


def test_overlapping_operands_are_read_before_any_is_written(swap, monkeypatch):
    use_tiny_pieces(monkeypatch)
    plain = torch.arange(1.0, 401).view(20, 20)
    ours = on_disk(plain, swap)
    assert_same(ours.add_(ours.t()), plain + plain.t())


@pytest.mark.filterwarnings("ignore:The number of elements in the out tensor")
def test_shapes_and_storages_change_in_place(swap):
    def run(x, other):
        x.unsqueeze_(0).squeeze_().t_()
        yield x.clone()
        x.t_().resize_(2, 3).mul_(2)
        yield x.clone()
        yield x.resize_(5, 4).view(-1)[:12].clone()
        yield torch.arange(30.0, out=x).clone()
        x.data = x.data.double().view(5, 6)
        yield x.add_(1).clone()
        x.data = torch.ones(7)
        yield x.add_(1).clone()
        x.set_(other).add_(1)
        yield other, x.is_set_to(other)

    plain, other = torch.arange(12.0).view(3, 4), torch.ones(50)
    ours = on_disk(plain, swap)
    assert_same(list(run(ours, on_disk(other, swap))), list(run(plain, other)))
    assert type(ours) is DiskTensor
    with pytest.raises(RuntimeError, match="use copy_"):
        ours.set_(other)


def test_autograd_and_operators_that_change_their_arguments_unannounced(swap):
    def run(weight, mean, variance):
        inputs = torch.arange(12.0).view(4, 3).requires_grad_()
        weight.requires_grad_()
        hidden = torch.nn.functional.linear(inputs, weight)
        normalized = torch.nn.functional.batch_norm(hidden, mean, variance, training=True)
        (normalized * hidden).sum().backward()
        stale = (inputs * mean).sum()
        mean[1:].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        return inputs.grad, weight.grad, mean, variance

    plain = [torch.arange(9.0).view(3, 3).cos(), torch.zeros(3), torch.ones(3)]
    assert_same(run(*(on_disk(each, swap) for each in plain)), run(*plain))


def test_conversions_and_copies(swap):
    plain = torch.arange(6.0).view(2, 3)
    ours = on_disk(plain, swap)
    assert ours.to("cpu") is ours.cpu() is ours.float() is ours
    assert (ours.numpy() == plain.numpy()).all()
    with pytest.raises(ValueError, match="read-only"):
        ours.numpy()[0] = 1
    with pytest.raises(BufferError):
        torch.from_dlpack(ours)
    assert f"{ours[1, 2]:.1f} {ours.expand(500, 2, 3)}" == (
        "5.0 DiskTensor(shape=(500, 2, 3), dtype=torch.float32, device='cpu')"
    )
    assert str(ours) == "DiskTensor([[0., 1., 2.],\n            [3., 4., 5.]])"

    ours.notes = ["kept"]
    whole, row = copy.deepcopy([ours, ours[1]])
    assert whole.notes == ["kept"]
    row.zero_()
    assert type(whole) is DiskTensor
    assert (whole.tolist(), ours.tolist()) == ([[0, 1, 2], [0, 0, 0]], plain.tolist())

    torch.save(ours, saved := io.BytesIO())
    assert b"tensorferry" not in saved.getvalue()
    assert_same(torch.load(io.BytesIO(saved.getvalue())), plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64])
def test_its_elements_are_numbers(swap, dtype):
    plain = torch.arange(3).to(dtype)
    ours = on_disk(plain, swap)
    for build in (torch.tensor, torch.as_tensor, plain.new_tensor):
        assert_same(build([ours[2], ours[0]]), plain[[2, 0]])
    for convert in (float, complex, int, operator.index):
        for part in (1, slice(2), slice(0)):
            try:
                expected = convert(plain[part])
            except (TypeError, ValueError, RuntimeError) as error:
                with pytest.raises(type(error)):
                    convert(ours[part])
            else:
                assert convert(ours[part]) == expected


@pytest.mark.slow
def test_a_compiled_function_may_use_one(swap):
    def edit(tensor):
        tensor.data = tensor.data + 1
        return (tensor.mul_(2)[1:] * 3).norm(), tensor[0].tolist()

    compiled = torch.compile(edit, backend="eager")
    for shape in [(2, 3), (5, 4), (600, 500)]:
        plain = torch.rand(shape)
        ours = on_disk(plain, swap)
        with warnings.catch_warnings(record=True) as caught:
            torch.testing.assert_close(compiled(ours), edit(plain), rtol=1e-4, atol=0)
        assert not [each for each in caught if "tensorferry" in str(each.message)]
        assert_same(ours, plain)


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_what_reaches_for_its_memory_raises(swap, path):
    ours, plain = on_disk(torch.ones(MIB), swap), torch.zeros(MIB)
    uses = [
        ours.data_ptr,
        ours.share_memory_,
        lambda: ours[1:].apply_(abs),
        lambda: torch.utils.dlpack.to_dlpack(ours),
        lambda: safetensors.torch.save_file({"x": ours}, path),
    ]
    message = "no memory|data pointer"
    if REFUSES_ADDRESSES:
        plain.data = ours.clone()  # torch gives a subclass no say in this.
        uses += [plain.sum, lambda: torch.empty(0).set_(ours.untyped_storage()).sum()]
        message = "no memory to point at.*copy_"
    for use in uses:
        with pytest.raises(RuntimeError, match=message):
            use()
    assert not ours.is_shared()
    assert ours.sum() == MIB


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_the_stock_async_save_stores_its_values_or_names_our_writer(swap, path):
    """Later releases copy a subclass's attributes on to an empty tensor, in place of its values."""
    ours, found = on_disk(torch.ones(9), swap), {"x": torch.zeros(9)}
    try:
        torch.distributed.checkpoint.async_save({"x": ours}, checkpoint_id=path).result()
    except TypeError as error:
        assert "storage_writer=tensorferry.dcp.Writer" in str(error)
        assert not (path / ".metadata").exists()
    else:
        torch.distributed.checkpoint.load(found, checkpoint_id=path)
        assert found["x"].sum() == 9


def test_an_operation_that_passes_the_limit_warns_once(swap):
    ours = on_disk(torch.ones(MIB), swap)
    with warnings.catch_warnings(action="error"):
        ours.mul_(2).half().norm()
        ours[:1000].sort()
    with pytest.warns(
        RuntimeWarning, match=r"cumsum\(\) reads 4,194,304 bytes.* 1,048,576"
    ) as seen:
        for tensor in (ours, ours, ours.clone()):
            assert tensor.cumsum(0)[-1] == 2 * MIB
    assert len(seen) == 1


def test_disk_space_goes_with_the_last_view(swap):
    part = (on_disk(torch.ones(3 * MIB), swap) * 2)[5:]
    assert swap.store.stats()["live_bytes"] == 12 * MIB
    del part
    assert swap.store.stats()["live_bytes"] == 0


@in_new_process
def test_errors_and_forks(tmp_path, device):
    (tmp_path / "other").mkdir()
    ours, other = (on_disk(torch.ones(MIB), Swap(tmp_path / name, "8M")) for name in ("", "other"))

    def child():
        with pytest.raises(RuntimeError, match="process that made it"):
            ours.sum()
        assert "shape=(2,)" in repr(ours[:2])

    fork(child)()
    device.errno = errno.EIO
    for use in (ours.sum, other.zero_):
        with pytest.raises(OSError, match="Input/output error"):
            use()
    device.errno = 0
    assert ours.sum() == MIB
    for use in (other.sum, other.tolist, other.clone, lambda: copy.deepcopy(other)):
        with pytest.raises(RuntimeError, match="half updated, because an edit ended with OSError"):
            use()


@pytest.mark.slow
@in_new_process
def test_the_operations_that_matter_are_bounded_in_memory(tmp_path):
    swap, shape = Swap(tmp_path, "16M"), (8192, 8192)
    small = on_disk(torch.ones(MIB), swap)
    ours = small[:1].expand(shape).contiguous()
    small.mul_(2).half().norm()

    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    with warnings.catch_warnings(action="error"):
        ours.t().mul_(3)
        ours[:, ::2].zero_()
        halved = (ours / 2).to(torch.bfloat16)
        assert halved.abs().max() == 1.5
        assert torch._foreach_norm([ours], float("inf"))[0] == 3
        assert ours.norm().item() == pytest.approx(3 * 8192 / 2**0.5, rel=1e-3)
        assert torch.equal(copy.deepcopy(ours), ours)
    assert (grown := memory_status("VmHWM") - before) <= 64 * MIB, grown / MIB
