"""The header's parser beside the stock library's, on generated headers."""

import json
import random
import re
from copy import deepcopy
from math import prod

import pytest
import safetensors
from safetensors_support import forge
from support import run_python

import tensorferry as ferry
from tensorferry._formats.safetensors.dtypes import BITS
from tensorferry._formats.safetensors.header import read_header

LETTERS = 'ab.0 _/"\\\b\n\t\0\x1f\x7f\xe9\u2028\ufffd\uffff\u6a21\U0001f600'
ODD_VALUES = [None, True, -1, 1.0, 0.5, 1e30, 2**64, 2**63, "1", "", [], {}, [[]], [1], {"a": [1]}]
ODD_BYTES = [
    *(bytes([byte]) for byte in b'019-+.eE"[]{},: \\/u\0\t\f\x80\xc0\xff'),
    b"",
    b"\\ud800",
]
# The stock library refuses these. JSON and the format's description leave them open.
OUR_LENIENCE = ("duplicate field", "number out of range")
UNKNOWN_WITH_SURROGATE = re.compile(rb'"unknown"[^}]*\\ud800')


def text_of(chance):
    return "".join(chance.choices(LETTERS, k=chance.randrange(5)))


def sound_header(chance):
    """Its members, and the size of its data."""
    members, end = {}, 0
    for _ in range(chance.randrange(6)):
        dtype = chance.choice(list(BITS))
        shape = chance.choices([0, 1, 2, 3, 4, 8], k=chance.randrange(4))
        size, spare = divmod(BITS[dtype] * prod(shape), 8)
        if not spare and (name := text_of(chance)) not in members:
            members[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
            end += size
            if chance.random() < 0.1:
                members[name]["unknown"] = deepcopy(chance.choice(ODD_VALUES))
    if chance.random() < 0.6:
        pairs = {text_of(chance): text_of(chance) for _ in range(chance.randrange(4))}
        members["__metadata__"] = chance.choice([pairs, pairs, pairs, None])
    return members, end


def spell(value, chance):
    """JSON, with any of the blanks, orders and escapes that it allows."""

    def blank():
        return chance.choice(["", "", "", " ", "\n", "\t\r "])

    if isinstance(value, dict):
        pairs = chance.sample(list(value.items()), len(value))
        text = ",".join(f"{spell(key, chance)}:{spell(each, chance)}" for key, each in pairs)
        text = f"{{{text}{blank()}}}"
    elif isinstance(value, list):
        text = f"[{','.join(spell(each, chance) for each in value)}{blank()}]"
    elif isinstance(value, str) and value.isascii() and chance.random() < 0.1:
        text = '"' + "".join(f"\\u{ord(letter):04X}" for letter in value) + '"'
    else:
        text = json.dumps(value, ensure_ascii=chance.random() < 0.5).replace("/", "\\/")
    return blank() + text + blank()


def change_a_value(members, chance):
    holder = members
    while holder:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        value = holder[key]
        if value and isinstance(value, dict | list) and chance.random() < 0.85:
            holder = value
        elif chance.random() < 0.15:
            del holder[key]
            return
        else:
            near = [value - 1, value + 1] * 8 if type(value) is int else list(BITS)
            holder[key] = deepcopy(chance.choice(ODD_VALUES + near))
            return


def generate(chance):
    members, size = sound_header(chance)
    fault = chance.choice(["none", "value", "value", "byte", "byte", "size"])
    if fault == "value":
        change_a_value(members, chance)
    text = spell(members, chance).encode()
    if fault == "byte":
        at = chance.randrange(len(text))
        text = text[:at] + chance.choice(ODD_BYTES) + text[at + chance.randrange(2) :]
    if fault == "size":
        size = max(0, size + chance.choice([-1, 1]))
    return forge(text, chance.randbytes(size))


def as_we_read(path, data):
    try:
        with ferry.File(path) as file:
            header = read_header(file, str(path))
    except ferry.FormatError:
        return None
    return header.metadata, {
        e.name: {"dtype": e.dtype, "shape": list(e.shape), "data": data[e.offset :][: e.size]}
        for e in header.entries
    }


@pytest.mark.parametrize("seed", range(4))
def test_we_accept_and_refuse_what_the_stock_library_does(path, seed):
    chance, accepted = random.Random(seed), 0
    for _ in range(800):
        path.write_bytes(data := generate(chance))
        try:
            tensors = dict(safetensors.deserialize(data))
        except safetensors.SafetensorError as error:
            is_left_open = any(words in str(error) for words in OUR_LENIENCE)
            if not is_left_open and not UNKNOWN_WITH_SURROGATE.search(data):
                assert as_we_read(path, data) is None, (data, error)
        else:
            with safetensors.safe_open(path, "numpy") as file:
                expected = file.metadata(), tensors
            # Only an empty tensor can have such a size. No framework could make it.
            is_past_limit = any(2**63 in tensor["shape"] for tensor in tensors.values())
            assert as_we_read(path, data) == (None if is_past_limit else expected), data
            accepted += 1
    assert 150 < accepted < 500


@pytest.mark.parametrize("start", [b'{"x":[', b'{"x":{"shape":[', b'{"__metadata__":['])
def test_a_header_of_99_mb_of_lists_is_refused_without_building_them(path, start):
    text = start + b"[]," * 33_000_000
    path.write_bytes(forge(text))
    code = """
        import sys, tensorferry
        from support import MIB, memory_status
        try:
            tensorferry.verify(sys.argv[1])
        except tensorferry.FormatError as error:
            print(error)
        assert memory_status("VmHWM") < 256 * MIB
        """
    child = run_python(code, path)
    assert child.returncode == 0 and "not valid JSON" in child.stdout, child.stderr
