"""A request succeeds whole or says why not, even if nobody waits for it."""

import errno
import os
import resource
import sys

import pytest
from support import KIB, MIB, device_variables, in_new_process, is_borrowed, noise, run_python

import tensorferry as ferry


@in_new_process
def test_file_size_limit_is_raised_by_the_wait(backend, path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    with ferry.File(path, "w", engine=ferry.Engine(backend=backend)) as file:
        request = file.write(bytes(4 * MIB))
        with pytest.raises(OSError) as caught:
            request.wait()
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))


@in_new_process
def test_short_transfers_are_completed(device, path):
    device.most_bytes = 4 * KIB
    data = noise(MIB + 1)
    with ferry.Engine(backend="threads", direct=True) as engine:
        ferry.write(path, data, engine=engine)
        assert ferry.read(path, bytearray(len(data)), engine=engine) == data
        assert engine.stats()["retries"] > 0
    assert path.read_bytes() == data


@in_new_process
def test_failed_read_names_errno_path_and_offset(device, path):
    ferry.write(path, noise(MIB))
    device.bad_offset, device.errno = 512 * KIB, errno.EIO
    into = bytearray(MIB)
    with ferry.File(
        path, engine=ferry.Engine(backend="threads", direct=True, block_size="64K")
    ) as file:
        request = file.read(memoryview(into)[1:])
        for _ in range(2):
            with pytest.raises(OSError, match="offset 524288") as caught:
                request.wait()
            error = caught.value
            assert (error.errno, error.filename, error.offset) == (errno.EIO, str(path), 512 * KIB)
        assert not is_borrowed(into)
        assert file.read(bytearray(100)).wait() == 100


@pytest.mark.parametrize("finish", ["sync", "close"])
@in_new_process
def test_failed_write_that_nobody_waited_for(device, path, finish):
    device.errno = errno.ENOSPC
    with ferry.File(path, "w") as file:
        request = file.write(bytes(MIB))
        while not request.done():
            os.sched_yield()
        assert request.cancel() is False
        with pytest.raises(OSError) as caught:
            getattr(file, finish)()
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
        assert file.closed == (finish == "close")


@in_new_process
def test_dropped_file_reports_only_unseen_failures(device, path):
    reports = []
    sys.unraisablehook = lambda report: reports.append(report.exc_value.errno)
    device.errno = errno.ENOSPC
    with pytest.raises(OSError):
        ferry.File(path, "w").write(bytes(MIB)).wait()
    assert reports == []
    ferry.File(path, "w").write(bytes(MIB))
    assert reports == [errno.ENOSPC]


@pytest.mark.parametrize("error", [0, errno.ENOSPC])
def test_exit_finishes_pending_writes_or_reports_them(faulty_device_library, path, error):
    code = f"""
        import atexit, ctypes, sys, support, tensorferry
        device = support.FaultyDevice()
        device.stalled, device.errno = True, {error}
        atexit.register(setattr, device, "stalled", False)
        file = tensorferry.File(sys.argv[1], "w")
        file.write(support.noise(8 << 20))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))  # It is never collected.
        """
    child = run_python(code, path, **device_variables(faulty_device_library))
    assert child.returncode == 0
    if error:
        assert child.stderr.count(os.strerror(error)) == 1
        assert str(path) in child.stderr
    else:
        assert child.stderr == ""
        assert path.read_bytes() == noise(8 * MIB)


@in_new_process
def test_validate_catches_a_lying_device(device, path):
    data = noise(MIB)
    ferry.write(path, data)
    with ferry.File(path, "r+") as file:
        device.loses_writes = True
        assert file.write(bytes(MIB)).wait() == MIB
        for lie in [
            lambda: ferry.write(path, data, validate=True),
            lambda: file.write(bytes(MIB), validate=True).wait(),
            lambda: file.write_many([(bytes(MIB), 0)], validate=True).wait(),
        ]:
            with pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
                lie()
        for lie in [
            lambda: ferry.read(path, bytearray(MIB), validate=True),
            lambda: file.read_many([(bytearray(MIB), 0)], validate=True).wait(),
        ]:
            device.garbles_a_read = True
            with pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
                lie()


@in_new_process
def test_failed_sync_is_final(device, path):
    file = ferry.File(path, "w")
    file.write(b"data")
    device.fsync_errno = errno.EIO
    for finish in [file.sync, file.sync, file.close]:
        with pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
            finish()
        device.fsync_errno = 0
