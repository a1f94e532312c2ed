"""Sound inputs for each fuzzer to start from, and words for it to try."""

import io
import json
import pickle
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

DATA = Path(__file__).resolve().parents[1] / "python/data"
DCP_FOLDER = DATA / "0.1.0-dcp"
SHARDS = {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}
LARGE_NUMBERS = [str(2**bits + step) for bits in (31, 32, 62, 63, 64) for step in (-1, 0)]
JSON_WORDS = [*LARGE_NUMBERS, "null", "true", "-1", "1e9", "NaN", "[]", "{}", "\\ud800", "\\u0000"]
KNOBS = ["backend", "block_size", "queue_depth", "threads", "single_submit", "overlap_events"]


def safetensors():
    import numpy as np

    from tensorferry._formats.safetensors.dtypes import BITS
    from tensorferry.numpy import save_file

    with tempfile.TemporaryDirectory() as folder:
        save_file({"a": np.ones((2, 3)), "b": np.ones(0, bool)}, f"{folder}/file", {"k": "v"})
        ours = Path(folder, "file").read_bytes()
    headers = [
        {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": dtype, "shape": [2, 4], "data_offsets": [0, bits]},
            "b": {"dtype": "U8", "shape": [0, 5], "data_offsets": [bits, bits]},
        }
        for dtype, bits in BITS.items()
    ]
    stored = (DATA / "version_1.safetensors").read_bytes()
    return [ours, stored, *(json.dumps(each).encode() for each in headers)], [*JSON_WORDS, *BITS]


def header():
    def without_data(file):
        return file[8 : 8 + int.from_bytes(file[:8], "little")].replace(b" " * 256, b"")

    (ours, stored, *bare), words = safetensors()
    return [without_data(ours), without_data(stored), *bare], [*words, "\\ud83d\\ude00", "é"]


def index():
    return shard_index()


def contents():
    with zipfile.ZipFile(DATA / "0.1.0.pt") as file:
        pickled = next(file.read(name) for name in file.namelist() if name.endswith("data.pkl"))
    words = ["_rebuild_tensor_v3", "_rebuild_parameter", "HalfStorage", "neg", "conj", "Size"]
    return [pickled], words


def zip_archive():
    def archive(method, protocol):
        class Pickler(pickle.Pickler):
            def persistent_id(self, value):
                return ("storage", int, "0", "cpu", 4) if value is ... else None

        pickled, out = io.BytesIO(), io.BytesIO()
        Pickler(pickled, protocol).dump({"w": [..., (1.5, b"x")], "s": {Path("p")}})
        with zipfile.ZipFile(out, "w", method) as file:
            file.writestr("archive/data.pkl", pickled.getvalue())
            file.writestr("archive/data/0", bytes(4))
        return out.getvalue()

    def every_kind():
        methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        return [archive(method, protocol) for method in methods for protocol in (2, 5)]

    inputs = [(DATA / "0.1.0.pt").read_bytes(), *every_kind()]
    # A CRC of zero is not checked, which lets mutations reach the pickle.
    with mock.patch.object(zipfile, "crc32", lambda *_: 0):
        inputs += every_kind()
        with mock.patch.object(zipfile, "ZIP64_LIMIT", 1):
            inputs += every_kind()
    return inputs, ["constants.pkl", "byteorder", "data/1", "PK\x06\x06", "PK\x06\x07"]


def shard_index():
    text = json.dumps({"metadata": {"total_size": 48}, "weight_map": SHARDS})
    words = [*JSON_WORDS, *SHARDS.values(), "..", "/", "dcp", "dcp/.metadata", "x" * 60]
    return [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")], words


def dcp_metadata():
    sealed = (DCP_FOLDER / ".metadata").read_bytes()
    return [sealed, sealed[: sealed.rindex(b"\ntensorferry")]], ["..", "/", "offset", "length"]


def sizes():
    return [b"4096", b"256M", b" 256 mib\r\n", b"0.25G", b"16777215.99999T"], LARGE_NUMBERS


def settings():
    text = (DATA / "settings-1.conf").read_text()
    encodings = ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")
    words = [*KNOBS, *LARGE_NUMBERS, "staging_bytes", "direct", "gds", "auto", "off", "aio"]
    return [text.encode(encoding) for encoding in encodings], words


def sweep_config():
    text = json.dumps({"block_size": ["1M", 4096], "sequential_requests": [True, False]})
    return [text.encode(), text.encode("utf-16")], [*KNOBS, *JSON_WORDS, "io_parallel"]
