"""CUDA memory in the binding, on the simulated driver. The tests with torch are in tests/gpu."""

import asyncio
import errno
import gc
import os
import subprocess
import sys

import fake_gpu
import pytest
from fake_gpu import on_fake_gpu
from support import KIB, MIB, eventually, fork, noise, require, run_python

import tensorferry as ferry

SIZE = 2 * MIB + 777


@pytest.mark.parametrize("device", ["simulated", "cpu"])
def test_the_suite_for_real_gpus(device, tmp_path):
    """On the CPU too, where torch is all its own, to prove the tests themselves."""
    require("torch")
    suite = [fake_gpu.ROOT / "tests/gpu", f"--device={device}", f"--basetemp={tmp_path / 'suite'}"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *suite],
        env=os.environ | {"FAKE_GPU_LIBRARIES": str(fake_gpu.libraries())},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr


def test_host_memory_loads_neither_library(path):
    code = """
        import sys
        import tensorferry as ferry
        with ferry.Engine() as engine:
            ferry.write(sys.argv[1], b"host", engine=engine)
            assert (engine.gds, engine.gds_reason) == (None, "")
        assert ferry.read(sys.argv[1], bytearray(4)) == b"host"
        assert "libcu" not in open("/proc/self/maps").read()
        ferry.Engine(gds=True)
        maps = open("/proc/self/maps").read()
        assert "libcuda.so.1" in maps and "libcufile.so.0" in maps
        """
    child = run_python(code, path, **fake_gpu.variables())
    assert (child.returncode, child.stderr) == (0, "")


def test_nothing_links_to_cuda():
    linked = subprocess.run(["ldd", ferry._native.__file__], capture_output=True, text=True).stdout
    assert "libc.so" in linked
    assert "libcu" not in linked


@pytest.mark.parametrize("name", ["libcuda.so.1", "libcufile.so.0"])
def test_insisting_names_the_missing_library(tmp_path, name):
    (tmp_path / name).touch()
    variables = fake_gpu.variables()
    variables["LD_LIBRARY_PATH"] = f"{tmp_path}:{variables['LD_LIBRARY_PATH']}"
    child = run_python("import tensorferry; tensorferry.Engine(gds=True)", **variables)
    what = "CUDA" if name == "libcuda.so.1" else "cuFile"
    assert f"OSError: [Errno {errno.ENODEV}]" in child.stderr
    assert f"{what} is missing" in child.stderr


@on_fake_gpu
def test_cufile_is_left_alone_without_a_gpu(gpu):
    gpu.set("devices", 0)
    with pytest.raises(OSError, match="CUDA_ERROR_NO_DEVICE"):
        ferry.Engine(gds=True)
    assert gpu.count("cuFileDriverOpen") == 0


def round_trip(gpu, path, engine):
    data, target = noise(SIZE), gpu.array(SIZE, device=1)
    ferry.write(path, gpu.array(data), engine=engine)
    assert ferry.read(path, target, engine=engine) is target
    assert path.read_bytes() == bytes(target) == data


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (fake_gpu.ABSENT, "cuFileDriverOpen failed"),
        (fake_gpu.COMPAT, "compatibility mode: the nvidia-fs driver is not loaded"),
        (fake_gpu.FORCED_COMPAT, "compatibility mode: its settings force that"),
        (fake_gpu.NO_FILE_SYSTEM, "cuFileHandleRegister failed"),
        (fake_gpu.COMPAT_ALLOWED, "compatibility mode on this storage"),
    ],
)
@on_fake_gpu
def test_gpudirect_is_taken_only_where_it_is_truly_active(gpu, path, state, reason):
    gpu.set("gds", state)
    with ferry.Engine() as engine, ferry.registered(gpu.array(MIB)):
        round_trip(gpu, path, engine)
        assert reason in engine.gds_reason
        assert engine.stats()["gds_bytes"] == 0
    with pytest.raises(OSError, match=reason), ferry.Engine(gds=True) as engine:
        ferry.write(path, gpu.array(SIZE), engine=engine)
    assert path.read_bytes() == noise(SIZE)
    assert (gpu.count("cufile_bytes"), gpu.leftovers()) == (0, "")


