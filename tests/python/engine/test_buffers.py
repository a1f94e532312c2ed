"""The buffer protocol and DLPack, through the standard library and NumPy."""

import array
import ctypes
import mmap
import sys

import pytest
from support import MIB, noise, require

import tensorferry as ferry

np = require("numpy")

VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "stepped": lambda a: a[1::2, :, ::3],
    "reversed": lambda a: a[::-1, :, ::-2],
    "rows": lambda a: a[:, 2:4],
    "column": lambda a: a[:, 1, 2],
    "scalar": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, :0],
}


def random_array(dtype, seed=0, shape=(31, 17, 13)):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer(bytearray(noise(size, seed)), dtype).reshape(shape)


class Producer:
    """Offers an array through DLPack alone."""

    def __init__(self, array, **forced):
        self.array, self.forced = array, forced

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | self.forced)


class LegacyProducer(Producer):
    def __dlpack__(self):
        return self.array.__dlpack__()


class PatchedProducer(Producer):
    """Overwrites one field of the versioned struct that NumPy exports."""

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        field = get_pointer(capsule, b"dltensor_versioned") + self.forced["position"]
        ctypes.memmove(field, self.forced["value"], len(self.forced["value"]))
        return capsule


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(4000),
        lambda: memoryview(bytearray(12_000))[::-3],
        lambda: mmap.mmap(-1, 4000),
        lambda: array.array("d", [0] * 500),
        lambda: (ctypes.c_int32 * 10 * 100)(),
    ],
)
def test_standard_library_buffers(path, make):
    path.write_bytes(data := noise(4000))
    memory = ferry.read(path, make())
    assert bytes(memory) == data
    path.unlink()
    ferry.write(path, memory)
    assert path.read_bytes() == data


@pytest.mark.parametrize("wrap", [lambda array: array, Producer, LegacyProducer])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_move_in_row_major_order(path, view, wrap):
    source = view(random_array("i4"))
    ferry.write(path, wrap(source), validate=True)
    assert path.read_bytes() == source.tobytes()

    base, expected = random_array("i4", seed=1), random_array("i4", seed=1)
    view(expected)[...] = source
    ferry.read(path, wrap(view(base)), validate=True)
    assert base.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "dtype",
    [
        "?",
        "f2",
        ">f8",
        "c16",
        "g",
        "M8[ns]",
        "m8[D]",
        "S3",
        "U5",
        "V7",
        "i2,S1,M8[s]",
        [("O", "u1")],
    ],
    ids=str,
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_dtypes(path, dtype, order):
    source = random_array(dtype)
    into = random_array(dtype, seed=1)
    if order == "F":
        source, into = source.T, into.T
    ferry.write(path, source)
    ferry.read(path, into)
    as_bytes = f"V{source.itemsize}"
    assert path.read_bytes() == source.view(as_bytes).tobytes() == into.view(as_bytes).tobytes()


def test_large_strided_array_crosses_many_blocks(engine, path):
    source = random_array("S3", shape=(1500, 2001)).T
    ferry.write(path, source, engine=engine)
    assert path.read_bytes() == source.tobytes()
    assert ferry.read(path, np.empty_like(source), engine=engine).tobytes() == source.tobytes()


def test_broadcast_is_a_source_but_no_destination(path):
    source = np.broadcast_to(np.arange(5), (3, 5))
    ferry.write(path, source)
    assert path.read_bytes() == source.tobytes()
    with pytest.raises(TypeError, match="read-only"):
        ferry.read(path, source)
    with pytest.raises(ValueError, match="overlap"):
        ferry.read(path, np.lib.stride_tricks.as_strided(np.arange(5), (3, 5), (0, 8)))


@pytest.mark.parametrize("dtype", ["O", "i4,O", "M8[s],O", "T"])
def test_arrays_of_pointers_are_refused(path, dtype):
    path.write_bytes(b"\xff" * 1000)
    for move in [ferry.read, ferry.write]:
        with pytest.raises(TypeError, match="pointers"):
            move(path, np.zeros(3, dtype))


def test_dlpack_destination_must_be_the_real_and_writable_memory(path):
    path.write_bytes(bytes(8))
    with pytest.raises(TypeError, match="read-only"):
        ferry.read(path, Producer(np.frombuffer(bytes(8))))
    with pytest.raises(TypeError, match="copy"):
        ferry.read(path, Producer(np.zeros(1), copy=True))


@pytest.mark.parametrize(
    ("position", "value", "complaint"),
    [(0, b"\2", "version 2"), (40, b"\12", "device type 10"), (53, b"\4", "whole bytes")],
)
def test_unsupported_dlpack_is_refused_and_deleted(path, position, value, complaint):
    source = np.zeros(4)
    references = sys.getrefcount(source)
    with pytest.raises(TypeError, match=complaint):
        ferry.write(path, PatchedProducer(source, position=position, value=value))
    assert sys.getrefcount(source) == references


@pytest.mark.parametrize("wrap", [Producer, LegacyProducer])
def test_dlpack_deleter_runs_exactly_once(path, wrap):
    source = np.zeros(4)
    references = sys.getrefcount(source)
    ferry.write(path, wrap(source))
    assert sys.getrefcount(source) == references


@pytest.mark.parametrize("size", [0, 1, 4097, 4 * MIB])
def test_empty_is_aligned_and_shared_with_its_views(size):
    buffer = ferry.empty(size)
    by_buffer, by_dlpack = np.frombuffer(buffer, np.uint8), np.from_dlpack(buffer)
    copy = np.from_dlpack(buffer, copy=True)
    buffer[:] = data = noise(size)
    assert len(buffer) == size
    assert bytes(buffer[1:]) == data[1:]
    del buffer
    assert by_buffer.tobytes() == by_dlpack.tobytes() == data
    assert by_dlpack.flags.writeable
    assert not np.shares_memory(copy, by_dlpack)
    assert size == 0 or by_dlpack.ctypes.data % 4096 == 0


def test_an_array_whose_buffer_raises_type_error_goes_by_dlpack(path):
    """CuPy's arrays have the buffer slot, and refuse to fill it for GPU memory."""

    class Slot(ctypes.Structure):
        _fields_ = (("slot", ctypes.c_int), ("function", ctypes.c_void_p))

    class Spec(ctypes.Structure):
        _fields_ = (
            ("name", ctypes.c_char_p),
            ("sizes", ctypes.c_int * 2),
            ("flags", ctypes.c_uint),
            ("slots", ctypes.POINTER(Slot)),
        )

    # As a getbuffer, this takes the object for an integer, and gives -1 with a TypeError.
    refuse = ctypes.cast(ctypes.pythonapi.PyLong_AsLong, ctypes.c_void_p)
    get_buffer_slot, can_be_a_base = 1, 1 << 10
    spec = Spec(b"tests.NoBuffer", (0, 0), can_be_a_base, (Slot * 2)((get_buffer_slot, refuse)))
    make_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)
    no_buffer = make_type(("PyType_FromSpec", ctypes.pythonapi))(ctypes.byref(spec))

    class GpuLike(Producer, no_buffer):
        pass

    source = GpuLike(np.arange(100, dtype=np.uint8))
    with pytest.raises(TypeError):
        memoryview(source)
    ferry.write(path, source)
    assert path.read_bytes() == bytes(range(100))
