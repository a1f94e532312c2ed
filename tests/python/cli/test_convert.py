"""tensorferry convert. The stock libraries write its sources, and read its results."""

import argparse
import collections
import functools
import json
import os
import pickle
import pty
import random
import signal
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from cli_support import PROGRAM, assert_refused, run, with_tmpfs
from safetensors_support import assert_same, flip_bit, forge, random_tensor, write_index
from support import MIB, eventually, require, run_python
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import tensorferry as ferry
import tensorferry.dcp
import tensorferry.torch as ft
from tensorferry._native import cast_items, copy_items
from tensorferry.torch._safetensors.dtypes import DTYPES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DATA = Path(__file__).parents[1] / "data"
CASTS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(source, *flags, to="out.safetensors"):
    """The tensors of the result, and what was said about them."""
    result = run("convert", source, to, *flags)
    assert result.returncode == 0, result.stderr
    files = sorted(Path(to).glob("*.safetensors")) if os.path.isdir(to) else [to]
    tensors = {name: t for file in files for name, t in safetensors.torch.load_file(file).items()}
    assert sum(ferry.verify(file).checksummed for file in files) == len(tensors)
    assert f"wrote {len(tensors):,} tensor" in result.stdout
    return tensors, result.stderr


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def assert_nothing_written(result, *phrases):
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert all(line.startswith("tensorferry: ") for line in result.stderr.splitlines())
    assert all(phrase in result.stderr for phrase in phrases), result.stderr
    assert not os.path.exists("out.safetensors")


def save_shards(state, folder, save=safetensors.torch.save_file, index="model.safetensors"):
    os.mkdir(folder)
    shard_of = {name: f"{number % 3}{Path(index).suffix}" for number, name in enumerate(state)}
    for shard in set(shard_of.values()):
        save({name: state[name] for name in state if shard_of[name] == shard}, f"{folder}/{shard}")
    write_index(Path(folder, f"{index}.index.json"), shard_of)


SAVERS = {
    "stock safetensors": safetensors.torch.save_file,
    "our safetensors": ft.save_file,
    "shards": save_shards,
    "torch's zip": torch.save,
    "our zip": ft.save,
    "zips": lambda state, path: save_shards(state, path, torch.save, "pytorch_model.bin"),
    "torch's dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
    "our dcp": lambda state, path: dcp.save(state, storage_writer=tensorferry.dcp.Writer(path)),
}
CHECKED = ["our safetensors", "torch's zip", "torch's dcp"]


@pytest.mark.parametrize("kind", SAVERS)
def test_every_dtype_of_every_format_arrives_bit_for_bit(kind):
    state = {code: random_tensor(dtype, 3, 6) for code, dtype in DTYPES.items()}
    state |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "é\n": torch.ones(1, 1)}
    state["large"] = random_tensor(torch.float32, 3, MIB + 1)
    SAVERS[kind](state, "source")
    tensors, said = convert("source")
    assert_same(tensors, state)
    assert not said
    assert metadata_of("out.safetensors") == (
        {"format": "pt"} if "zip" in kind or "dcp" in kind else None
    )


@pytest.mark.parametrize("name", ["0.1.0.pt", "0.1.0-dcp", "version_1.safetensors"])
def test_stored_files_convert(name):
    tensors, _ = convert(DATA / name, "--skip-unsupported")
    assert tensors
    if name.endswith(".safetensors"):
        assert_same(tensors, safetensors.torch.load_file(DATA / name))