@pytest.mark.parametrize("state", [fake_gpu.ACTIVE, fake_gpu.P2PDMA])
@on_fake_gpu
def test_unnamed_files_take_gpudirect_too(gpu, tmp_path, state):
    gpu.set("gds", state)
    with ferry.Engine(gds=True) as engine, ferry.Store(tmp_path, engine=engine) as store:
        ferry.write(tmp_path / "file", gpu.array(noise(MIB)), engine=engine)
        store.put(0, gpu.array(noise(MIB))).wait()
        store.get(0, target := gpu.array(MIB)).wait()
        assert bytes(target) == (tmp_path / "file").read_bytes() == noise(MIB)
        assert engine.stats()["gds_bytes"] == 3 * MIB


@pytest.mark.parametrize("protocol", ["rdma", "tcp"])
def test_gpudirect_takes_nfs_only_over_rdma(tmp_path, protocol):
    source = fake_gpu.ROOT / "tests/python/support/nfs_mount.c"
    assert fake_gpu.compile_c("-shared", "-fPIC", "-o", tmp_path / "nfs.so", source).returncode == 0
    device = tmp_path.stat().st_dev
    (tmp_path / "mountinfo").write_text(
        "30 1 0:999 / /other rw - nfs4 server:/other rw,vers=4.2,proto=rdma\n"
        f"31 1 {os.major(device)}:{os.minor(device)} / /data rw - nfs server:/data "
        f"rw,vers=3,proto={protocol},mountproto=rdma\n"
    )
    code = """
        import sys
        from fake_gpu import FakeGpu
        import tensorferry as ferry
        with ferry.Engine() as engine, ferry.registered(FakeGpu().array(1 << 20)) as array:
            ferry.write(sys.argv[1], array, engine=engine)
            print(engine.stats()["gds_bytes"])
        """
    child = run_python(
        code,
        tmp_path / "file",
        LD_PRELOAD=str(tmp_path / "nfs.so"),
        MOUNTINFO=str(tmp_path / "mountinfo"),
        **fake_gpu.variables(gds=fake_gpu.COMPAT_ALLOWED),
    )
    assert (child.stdout, child.stderr) == (f"{MIB if protocol == 'rdma' else 0}\n", "")


@on_fake_gpu
def test_choosing_the_path(gpu, path):
    for gds, was_asked in [(False, False), (None, False), (True, True), (None, True)]:
        with ferry.Engine(gds=gds, direct=True) as engine:
            round_trip(gpu, path, engine)
            reason = "GPUDirect was not asked for" if gds is None and not was_asked else ""
            assert (engine.gds, engine.gds_reason.partition(":")[0]) == (gds, reason)
            assert engine.stats()["gds_bytes"] == (4 * MIB if was_asked else 0)
        assert gpu.count("cuFileDriverOpen") == was_asked
        assert gpu.leftovers() == ""
    with ferry.Engine(direct=False) as engine:
        round_trip(gpu, path, engine)
        assert "not open for direct I/O" in engine.gds_reason

    os.environ["TENSORFERRY_GDS"] = "off"
    before = gpu.count("cufile_bytes")
    round_trip(gpu, path, None)
    assert gpu.count("cufile_bytes") == before
    assert not fake_gpu.exports


@on_fake_gpu
def test_batches_mix_the_host_and_both_gpus(gpu, path):
    sizes = [1, 300 * KIB, 5000, MIB, 0, 4096]
    parts = [noise(size, size) for size in sizes]
    offsets = [sum(sizes[:i]) for i in range(len(sizes))]
    homes = [
        gpu.array,
        lambda data: gpu.array(data, device=1),
        bytearray,
        lambda data: gpu.array(data, managed=True),
    ]
    for turn in range(len(homes)):
        sources = [homes[(i + turn) % 4](part) for i, part in enumerate(parts)]
        targets = [homes[(i + turn + 1) % 4](size) for i, size in enumerate(sizes)]
        with ferry.File(path, "w") as file:
            file.write_many(zip(sources, offsets, strict=True), validate=True)
            file.read_many(zip(targets, offsets, strict=True), validate=True).wait()
        assert path.read_bytes() == b"".join(parts)
        assert list(map(bytes, targets)) == parts


