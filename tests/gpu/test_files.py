import contextlib

import pytest
import torch
from tensors import MIB, as_bytes, random_bytes, random_floats

import tensorferry as ferry
import tensorferry.torch


def file_holds(path, *tensors):
    return path.read_bytes() == b"".join(map(as_bytes, tensors))


@pytest.mark.parametrize("size", [0, 1, 4096, 5 * MIB + 3])
def test_any_size_address_and_offset(device, other_device, engine, path, size):
    data = random_bytes(size + 7)
    for shift, offset in [(0, 0), (3, 0), (0, 4099), (7, 7)]:
        source = data.to(device)[shift : shift + size]
        target = torch.zeros(size + 2, dtype=torch.uint8, device=other_device)
        with ferry.File(path, "w", engine=engine) as file:
            file.write(source, offset)
            assert file.read(target[1:-1], offset, validate=True).wait() == size
        zero = torch.zeros(1, dtype=torch.uint8)
        assert torch.equal(target.cpu(), torch.cat([zero, data[shift : shift + size], zero]))
        assert file_holds(path, zero.expand(offset if size else 0), source)


VIEWS = {
    "transposed": lambda tensor: tensor.t(),
    "columns": lambda tensor: tensor[:, 5:40],
    "stepped": lambda tensor: tensor[::3, ::2],
    "conjugated": lambda tensor: tensor.conj(),
    "negated": lambda tensor: tensor.conj().imag,
    "scalar": lambda tensor: tensor[3, 4],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(device, engine, path, view):
    data = random_floats(70, 90, dtype=torch.complex64)
    ferry.write(path, view(data.to(device)), engine=engine)
    assert file_holds(path, view(data))
    expected = random_floats(70, 90, dtype=torch.complex64, seed=1)
    target = expected.to(device, copy=True)
    ferry.read(path, view(target), engine=engine)
    view(expected).copy_(view(data))
    assert torch.equal(target.cpu(), expected)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (1, 0, 2, 3), (3, 2, 1, 0)])
def test_permuted_weights_of_several_blocks(device, engine, path, order):
    data = random_floats(256, 256, 3, 3)
    back = [order.index(axis) for axis in range(4)]
    source = data.permute(order).contiguous().to(device).permute(back)
    target = torch.zeros_like(source)
    assert target.stride() == source.stride() != data.stride()
    ferry.write(path, source, engine=engine)
    assert file_holds(path, data)
    ferry.read(path, target, engine=engine)
    assert torch.equal(target.cpu(), data)


def test_a_write_follows_the_current_stream(device, engine, path, side_stream, copy_late):
    data = random_bytes(4 * MIB)
    source, result = data.to(device), torch.zeros_like(data, device=device)
    copy_late(result, source)
    ferry.write(path, result, engine=engine)
    assert file_holds(path, data)


def test_a_read_follows_the_current_stream(device, engine, path, side_stream, copy_late):
    old, new = random_bytes(4 * MIB, 1), random_bytes(4 * MIB, 2)
    ferry.write(path, new)
    tensor, snapshot = old.to(device, copy=True), torch.zeros_like(old, device=device)
    copy_late(snapshot, tensor)
    ferry.read(path, tensor, engine=engine)
    assert torch.equal(snapshot.cpu(), old)
    assert torch.equal(tensor.cpu(), new)


def test_parts_of_a_registered_tensor(device, path):
    """Large enough to span several of the chunks in which torch may map its memory."""
    data = random_bytes(MIB)
    ferry.write(path, data)
    pool = torch.zeros(48 * MIB, dtype=torch.uint8, device=device)
    registration = ferry.registered(pool) if pool.is_cuda else contextlib.nullcontext()
    with ferry.Engine() as engine, registration:
        for start in (0, 19 * MIB + 4096, 47 * MIB):
            part = ferry.read(path, pool[start : start + MIB], engine=engine)
            assert torch.equal(part.cpu(), data)
        assert "regist" not in engine.gds_reason
        goes_direct = pool.is_cuda and not engine.gds_reason
        assert engine.stats()["gds_bytes"] == (3 * MIB if goes_direct else 0)