@pytest.mark.parametrize("flags", [[], ["--dtype", "float64"]])
def test_views_are_written_by_value(flags):
    base, chance = torch.randn(1500, 1700), random.Random(0)
    pairs = torch.randn(5, 4, dtype=torch.cfloat)
    marked = torch.ones(2)
    marked.note = "an attribute"
    state = {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "alone": torch.randn(1100, 1300).T,
        "column": base[:, 7],
        "rows": base[3:900],
        "expanded": base[5].expand(900, -1),
        "windows": base[0].unfold(0, 30, 7),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "negated": pairs.clone().conj().imag,
        "conjugated": pairs.conj(),
        "both": torch._neg_view(pairs.conj()).T,
        "parameter": torch.nn.Parameter(base[9]),
        "marked": marked,
    }
    for number in range(60):
        view = random_tensor(torch.int16, 4, 5, 6, seed=number).permute(chance.sample(range(3), 3))
        cuts = [slice(chance.randrange(4), None, chance.randrange(1, 4)) for _ in range(3)]
        state[f"random {number}"] = view[tuple(cuts)]
    torch.save(state, "source")
    expected = {n: t.double() if flags and t.is_floating_point() else t for n, t in state.items()}
    assert_same(convert("source", *flags)[0], expected)


class InBoxes(DefaultSavePlanner):
    """Saves each matrix in the chunks that the ranks of a two-dimensional mesh would."""

    def __init__(self, rows, columns):
        super().__init__()
        self.cuts = rows, columns

    def create_local_plan(self):
        self.boxes, items = {}, []
        for name, whole in self.state_dict.items():
            top = 0
            for band in whole.tensor_split(self.cuts[0], 0):
                left = 0
                for box in band.tensor_split(self.cuts[1], 1):
                    corner = torch.Size([top, left])
                    chunk = ChunkStorageMetadata(corner, box.shape)
                    data = TensorWriteData(chunk, TensorProperties(box.dtype), whole.shape)
                    items.append(
                        WriteItem(
                            MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data
                        )
                    )
                    self.boxes[name, corner] = box
                    left += box.shape[1]
                top += band.shape[0]
        return SavePlan(items[::-1], planner_data=self.mappings)

    def resolve_data(self, item):
        return self.boxes[item.index.fqn, item.index.offset]


@pytest.mark.parametrize("cuts", [(3, 1), (1, 3), (2, 3)])
def test_the_chunks_of_a_distributed_checkpoint_are_joined(cuts):
    state = {"small": torch.randn(7, 5), "large": torch.randn(1201, 2003)}
    writer = dcp.FileSystemWriter("source", thread_count=3)
    dcp.save(state, storage_writer=writer, planner=InBoxes(*cuts))
    assert_same(convert("source")[0], state)
    assert_same(convert("source", "--dtype=bf16")[0], {n: t.bfloat16() for n, t in state.items()})


@pytest.mark.parametrize("corner", [None, (0, 1), (0, 5)])
def test_chunks_that_leave_a_gap_are_refused(corner):
    dcp.save({"w": torch.ones(2, 4)}, checkpoint_id="source", planner=InBoxes(1, 2))
    metadata = pickle.loads(Path("source/.metadata").read_bytes())
    place = metadata.storage_data.pop(MetadataIndex("w", (0, 2)))
    if corner:
        metadata.storage_data[MetadataIndex("w", corner)] = place
    Path("source/.metadata").write_bytes(pickle.dumps(metadata))
    assert_nothing_written(run("convert", "source", "out.safetensors"), "'w'", "do not fill it")


@pytest.mark.parametrize("kind", ["torch's zip", "torch's dcp", "our dcp"])
def test_nested_names_get_dots_and_plain_values_go_into_the_metadata(kind):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "adam": optimizer.state_dict(), "step": 7, "run": "a b"}
    SAVERS[kind](state | {"list": [torch.ones(1), None], "sizes": [1, 2.5]}, "source")
    tensors, said = convert("source")
    expected = {f"model.{name}": tensor for name, tensor in state["model"].items()}
    for number, moments in state["adam"]["state"].items():
        expected |= {f"adam.state.{number}.{name}": tensor for name, tensor in moments.items()}
    assert_same(tensors, expected | {"list.0": torch.ones(1)})
    metadata = metadata_of("out.safetensors")
    kept = {"format": "pt", "step": "7", "run": "a b", "list.1": "null", "sizes": "[1, 2.5]"}
    assert metadata.items() >= kept.items() and "[0.9, 0.999]" in "".join(metadata.values())
    assert all(f"'{name}' is no tensor" in said for name in metadata.keys() - {"format"})


class Subclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*quantiz", "ignore:.*[Ss]parse")
def test_what_safetensors_cannot_hold_is_named_and_stops_it_unless_skipped():
    loop = [torch.ones(1)]
    loop.append(loop)
    odd = {
        "sparse": (torch.eye(3).to_sparse(), "a sparse tensor"),
        "meta": (torch.ones(1, device="meta"), "a tensor on the meta device"),
        "wide": (torch.ones(1, dtype=torch.cdouble), "a tensor of torch.complex128"),
        "subclass": (torch.ones(1).as_subclass(Subclass), "a tensor of the class test_convert.Sub"),
        "args": (argparse.Namespace(w=torch.ones(1)), "a Python object (argparse.Namespace)"),
        "module": (torch.nn.Linear(1, 1), "a Python object (torch.nn.modules.linear.Linear)"),
        "__metadata__": (torch.ones(1), "under a name that safetensors does not allow"),
        "bytes": (b"x", "a bytes object"),
        "array": (np.ones(1), "a NumPy array"),
        "loss": (np.float64(1), "a NumPy number"),
        "vast": (1 << 20_000, "a Python object (int)"),
        "a.b": (torch.zeros(1), "the name of a second tensor"),
    }
    state = {"a": {"b": torch.ones(1)}, "loop": loop, "keys": {(1, 2): torch.ones(1)}}
    torch.save(state | {name: value for name, (value, _) in odd.items()}, "source")
    phrases = [f"'{name}': it is {what}" for name, (_, what) in odd.items()]
    phrases += ["'loop.1': it is a container that holds itself", "'keys.#0': it is under a key"]
    result = run("convert", "source", "out.safetensors")
    assert_nothing_written(result, *phrases, "--skip-unsupported")
    tensors, said = convert("source", "--skip-unsupported")
    assert_same(tensors, {"a.b": torch.ones(1), "loop.0": torch.ones(1)})
    assert all(f"left out {phrase}" in said for phrase in phrases)


def test_a_tensor_in_an_attribute_is_named_and_other_attributes_are_passed_over():
    plain, parameter = torch.ones(1), torch.nn.Parameter(torch.ones(2))
    empty, state = collections.OrderedDict(), torch.nn.ReLU().state_dict()
    state.update(plain=plain, parameter=parameter, nested=[empty])
    for each in (plain, parameter, empty, state):
        each.note, each.scale = {"bits": 8}, [argparse.Namespace(value=torch.ones(1))]
    torch.save(state, "source")
    names = ["plain.scale", "parameter.scale", "nested.0.scale", "scale"]
    phrases = [f"'{name}': it is an attribute that holds a tensor" for name in names]
    assert_nothing_written(run("convert", "source", "out.safetensors"), *phrases)
    tensors, said = convert("source", "--skip-unsupported")
    assert_same(tensors, {"plain": torch.ones(1), "parameter": torch.ones(2)})
    assert said.count("left out") == len(names)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("where", ["zip", "item", "metadata"])
def test_no_code_from_a_pickle_runs(where):
    state = {"w": torch.ones(1)} | ({} if where == "metadata" else {"x": MakesFolder()})
    SAVERS["torch's zip" if where == "zip" else "torch's dcp"](state, "source")
    if where == "metadata":
        metadata = pickle.loads(Path("source/.metadata").read_bytes())
        metadata.planner_data = MakesFolder()
        Path("source/.metadata").write_bytes(pickle.dumps(metadata))
    assert run("inspect", "source").returncode == 0
    tensors, said = convert("source", "--skip-unsupported")
    assert list(tensors) == ["w"] and ("posix.mkdir" in said) == (where != "metadata")
    assert not os.path.exists("ran")


