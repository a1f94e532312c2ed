"""CUDA tensors on the simulated driver, with the calls that DeepSpeed makes on a GPU."""

import os

from fake_gpu import on_fake_gpu
from support import MIB, noise, require


@on_fake_gpu
def test_handles_with_cuda_tensors(gpu, path):
    torch = require("torch")
    require("fake_torch").install(gpu)
    from tensorferry.deepspeed._async_io import aio_handle
    from tensorferry.deepspeed._gds import gds_handle

    def on_host(data):
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def contents(tensor):
        return tensor.cpu().numpy().tobytes()

    reader, writer = (gds_handle(MIB, 8, False, True, 4) for _ in range(2))
    assert (reader.get_intra_op_parallelism(), reader.get_alignment()) == (4, 512)

    # The parameter swapper: one pool, pinned through one handle and used through both.
    data = noise(2 * MIB)
    pool = on_host(data + bytes(2 * MIB)).to("cuda")
    assert reader.pin_device_tensor(pool) is True
    assert gpu.count("registered_buffers") == 1
    assert (writer.async_pwrite(pool[: 2 * MIB], str(path), 0), writer.wait()) == (0, 1)
    assert (reader.async_pread(pool[2 * MIB :], str(path), 0), reader.wait()) == (0, 1)
    assert (path.read_bytes(), contents(pool)) == (data, data * 2)
    assert [each._engine.stats()["gds_bytes"] for each in (reader, writer)] == [2 * MIB] * 2
    assert writer.unpin_device_tensor(pool) is True
    assert gpu.count("registered_buffers") == 0

    # The fast checkpoint writer: a descriptor, and a size that is not a multiple of a page.
    data = noise(4608, 1)
    buffer = writer.new_pinned_device_tensor(1152, torch.empty(0))
    assert (buffer.dtype, buffer.shape, buffer.is_cuda) == (torch.float32, (1152,), True)
    assert gpu.count("registered_buffers") == 1
    buffer.copy_(on_host(data).view(torch.float32))
    path.unlink()
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    assert (writer.async_pwrite(buffer, fd, 512), writer.wait()) == (0, 1)
    assert path.read_bytes() == bytes(512) + data
    assert writer.free_pinned_device_tensor(buffer) is True
    assert gpu.count("registered_buffers") == 0

    host = reader.new_cpu_locked_tensor(4608, torch.empty(0, dtype=torch.uint8))
    assert (reader.sync_pread(host, str(path), 512), contents(host)) == (1, data)

    # To an aio_handle a CUDA tensor is not pinned, so it may change at once.
    handle, source = aio_handle(), on_host(noise(4608, 2)).to("cuda")
    assert not handle.is_pinned(source)
    handle.async_pwrite(source, str(path))
    source.zero_()
    assert (handle.sync_pread(source, str(path)), contents(source)) == (2, noise(4608, 2))