def test_a_read_counts_as_a_change_for_autograd(device, path):
    ferry.write(path, random_floats(5))
    parameter = torch.nn.Parameter(torch.zeros(5, device=device))
    version = parameter._version
    ferry.read(path, parameter)
    assert parameter._version > version
    assert file_holds(path, parameter)


def test_store(device, other_device, engine, tmp_path, side_stream, copy_late):
    directories = [tmp_path / "a", tmp_path / "b"]
    for directory in directories:
        directory.mkdir()
    values = {
        "large": random_bytes(20 * MIB + 5),
        "small": random_floats(3),
        "strided": random_floats(300, 200).t(),
    }
    with ferry.Store(directories, engine=engine) as store:
        for key, value in values.items():
            store.put(key, value.to(device))
        for key, value in values.items():
            for home in (other_device, "cpu"):
                target = torch.zeros_like(value, device=home)
                store.get(key, target).wait()
                assert torch.equal(target.cpu(), value), key

        source = values["large"].to(device)
        late, target = torch.zeros_like(source), torch.zeros_like(values["large"])
        copy_late(late, source)
        store.put("late", late)
        store.get("late", target).wait()
        assert torch.equal(target, values["large"])


def test_writer(device, engine, path, side_stream, copy_late):
    parts = [random_bytes(3), random_bytes(5 * MIB + 1), random_floats(40, 30).t()]
    late = random_bytes(1000)
    with ferry.Writer(path, engine=engine, buffer_size="1M") as writer:
        for part in parts:
            tensor = part.to(device, copy=True)
            assert writer.write(tensor) == part.nbytes
            tensor.zero_()  # The writer is done with it.
            writer.write(part)
        source, result = late.to(device), torch.zeros_like(late, device=device)
        copy_late(result, source)
        writer.write(result)
    assert file_holds(path, *(part for part in parts for _ in range(2)), late)


def test_a_device_that_the_engine_cannot_reach_goes_through_torch(device, path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.0")  # ROCm's tensors say that they are CUDA's.
    data = random_floats(70, 90)
    targets = [torch.zeros(90, 70, device=device).t() for _ in range(3)]
    ferry.write(path, data.to(device))
    ferry.read(path, targets[0])
    with ferry.File(path) as file:
        file.read_many([(targets[1], 0), (bytearray(1), 0)])
        with pytest.raises(EOFError):
            file.read(untouched := torch.zeros(70, 91, device=device)).wait()
    with ferry.Store(path.parent) as store:
        store.put(0, data.to(device))
        store.get(0, targets[2]).wait()
    tensorferry.torch.save_file({"data": data.to(device)}, path)
    targets.append(tensorferry.torch.load_file(path, device)["data"])
    assert all(each.device == device and torch.equal(each.cpu(), data) for each in targets)
    assert not untouched.cpu().any()


def test_a_failed_copy_through_torch_is_never_silent(device, path, monkeypatch):
    monkeypatch.setattr("tensorferry._torch_memory.engine_reaches", lambda device: False)
    monkeypatch.setattr("tensorferry._torch_memory.HostBounce.deliver", lambda bounce: 1 / 0)
    # A subclass, so that the device is asked about even if it is the CPU.
    target = torch.zeros(1, device=device).as_subclass(type("Subclass", (torch.Tensor,), {}))
    path.write_bytes(bytes(4))
    with pytest.raises(ZeroDivisionError):
        ferry.read(path, target)
    with pytest.raises(ZeroDivisionError), ferry.File(path) as file:
        file.read(target)
    with pytest.raises(ZeroDivisionError), ferry.Store(path.parent) as store:
        store.put(0, bytes(4))
        store.get(0, target)