def test_a_pickle_that_unfolds_without_end_is_refused():
    nested = [torch.ones(1)]
    for _ in range(60):
        nested = [nested, nested]
    torch.save(nested, "source")
    assert_nothing_written(run("convert", "source", "out.safetensors"), "too many times")


def test_a_tensor_that_expands_beyond_memory_is_refused():
    torch.save({"w": torch.ones(1).expand(1 << 50)}, "source")
    assert_nothing_written(run("convert", "source", "out.safetensors"), "'w'", "bytes of memory")


def test_text_that_is_not_unicode_is_escaped_or_named():
    torch.save({"w": torch.ones(1), "path": "\udcff", "\udcff": torch.ones(1)}, "source")
    assert "left out '\\udcff'" in convert("source", "--skip-unsupported")[1]
    assert json.loads(metadata_of("out.safetensors")["path"]) == "\udcff"


def test_ranks_that_saved_on_their_own_must_agree():
    os.mkdir("source")
    for rank in range(2):
        state = {"same": torch.ones(2), "own": torch.tensor(rank), "step": 5, "seed": rank}
        dcp.save(state, checkpoint_id=f"{rank}")
        data = Path(f"{rank}/.metadata").read_bytes().replace(b"__0_0.", b"__%d_0." % rank)
        Path(f"source/__{rank}.metadata").write_bytes(data)
        os.rename(f"{rank}/__0_0.distcp", f"source/__{rank}_0.distcp")
    tensors, said = convert("source", "--skip-unsupported")
    assert list(tensors) == ["same"] and metadata_of("out.safetensors")["step"] == "5"
    assert "left out 'own'" in said and "left out 'seed'" in said


def test_other_roots_than_a_dict():
    one = torch.ones(1)
    for root, name in [
        (one, "tensor"),
        ((one,), "0"),
        (collections.defaultdict(int, {"": one}), ""),
    ]:
        torch.save(root, "source")
        assert_same(convert("source")[0], {name: one})


@pytest.mark.parametrize("target", CASTS)
def test_casts_round_as_torchs_do(target):
    wanted = getattr(torch, target)
    for code, dtype in DTYPES.items():
        if not dtype.is_floating_point or code in ("F4", CASTS[target]):
            continue
        if dtype.itemsize <= 2:  # Every value there is.
            source = torch.arange(1 << 16, dtype=torch.int32).short().view(dtype)
        else:
            ties = torch.arange(1 << 19, dtype=torch.int32).mul(1 << 12).view(torch.float32)
            source = torch.cat([random_tensor(dtype, 70_001), ties.to(dtype), -ties.to(dtype)])
        found = torch.empty(len(source), dtype=wanted)
        memory = [memoryview(each.view(torch.uint8).numpy()) for each in (found, source)]
        overflows = cast_items(memory[0], CASTS[target], memory[1], code)
        expected = source.to(wanted)
        numbers = ~expected.isnan()
        assert torch.equal(found.isnan(), ~numbers), code
        assert_same({code: found[numbers]}, {code: expected[numbers]})
        assert overflows == expected.isinf().sum() - source.double().isinf().sum()


def test_a_double_is_rounded_once():
    source = torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64)
    found = bytearray(2)
    cast_items(memoryview(found), "BF16", memoryview(source.numpy()), "F64")
    assert torch.frombuffer(found, dtype=torch.bfloat16).item() == 1 + 2**-7


def test_casts_and_copies_stay_within_their_buffers():
    eight = memoryview(bytearray(8))
    for wrong in [("F32", eight, "F16"), ("I32", eight, "F32"), ("F16", eight[:7], "BF16")]:
        with pytest.raises(ValueError):
            cast_items(eight, *wrong)
    for steps, strides, shape in [
        ([4], [8], [2]),
        ([8], [4], [2]),
        ([4], [-4], [2]),
        ([4], [4], [3]),
    ]:
        with pytest.raises(ValueError, match="outside"):
            copy_items(eight, steps, eight, strides, shape, 4, 0)


