"""tensorferry.torch.save and load, against torch's own."""

import gc
import io
import itertools
import os
import pickle
import stat
import struct
import weakref
import zipfile

import pytest
import torch
from older_torch import has, needs, serialization_config
from support import GIB, KIB, MIB, require
from zip_support import (
    DATA,
    RunsCode,
    assert_equal,
    drop_cache,
    growth_of,
    peak_growth,
    randn,
    sample_state,
)

import tensorferry as ferry
from tensorferry._formats.zip import outline as zip_outline
from tensorferry._native import default_engine
from tensorferry.torch import load, save
from tensorferry.torch._zip import loading, saving

pytestmark = pytest.mark.filterwarnings("ignore:.*(sparse|quantize|TypedStorage).*")
WAYS = [(save, load), (save, torch.load), (torch.save, load)]
each_way = pytest.mark.parametrize(("saver", "loader"), WAYS, ids=["ours", "to", "from"])


class Doubled:
    """Needs its tensor's values while it is being unpickled."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __setstate__(self, state):
        self.tensor = 2 * state["tensor"]


def rezip(source, target, method=zipfile.ZIP_STORED, change=lambda name, data: data):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", method) as new:
        new.comment = b"zipped again"
        for name in sorted(old.namelist()):
            new.writestr(name, change(name, old.read(name)))
    return target


@each_way
def test_every_kind_of_value(path, saver, loader):
    base = randn(3, 5)
    state = {
        "transposed": base.T,
        "stepped": base[::2, ::2],
        "broadcast": base[0].expand(3, 5),
        "conjugate": torch.complex(base, base).conj(),
        "parameter": torch.nn.Parameter(randn(300, 300)),
        "odd address": torch.frombuffer(bytearray(range(256)) * 2048, dtype=torch.uint8, offset=1),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(1.5),
        "sparse": base.relu().to_sparse(),
        "quantized": torch.quantize_per_channel(
            base, torch.ones(3) / 8, torch.zeros(3).long(), 0, torch.qint8
        ),
        "nested": {"step": 3, "name": "naïve", "betas": (0.9, 0.99)},
        **{
            str(dtype): base.abs().to(dtype)
            for dtype in (torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn)
        },
    }
    saver(state, path)
    loaded = loader(path)
    assert_equal(loaded, state)
    for name in ("transposed", "stepped", "broadcast"):
        assert loaded[name].stride() == state[name].stride()
    assert loaded["parameter"].requires_grad
    report = ferry.verify(path)
    assert report.checksummed == report.items > 10


@each_way
def test_tied_weights_and_disjoint_views_still_share(path, saver, loader):
    flat = randn(200_000)
    saver({"a": flat, "tied": flat.detach(), "low": flat[:10], "high": flat[10:]}, path)
    assert path.stat().st_size < flat.nbytes + 16 * KIB
    loaded = loader(path)
    loaded["low"].fill_(1)
    loaded["high"].fill_(2)
    assert loaded["tied"].tolist() == loaded["a"].tolist() == [1] * 10 + [2] * 199_990


def test_numpy_arrays_of_any_layout(path):
    np = require("numpy")
    base = np.arange(15.0).reshape(3, 5)
    arrays = [base.T, base[:, ::2], np.broadcast_to(base[0], (3, 5)), base.astype(">f4")]
    save(arrays, path)
    for found, expected in zip(load(path, weights_only=False), arrays, strict=True):
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("size", [256 * KIB - 1, 256 * KIB, 256 * KIB + 4097])
def test_other_zip_readers_agree_and_equal_saves_give_equal_files(tmp_path, size):
    state = [(randn(size, seed=seed) * 50).to(torch.int8) for seed in range(5)]
    save(state, tmp_path / "a.pt")
    save([tensor.clone() for tensor in state], tmp_path / "b.pt")
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None
    data = (tmp_path / "a.pt").read_bytes()
    for record in zipfile.ZipFile(tmp_path / "a.pt").infolist():  # Streaming readers use these.
        local = struct.unpack_from("<3I", data, record.header_offset + 14)
        assert local == (record.CRC, record.file_size, record.file_size)


def test_our_file_can_be_mapped(path):
    state = {"small": randn(7), "large": randn(100_000), "last": randn(9)}
    save(state, path)
    for loader in (load, torch.load):
        assert_equal(loader(path, mmap=True), state)


@needs(serialization_config, "offsets of storages")
def test_torch_can_map_our_file_and_find_its_offsets(path):
    state = {"small": randn(7), "large": randn(100_000), "last": randn(9)}
    save(state, path)
    with serialization_config.patch("load.calculate_storage_offsets", True):
        assert_equal(torch.load(path, mmap=True), state)
    assert_equal(load(path, mmap=True), state)
    for name, tensor in load(path, "meta").items():
        offset = tensor.untyped_storage()._checkpoint_offset
        assert offset % 64 == 0
        assert_equal(ferry.read(path, torch.empty(tensor.shape), offset=offset), state[name])


def test_files_that_other_writers_made(tmp_path):
    state = {str(index): randn(index**3 * 50, seed=index) for index in range(13)}
    stock = tmp_path / "stock.pt"
    torch.save(state, stock)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, tmp_path / "zero.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.save(state, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    save(state, tmp_path / "our legacy.pt", _use_new_zipfile_serialization=False)
    rezip(stock, tmp_path / "stored.pt")
    rezip(stock, tmp_path / "deflated.pt", zipfile.ZIP_DEFLATED)

    def to_big_endian(name, data):
        if "/data/" in name:
            return b"".join(data[at : at + 4][::-1] for at in range(0, len(data), 4))
        return b"big" if name.endswith("byteorder") else data

    rezip(stock, tmp_path / "big.pt", change=to_big_endian)
    # Streamed with zip64 descriptors, which are longer than torch's at this size.
    with open(tmp_path / "streamed.pt", "wb") as raw, zipfile.ZipFile(stock) as old:
        pipe = type("Pipe", (), {"write": raw.write, "flush": raw.flush})()
        with zipfile.ZipFile(pipe, "w") as new:
            for name in old.namelist():
                with new.open(name, "w", force_zip64=True) as record:
                    record.write(old.read(name))

    for each in tmp_path.iterdir():
        is_zip = "legacy" not in each.name  # torch allows weights_only for no other.
        assert_equal(load(each, weights_only=is_zip), state)
        if is_zip:
            assert ferry.verify(each).checksummed == (1 if each.name == "zero.pt" else 13)


def test_file_objects_and_bytes_paths(path):
    stream = io.BytesIO()
    save(sample_state(), stream)
    stream.seek(0)
    assert_equal(load(stream), sample_state())
    save(sample_state(), os.fsencode(path), durable=False)
    assert_equal(load(os.fsencode(path)), sample_state())


def test_map_location(path, tmp_path):
    save({"a": randn(100_000)}, path)
    on_gpu = rezip(
        path,
        tmp_path / "gpu.pt",
        change=lambda name, data: data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:9"),
    )
    with pytest.raises(RuntimeError, match="CUDA"):
        load(on_gpu)
    seen = []

    def keep(storage, location):
        seen.append((location, storage[1]))
        return storage

    for map_location in ("cpu", torch.device("cpu"), {"cuda:9": "cpu"}, keep):
        assert_equal(load(on_gpu, map_location), {"a": randn(100_000)})
    assert seen == [("cuda:9", randn(100_000).view(torch.uint8)[1].item())]


def test_records_are_bound_for_the_gpu_that_torch_would_choose(path, monkeypatch):
    save({"a": randn(3)}, path)
    pickled = zipfile.ZipFile(path).read("archive/data.pkl")
    pickled = pickled.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:1")
    for name, value in {"is_available": True, "device_count": 2, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    record = type("Record", (), {"name": "data/0"})
    for map_location, expected in [
        (None, "cuda:1"),
        ("cpu", "cpu"),
        (torch.device("cuda"), "cuda:0"),
        ({"cuda:1": "cuda:0"}, "cuda:0"),
        ("cuda:5", "cpu"),
        (lambda storage, location: storage, "cpu"),
    ]:
        assert str(loading._device_chooser(pickled, map_location, "")(record)) == expected


def test_weights_only_is_the_default(path, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    save({"weight": randn(3), "code": RunsCode(marker)}, path)
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        load(path)
    with pytest.raises(RuntimeError, match="pickle_module"):
        load(path, pickle_module=pickle, weights_only=True)
    with monkeypatch.context() as patch, pytest.raises(pickle.UnpicklingError):
        patch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
        load(path, weights_only=False)
    ferry.verify(path)
    pickled = zipfile.ZipFile(path).read("archive/data.pkl")
    assert zip_outline.tensor_names(pickled, "0") == ["weight"]
    assert not marker.exists()

    load(path, weights_only=False)
    marker.rmdir()
    load(path, pickle_module=pickle)
    marker.rmdir()
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.warns(UserWarning, match="weights_only off"):
        load(path)
    marker.rmdir()


def test_values_are_in_place_when_the_pickle_uses_them(path):
    save([Doubled(randn(MIB, seed=seed)) for seed in range(3)], path, pickle_protocol=5)
    assert_equal(load(path, weights_only=False)[2].tensor, 2 * randn(MIB, seed=2))
    for size in (5, MIB):
        save(Doubled(randn(size)), path)
        drop_cache(path)
        with torch.serialization.safe_globals([Doubled]):
            assert_equal(load(path).tensor, 2 * randn(size))


@pytest.mark.parametrize("map_location", [None, "cpu"])
@pytest.mark.parametrize("first_copied", [0, 3])
def test_values_are_in_place_when_a_deserializer_copies_them(
    path, monkeypatch, map_location, first_copied
):
    state = {str(at): randn(size, seed=at) for at, size in enumerate([300_000, 10] * 3)}
    save(state, path)
    drop_cache(path)
    calls = itertools.count()
    monkeypatch.setattr(torch.serialization, "_package_registry", [])
    torch.serialization.register_package(
        1, lambda _: None, lambda kept, _: kept.clone() if next(calls) >= first_copied else kept
    )
    assert_equal(load(path, map_location), state)


def test_a_pickle_that_runs_ahead_of_many_batches(path, monkeypatch):
    monkeypatch.setattr("tensorferry.torch._zip.batches._BATCH_RECORDS", 2)
    state = {str(at): randn(size, seed=at) for at, size in enumerate([40_000, 10, 0] * 40)}
    save(state, path)
    drop_cache(path)
    assert_equal(load(path), state)


def test_a_failed_save_leaves_the_good_file(path):
    save(sample_state(), path)
    weight = randn(4)
    with pytest.raises((pickle.PicklingError, AttributeError)):
        save({"weight": weight, "function": lambda: 0}, path)
    with pytest.raises(RuntimeError, match="clone"):
        save([weight, weight.view(torch.int32)], path)
    assert_equal(load(path), sample_state())
    assert os.listdir(path.parent) == [path.name]


def test_permissions(path):
    previous = os.umask(0o022)
    try:
        save({}, path)
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    path.chmod(0o640)
    save({}, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("saver", [save, torch.save])
def test_small_tensors_share_device_requests(path, saver):
    state = {str(index): torch.full((8389,), float(index)) for index in range(2000)}
    assert growth_of("device_requests", lambda: saver(state, path)) <= 110
    drop_cache(path)
    # torch 2.6 stores data/10 before data/2, which scatters the records that are needed together.
    most = 110 if saver is save or has(serialization_config) else 330
    assert growth_of("device_requests", lambda: assert_equal(load(path), state)) <= most


def test_more_records_than_a_plain_zip_can_count(path):
    storages = [torch.UntypedStorage(1).fill_(index % 256) for index in range(65_536)]
    save(storages, path)
    assert ferry.verify(path).checksummed == 65_536
    assert torch._C.PyTorchFileReader(str(path)).get_record("data/65535") == b"\xff"


def test_memory_is_bounded_owned_and_given_back(path):
    staging = default_engine().staging_bytes
    state = [torch.ones(staging // 16) for _ in range(32)]
    allowance = staging + 32 * MIB
    assert peak_growth(lambda: save(state, path)) < allowance
    assert peak_growth(lambda: ferry.verify(path)) < allowance
    state.clear()
    kept = []
    assert peak_growth(lambda: kept.extend(load(path))) < 8 * staging + allowance
    save([torch.zeros(staging // 4)], path)
    load(path)
    assert all(tensor.min() == 1 for tensor in kept)

    gc.disable()
    try:
        save(kept[0], path)
        watched = [weakref.ref(tensor.untyped_storage()) for tensor in kept]
        del kept[::2]
        assert [each() is None for each in watched] == [True, False] * 16
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_tensor_past_four_gibibytes(path):
    large = torch.from_dlpack(ferry.empty(4 * GIB + 1))
    large[-1] = 7
    save({"large": large, "after": torch.tensor([5])}, path)
    del large
    for loader in (load, torch.load):
        loaded = loader(path)
        assert (loaded["large"][4 * GIB :].tolist(), loaded["after"].tolist()) == ([7], [5])
        del loaded


def test_a_file_from_the_first_release():
    assert_equal(load(DATA / "0.1.0.pt"), sample_state())
    assert_equal(torch.load(DATA / "0.1.0.pt"), sample_state())
    assert ferry.verify(DATA / "0.1.0.pt").checksummed == 3


def test_transformers_loads_what_we_save(tmp_path):
    transformers = require("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, n_positions=16)
    model = transformers.GPT2LMHeadModel(config).eval()
    config.save_pretrained(tmp_path)
    save(model.state_dict(), tmp_path / "pytorch_model.bin")
    again = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).eval()
    tokens = torch.tensor([[5, 72, 900]])
    assert torch.equal(again(tokens).logits, model(tokens).logits)


def test_a_small_record_is_written_as_it_was_checksummed(path, monkeypatch):
    tensor, content_of = torch.ones(9), saving.content_of
    monkeypatch.setattr(
        saving, "content_of", lambda storage: (content_of(storage), tensor.zero_())[0]
    )
    save(tensor, path)
    assert_equal(load(path), torch.ones(9))


def test_copies_of_small_records_do_not_pile_up(path):
    state = [torch.ones(60_000) for _ in range(600)]
    allowance = default_engine().staging_bytes + 48 * MIB
    assert peak_growth(lambda: save(state, path, durable=False)) < allowance


def test_torchs_rarer_options(path, monkeypatch):
    torch.save(sample_state(), path)
    meta = torch.device("meta", 0 if has(serialization_config) else None)  # 2.6 refuses an index.
    assert load(path, map_location=meta)["weight"].is_meta
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    assert_equal(load(path), sample_state())

    save(sample_state(), path, pickle_protocol=1, _use_new_zipfile_serialization=False)
    assert_equal(load(path, weights_only=False), sample_state())

    save(sample_state(), path, _disable_byteorder_record=True)
    with zipfile.ZipFile(path) as archive:
        assert "archive/byteorder" not in archive.namelist()
    for loader in (load, torch.load):
        assert_equal(loader(path), sample_state())
