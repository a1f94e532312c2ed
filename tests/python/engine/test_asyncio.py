import asyncio
import errno
import gc
import threading

import pytest
from support import MIB, count_descriptors, count_threads, in_new_process, is_borrowed, noise

import tensorferry as ferry


def test_await_gives_the_outcome(engine, path):
    data = noise(MIB)

    async def main():
        with ferry.File(path, "w", engine=engine) as file:
            request = file.write(data)
            assert await request == await request == MIB
            pieces = [bytearray(1024) for _ in range(1024)]
            reads = [file.read(into, index * 1024) for index, into in enumerate(pieces)]
            assert await asyncio.gather(*reads) == [1024] * 1024
            assert b"".join(pieces) == data
            with pytest.raises(EOFError):
                await file.read(bytearray(2), MIB - 1)

    asyncio.run(main())


@in_new_process
def test_a_loop_needs_one_descriptor_and_no_threads(device, path):
    async def main():
        with device.stall():
            requests = [file.write(bytes(4096)) for _ in range(500)]
            device.wait_until_busy()
            gc.collect()  # Or the last loop's descriptor could go between the two counts.
            descriptors, threads = count_descriptors(), count_threads()
            everything = asyncio.gather(*requests)
            await asyncio.sleep(0.02)
            assert not everything.done()
            assert (count_descriptors(), count_threads()) == (descriptors + 1, threads)
        assert await everything == [4096] * 500

    with ferry.File(path, "w") as file:
        descriptors = count_descriptors()
        for _ in range(3):
            asyncio.run(main())
        gc.collect()
        assert count_descriptors() == descriptors


@in_new_process
def test_cancelling_the_task_cancels_the_request(device, path):
    async def main():
        source = bytearray(8 * MIB)
        with ferry.File(path, "w") as file:
            with device.stall():
                request = file.write(source)
                device.wait_until_busy()
                task = asyncio.ensure_future(request)
                await asyncio.sleep(0)
                for _ in range(2):
                    task.cancel()
                    await asyncio.sleep(0.05)
                    assert not task.done()  # The device still has the memory.
            with pytest.raises(asyncio.CancelledError):
                await task
            assert not is_borrowed(source)
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ECANCELED):
            request.wait()

    asyncio.run(main())


@in_new_process
def test_two_loops_await_one_request(device, path):
    async def watch():
        asyncio.get_running_loop().call_soon(watching.wait)
        outcomes.append(await request)

    outcomes, watching = [], threading.Barrier(3)
    threads = [threading.Thread(target=asyncio.run, args=(watch(),)) for _ in range(2)]
    with ferry.File(path, "w") as file, device.stall():
        request = file.write(bytes(MIB))
        for thread in threads:
            thread.start()
        watching.wait()
    for thread in threads:
        thread.join()
    assert outcomes == [MIB, MIB]


@in_new_process
def test_request_outlives_the_loop_that_awaited_it(device, path):
    async def begin_waiting():
        next(request.__await__())

    with ferry.File(path, "w") as file:
        with device.stall():
            request = file.write(bytes(MIB))
            asyncio.run(begin_waiting())
            gc.collect()
        assert request.wait() == MIB