def test_a_cast_leaves_all_but_floats_alone_and_names_what_it_cannot_keep():
    state = {
        "weight": torch.randn(9 * MIB).to(torch.float8_e4m3fn),
        "mask": torch.tensor([1e9, -1e9, float("inf"), 1]),
        "ids": torch.arange(3),
        "phase": torch.ones(2, dtype=torch.cfloat),
        "packed": random_tensor(torch.float4_e2m1fn_x2, 4),
    }
    safetensors.torch.save_file(state, "source", {"note": "kept"})
    tensors, said = convert("source", "--dtype", "float16")
    assert_same(tensors, state | {name: state[name].half() for name in ("weight", "mask")})
    assert "'mask': 2 values overflowed float16" in said and "'packed' stays F4" in said
    assert len(said.splitlines()) == 2 and metadata_of("out.safetensors") == {"note": "kept"}
    assert_same(
        {"": convert("source", "--dtype=float64")[0]["weight"]}, {"": state["weight"].double()}
    )


def test_transformers_loads_a_converted_and_a_resharded_model():
    transformers = require("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, n_positions=16, vocab_size=99)
    model = transformers.GPT2LMHeadModel(config)
    for folder in ("model", "joined"):
        config.save_pretrained(folder)
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    torch.save(argparse.Namespace(), "model/training_args.bin")
    convert("model", "--max-shard-size", "20K", "--dtype", "bfloat16", to="model")
    assert len(list(Path("model").glob("model-*.safetensors"))) > 2
    os.remove("model/pytorch_model.bin")
    convert("model", to="joined")
    assert os.path.isfile("joined/model.safetensors")
    for folder in ("model", "joined"):
        loaded = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.bfloat16)
        assert_same(loaded.state_dict(), model.bfloat16().state_dict())


def test_a_tied_weight_in_an_index_is_named_and_a_lost_one_stops_it():
    save_shards({"w": torch.ones(2)}, "source")
    index = {"weight_map": dict.fromkeys(["w", "head"], "0.safetensors")}
    path = Path("source/model.safetensors.index.json")
    path.write_text(json.dumps(index | {"metadata": {"total_size": 16}}))
    assert_nothing_written(run("convert", "source", "out.safetensors"), "'head'", "in no shard")
    path.write_text(json.dumps(index | {"metadata": {"total_size": 8}}))
    tensors, said = convert("source")
    assert list(tensors) == ["w"] and "'head' is in the index but in no shard" in said


def test_it_will_not_replace_its_source():
    state = {"a": torch.ones(2), "b": torch.ones(3)}
    save_shards(state, "model")
    torch.save(state, "zip")
    os.symlink("zip", "link")
    os.link("zip", "twin")
    os.symlink("model/0.safetensors", "elsewhere")

    def snapshot():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = snapshot()
    index = "model/model.safetensors.index.json"
    for pair in [
        *(("zip", other) for other in ("zip", "./zip", "link", "twin")),
        *(("model", other) for other in ("model", "model/../model/", "model/1.safetensors", index)),
        ("model/0.safetensors", "model"),
        ("elsewhere", "model"),
    ]:
        assert_refused(run("convert", *pair, "--dtype", "float16"), 1, "the source")
    assert snapshot() == before


@pytest.mark.parametrize("flags", [[], ["--max-shard-size=1M"]])
@pytest.mark.parametrize("kind", [*CHECKED, "part of a storage"])
def test_a_damaged_source_leaves_the_old_destination(kind, flags):
    state = {"a": torch.ones(MIB), "z": torch.full([3 * MIB], 2.0)}
    if kind in SAVERS:
        SAVERS[kind](state, "source")
    else:
        torch.save(state | {"z": state["z"][:5]}, "source")
    old, _ = convert("source", *flags, to="out")
    listing = sorted(Path().rglob("*"))
    flip_bit("source/__0_0.distcp" if "dcp" in kind else "source", -MIB)
    assert_refused(run("convert", "source", "out", "--dtype=f16", *flags), 1, "'z'", "checksum")
    assert sorted(Path().rglob("*")) == listing
    assert_same(ft.load_file("out"), old)


