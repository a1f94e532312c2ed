"""gds_handle on the simulated driver, with the calls that DeepSpeed makes on a GPU."""

import ctypes
import os
from types import SimpleNamespace

from fake_gpu import on_fake_gpu
from support import MIB, noise, require


def fake_cuda_tensors(torch, gpu):
    """torch can't run on the simulated driver, so its memory is dressed up as CUDA tensors."""

    def on_device(size):
        memory = (ctypes.c_char * size).from_address(gpu.alloc(0, size, False))
        return torch.frombuffer(memory, dtype=torch.uint8).as_subclass(CudaTensor)

    class CudaTensor(torch.Tensor):
        is_cpu, is_cuda = False, True

        def new_empty(self, count, device):
            assert device == "cuda"
            return on_device(count * self.element_size()).view(self.dtype)

    torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=0)
    return on_device


@on_fake_gpu
def test_gds_handle(gpu, path):
    torch = require("torch")
    from tensorferry.deepspeed._gds import gds_handle

    on_device = fake_cuda_tensors(torch, gpu)
    reader, writer = (gds_handle(MIB, 8, False, True, 4) for _ in range(2))
    assert (reader.get_intra_op_parallelism(), reader.get_alignment()) == (4, 512)

    def contents(tensor):
        return gpu.contents(tensor.data_ptr(), tensor.nbytes)

    # The parameter swapper: one pool, pinned through one handle and used through both.
    pool, data = on_device(4 * MIB), noise(2 * MIB)
    assert reader.pin_device_tensor(pool) is True
    assert gpu.count("cuFileBufRegister") == 1
    contents(pool)[: 2 * MIB] = data
    with gpu.stalled():  # Returns although the GPU is busy: the source is not copied first.
        assert writer.async_pwrite(pool[: 2 * MIB], str(path), 0) == 0
    assert writer.wait() == 1
    assert reader.async_pread(pool[2 * MIB :], str(path), 0) == 0
    assert reader.wait() == 1
    assert (path.read_bytes(), contents(pool)) == (data, data * 2)
    assert [each._engine.stats()["gds_bytes"] for each in (reader, writer)] == [2 * MIB] * 2
    assert writer.unpin_device_tensor(pool) is True
    assert gpu.count("cuFileBufDeregister") == 1

    # The fast checkpoint writer: a descriptor, and a size that is not a multiple of a page.
    buffer = writer.new_pinned_device_tensor(1152, on_device(4).view(torch.float32))
    assert (buffer.dtype, buffer.shape, gpu.count("cuFileBufRegister")) == (
        torch.float32,
        (1152,),
        2,
    )
    contents(buffer)[:] = noise(4608, 1)
    path.unlink()
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    assert (writer.async_pwrite(buffer, fd, 512), writer.wait()) == (0, 1)
    assert path.read_bytes() == bytes(512) + noise(4608, 1)
    assert writer.free_pinned_device_tensor(buffer) is True
    assert gpu.count("cuFileBufDeregister") == 2

    host = reader.new_cpu_locked_tensor(4608, torch.empty(0, dtype=torch.uint8))
    assert reader.sync_pread(host, str(path), 512) == 1
    assert host.numpy().tobytes() == noise(4608, 1)