@on_fake_gpu
def test_dlpack_strides_and_devices(gpu, path):
    array = gpu.array(b"abcdef")
    ferry.write(path, array.view(0, 3, 2, strides=(1, 3)))
    assert path.read_bytes() == b"adbecf"
    ferry.read(path, array.view(5, 6, strides=(-1,)))
    assert bytes(array) == b"fcebda"
    with pytest.raises(ValueError, match="past the end of their GPU allocation"):
        ferry.write(path, array.view(1, 6))
    for array.device_type in (fake_gpu.ROCM, fake_gpu.ONEAPI):
        with pytest.raises(TypeError, match=f"device type {array.device_type}|ROCm|XPU"):
            ferry.write(path, array)
    assert (path.read_bytes(), fake_gpu.exports) == (b"adbecf", {})


@on_fake_gpu
def test_a_request_holds_its_array_and_waits_for_the_stream(gpu, path):
    source, result = gpu.array(noise(SIZE)), gpu.array(SIZE)

    async def save(file):
        with gpu.stalled():
            gpu.launch_copy(None, result.address, source.address, SIZE)
            request = file.write(result)
            await asyncio.sleep(0.02)
            assert not request.done()
            assert len(fake_gpu.exports) == 1
        assert await request == SIZE

    with ferry.File(path, "w") as file:
        asyncio.run(save(file))
    assert (path.read_bytes(), fake_gpu.exports) == (noise(SIZE), {})


@on_fake_gpu
def test_registered(gpu, path):
    path.write_bytes(noise(MIB))
    array = gpu.array(4 * MIB)
    with ferry.Engine(gds=True, direct=True) as engine, ferry.registered(array) as same:
        assert same is array
        part = ferry.read(path, array.view(MIB, MIB), engine=engine)
        assert bytes(part) == noise(MIB)
        assert (gpu.count("cufile_bytes"), gpu.count("bounced_bytes")) == (MIB, 0)
        with pytest.raises((ValueError, OSError), match="overlaps"), ferry.registered(part):
            pass
    with pytest.raises(KeyError), ferry.registered(array):
        raise KeyError
    with pytest.raises(TypeError, match="only CUDA memory"), ferry.registered(bytearray(1)):
        pass
    strided = array.view(0, 2, strides=(2,))
    with pytest.raises(ValueError, match="contiguous"), ferry.registered(strided):
        pass
    ferry.registered(array).__enter__()
    gc.collect()
    assert (gpu.leftovers(), fake_gpu.exports) == ("", {})


@on_fake_gpu
def test_the_store_and_the_writer_report_a_failed_copy(gpu, tmp_path):
    path, data = tmp_path / "file", noise(SIZE)
    path.write_bytes(b"old")
    with ferry.Engine(gds=False) as engine:
        with (
            gpu.failing("copy"),
            pytest.raises(OSError, match="CUDA_ERROR_ILLEGAL_ADDRESS"),
            ferry.Writer(path, engine=engine) as writer,
        ):
            writer.write(gpu.array(data))
        assert path.read_bytes() == b"old"

        with ferry.Store(tmp_path, engine=engine) as store:
            store.put("key", bytes(SIZE)).wait()
            with gpu.failing("copy"), pytest.raises(OSError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
                store.put("key", gpu.array(data)).wait()
            with pytest.raises((OSError, KeyError)):
                store.get("key", bytearray(SIZE)).wait()
            store.put("key", gpu.array(data))
            store.get("key", target := gpu.array(SIZE, device=1)).wait()
            assert bytes(target) == data
    eventually(lambda: gpu.leftovers() == "")


@on_fake_gpu
def test_a_forked_child_gets_an_error(gpu, path):
    array = gpu.array(noise(SIZE))
    ferry.write(path, array)

    def child():
        with pytest.raises(OSError, match="forked"):
            ferry.read(path, array)
        assert ferry.read(path, bytearray(SIZE)) == noise(SIZE)
        assert gpu.take_misuse() == ""

    with ferry.registered(array):
        fork(child)()


def test_exit_with_copies_in_flight(path):
    code = """
        import sys
        from fake_gpu import FakeGpu
        import tensorferry as ferry
        gpu = FakeGpu()
        file = ferry.File(sys.argv[1], "w", engine=ferry.Engine(gds=False))
        file.write(gpu.array(b"last words"))
        """
    child = run_python(code, path, **fake_gpu.variables(latency_us=50_000))
    assert (child.returncode, child.stderr, path.read_bytes()) == (0, "", b"last words")
