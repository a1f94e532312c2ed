import gc
import weakref

import pytest
from support import MIB, device_variables, noise, require, run_python

import tensorferry as ferry

torch = require("torch")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.permute(2, 0, 1),
    "stepped": lambda t: t[1::2, :, ::3],
    "tail": lambda t: t[5:],
    "scalar": lambda t: t[1, 2, 3],
    "empty": lambda t: t[:, :0],
}
LAZY_VIEWS = {
    "conj": lambda t: t.conj(),
    "conj transposed": lambda t: t.mH,
    "neg": lambda t: t.conj().imag,
    "neg scalar": lambda t: t.conj().imag[0, 0],
    "neg complex": torch._neg_view,
    "neg conj": lambda t: torch._neg_view(t.conj()),
}


def random_tensor(dtype, seed=0):
    data = bytearray(noise(31 * 17 * 13 * dtype.itemsize, seed))
    return torch.frombuffer(data, dtype=dtype).reshape(31, 17, 13).clone()


def bytes_of(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.complex128], ids=str
)
def test_views_move_in_row_major_order(path, dtype, view):
    source = view(random_tensor(dtype))
    ferry.write(path, source, durable=False)
    assert path.read_bytes() == bytes_of(source)

    base, expected = random_tensor(dtype, seed=1), random_tensor(dtype, seed=1)
    view(expected).copy_(source)
    ferry.read(path, view(base))
    assert bytes_of(base) == bytes_of(expected)


def test_bool(path):
    source = torch.arange(1000) % 3 == 0
    ferry.write(path, source)
    assert torch.equal(ferry.read(path, torch.empty_like(source)), source)


@pytest.mark.parametrize("view", LAZY_VIEWS.values(), ids=LAZY_VIEWS)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_lazy_signs_move_as_logical_values(path, dtype, view):
    source = view(torch.randn(300, 70, dtype=dtype, generator=torch.Generator().manual_seed(0)))
    assert source.is_conj() or source.is_neg()
    ferry.write(path, source, validate=True)
    assert path.read_bytes() == bytes_of(source)
    into = ferry.read(path, view(torch.zeros(300, 70, dtype=dtype)), validate=True)
    assert torch.equal(into, source)


def test_parameters_and_inference_tensors(path):
    parameter = torch.nn.Parameter(torch.arange(10.0))
    ferry.write(path, parameter * 2)
    assert ferry.read(path, parameter) is parameter
    assert parameter.requires_grad
    with torch.inference_mode():
        frozen = torch.empty(10)
    assert ferry.read(path, frozen).tolist() == parameter.tolist() == list(range(0, 20, 2))


def test_autograd_notices_a_read_but_not_a_write(path):
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * weight).sum()
    ferry.write(path, weight)
    loss.backward(retain_graph=True)
    ferry.read(path, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_plain_subclass_is_a_tensor(path):
    class Tagged(torch.Tensor):
        pass

    ferry.write(path, torch.arange(4, dtype=torch.uint8).as_subclass(Tagged))
    assert path.read_bytes() == bytes(range(4))


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        return NotImplemented


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse_coo"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse_csr"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "Wrapper"),
        (lambda: torch._neg_view(torch.arange(2)), "resolve_neg"),
    ],
)
def test_tensors_without_plain_host_memory_are_refused_by_name(path, make, name):
    with pytest.raises(TypeError, match=name):
        ferry.write(path, make())
    assert not path.exists()


@pytest.mark.parametrize("kept_bytes", [0, 399])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[5:]])
def test_shrunken_storage_is_refused(path, view, kept_bytes):
    tensor = view(torch.zeros(10, 10))
    tensor.untyped_storage().resize_(kept_bytes)
    with pytest.raises(ValueError, match="storage"):
        ferry.write(path, tensor)


def test_expanded_tensor_is_a_source_but_no_destination(path):
    expanded = torch.arange(5).expand(3, 5)
    ferry.write(path, expanded)
    assert path.read_bytes() == bytes_of(expanded)
    with pytest.raises(ValueError, match="overlap"):
        ferry.read(path, expanded)


def test_request_holds_the_storage_that_it_began_with(faulty_device_library, path):
    # Tensors this large are unmapped when freed, so a stale address would fault.
    code = """
        import sys, support, tensorferry, torch
        tensors = [torch.full((40 << 20,), n, dtype=torch.uint8) for n in range(3)]
        with tensorferry.File(sys.argv[1], "w") as file, support.FaultyDevice().stall():
            for n in range(3):
                file.write(tensors[n], n * (40 << 20))
            tensors[0].data = torch.empty(0, dtype=torch.uint8)
            tensors[1].set_()
            del tensors[2]
        """
    child = run_python(code, path, **device_variables(faulty_device_library))
    assert child.returncode == 0, child.stderr
    assert path.read_bytes() == b"".join(bytes([n]) * 40 * MIB for n in range(3))


def test_storage_can_be_freed_after_a_transfer(path):
    tensor = torch.ones(1000)
    with ferry.File(path, "w") as file:
        request = file.write(tensor)
    storage = weakref.ref(tensor.untyped_storage().resize_(0))
    del tensor
    gc.collect()
    assert storage() is None
    assert request.wait() == 4000


def test_batch_of_20_000_tensors(path):
    source = torch.arange(20_000 * 25, dtype=torch.int32).reshape(20_000, 25)
    rows = [torch.empty(25, dtype=torch.int32) for _ in source]
    with ferry.File(path, "w") as file:
        file.write_many((row, 100 * index) for index, row in enumerate(source))
        file.read_many((row, 100 * index) for index, row in enumerate(rows)).wait()
    assert torch.equal(torch.stack(rows), source)


@pytest.mark.parametrize(
    "wrap",
    [
        torch.from_dlpack,
        lambda buffer: torch.from_dlpack(buffer.__dlpack__()),
        lambda buffer: torch.frombuffer(buffer, dtype=torch.uint8),
    ],
)
def test_tensor_over_empty_moves_without_a_copy(path, wrap):
    tensor = wrap(ferry.empty(4 * MIB)).view(torch.bfloat16).fill_(1.5)
    with ferry.Engine(direct=True) as engine:
        ferry.write(path, tensor, engine=engine)
        assert engine.stats()["zero_copy_bytes"] == 4 * MIB
    assert path.read_bytes() == bytes_of(tensor)