def test_a_full_disk_is_reported(tmp_path):
    torch.save({"w": torch.ones(MIB)}, "source")
    os.mkdir("small")
    result = run("convert", "source", "small/out", under=with_tmpfs(tmp_path / "small", "size=1m"))
    assert_refused(result, 1, "small/out", "No space left")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_sources_that_it_cannot_read_and_misuse():
    torch.save({"w": torch.ones(1)}, "sound")
    torch.save({"w": torch.ones(1)}, "legacy", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile("sound") as sound:
        records = {name: sound.read(name) for name in sound.namelist()}
    for name, method, changes in [
        ("deflated", zipfile.ZIP_DEFLATED, {}),
        ("big", zipfile.ZIP_STORED, {"sound/byteorder": b"big"}),
        ("short", zipfile.ZIP_STORED, {"sound/data/0": b"12"}),
        ("script", zipfile.ZIP_STORED, {"sound/constants.pkl": b""}),
    ]:
        with zipfile.ZipFile(name, "w", method) as archive:
            for record, data in (records | changes).items():
                archive.writestr(record, data)
    Path("page").write_text("<html>")
    os.mkdir("empty")
    for source, words in {
        "legacy": "legacy format",
        "deflated": "compressed",
        "big": "big-endian",
        "short": "too short",
        "script": "TorchScript",
        "page": "HTML",
        "empty": "No checkpoint",
        "absent": "No such file",
    }.items():
        assert_nothing_written(run("convert", source, "out.safetensors"), source, words)
    assert_refused(run("convert", "sound", "absent/out"), 1, "absent/out", "No such file")
    assert_refused(run("convert", "sound"), 2, "DESTINATION")
    assert_refused(run("convert", "sound", "out", "--dtype", "int8"), 2, "int8", "bfloat16")
    assert_refused(run("convert", "sound", "out", "--max-shard-size", "0"), 2, "a size")


def forge_zeros(count, size):
    """A sparse file, which costs nothing to make or to read."""
    entry = {"dtype": "F32", "shape": [size // 4]}
    header = {f"{n}": entry | {"data_offsets": [n * size, n * size + size]} for n in range(count)}
    Path("source").write_bytes(forge(header))
    os.truncate("source", os.path.getsize("source") + count * size)


def test_memory_is_bounded_and_neither_torch_nor_numpy_is_needed():
    forge_zeros(1, 400 * MIB)
    code = """
        import sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        from support import MIB, memory_status
        from tensorferry.__main__ import main
        assert main(["convert", "source", "out", "--dtype", "bfloat16"]) == 0
        assert main(["convert", sys.argv[1], "small"]) == 0
        assert memory_status("VmHWM") < 256 * MIB
        """
    child = run_python(code, DATA / "0.1.0.pt")
    assert child.returncode == 0, child.stderr


def test_a_terminal_shows_progress():
    forge_zeros(2, 8 * MIB)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        assert run("convert", "source", "out", stderr=theirs).returncode == 0
        os.close(theirs)
        shown = terminal.read(10_000).decode()
    assert "] 100% converting" in shown and shown.endswith(" " * 20 + "\r")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_shard_behind(number):
    forge_zeros(4000, 4 * MIB)
    os.mkdir("out")
    command = [PROGRAM, "convert", "source", "out", "--max-shard-size=4M"]
    heed = functools.partial(signal.signal, number, signal.SIG_DFL)  # Background jobs ignore one.
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=heed) as child:
        try:
            eventually(lambda: os.listdir("out"))
        finally:
            child.send_signal(number)
        assert (child.stderr.read(), child.wait()) == (b"", -number)
    assert not os.listdir("out")
