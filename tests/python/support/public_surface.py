"""Everything that a program can rely on, as one line for each fact.

Run this file to add what is new to data/promises.txt. A line is never taken out of that.
"""

import importlib
import inspect
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import cli_support
from support import missing

RECORD = Path(__file__).parents[1] / "data" / "promises.txt"
HEADER = Path(__file__).parents[3] / "include/tensorferry.h"
MODULES = ["", ".dcp", ".deepspeed", ".lightning", ".numpy", ".optim", ".torch", ".transformers"]
# What public calls give back, or DeepSpeed's builders hand out.
REACHED = {
    "_native": ["Buffer"],
    "_formats.report": ["Report"],
    "_formats.safetensors.open_file": ["Slice"],
    "optim._offload": ["Offloaded"],
    "deepspeed._async_io": ["aio_handle", "aio_read", "aio_write", "deepspeed_memcpy"],
    "deepspeed._gds": ["gds_handle"],
}
PROTOCOLS = {"enter", "exit", "await", "len", "iter", "contains", "getitem", "setitem", "delitem"}


def _clang(*arguments):
    names = (f"clang-{os.environ.get('LLVM_VERSION', 14)}", "clang")
    clang = next(filter(None, map(shutil.which, names)), None) or missing("clang")
    return subprocess.run([clang, *arguments], check=True, stdout=subprocess.PIPE).stdout


def c_facts(header=HEADER):
    """Symbols are covered too: the test `exports` holds the library to this header."""
    tree = json.loads(_clang("-fsyntax-only", "-Xclang", "-ast-dump=json", header))
    numbers = re.findall(r"^#define (FERRY_(?!API|VERSION)\w+) ", header.read_text(), re.M)
    for node in tree["inner"]:
        name, members = node.get("name", ""), node.get("inner", [])
        if node["kind"] == "EnumDecl":
            numbers += [each["name"] for each in members if each["kind"] == "EnumConstantDecl"]
        elif name.startswith("ferry_") and node["kind"] != "RecordDecl":
            yield f"c {name}: {node['type']['qualType']}"
        elif name.startswith("ferry_"):
            fields = {m["name"]: m["type"]["qualType"] for m in members if m["kind"] == "FieldDecl"}
            yield from (f"c {name}.{field}: {kind}" for field, kind in fields.items())
            numbers += [f"offsetof({name}, {field})" for field in fields]
            if fields and "struct_size" not in fields:  # The others may grow.
                numbers.append(f"sizeof({name})")
    lines = "".join(f'printf("c {each} = %lld\\n", (long long){each});' for each in numbers)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "numbers.c")
        source.write_text(f'#include <stdio.h>\n#include "{header}"\nint main() {{{lines}}}')
        _clang(source, "-o", f"{folder}/numbers")
        yield from subprocess.check_output(f"{folder}/numbers", text=True).splitlines()


def call_facts(label, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = []
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{label} takes any {each.kind.description}"
            continue
        name = f"#{place}" if each.kind is each.POSITIONAL_ONLY else each.name
        where = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
        if each.default is each.empty:
            required.append(name)
            yield f"{label} takes {name} {where}"
        else:
            is_named = inspect.ismodule(each.default) or inspect.isfunction(each.default)
            is_named |= name == "model_class"  # Its repr is transformers' own business.
            default = each.default.__name__ if is_named else repr(each.default)
            yield f"{label} takes {name} {where}, default {default}"
    yield f"{label} needs only ({', '.join(required)})"


def _is_ours(thing):
    return thing.__module__.startswith("tensorferry")


def object_facts(label, thing, is_made_by_users=True):
    yield label
    if not inspect.isclass(thing):
        yield from call_facts(label, thing) if callable(thing) else ()
        return
    for base in thing.__mro__[1:-1]:
        is_torchs = base in thing.__bases__ and base.__module__.startswith("torch")
        if is_torchs or issubclass(base, BaseException):
            yield f"{label} is a {base.__name__}"
    is_made_by_users &= thing.__name__ not in ("DiskTensor", "Request")
    if is_made_by_users and not issubclass(thing, BaseException):
        yield from call_facts(label, thing)
    for name in {name for base in filter(_is_ours, thing.__mro__) for name in vars(base)}:
        if not name.startswith("_"):
            yield from object_facts(f"{label}.{name}", getattr(thing, name))
        elif name.startswith("__") and name.strip("_") in PROTOCOLS:
            yield f"{label}.{name}"


def python_facts():
    for suffix in MODULES:
        module = importlib.import_module(f"tensorferry{suffix}")
        for name in module.__all__:
            yield from object_facts(f"python tensorferry{suffix}.{name}", getattr(module, name))
    for suffix, names in REACHED.items():
        module = importlib.import_module(f"tensorferry.{suffix}")
        for name in names:
            yield from object_facts(f"python {name}", getattr(module, name), "deepspeed" in suffix)


def command_facts():
    for command in re.findall(r"^  (\w+)  ", cli_support.run("--help").stdout, re.M):
        yield f"command {command}"
        text = cli_support.run(command, "--help").stdout
        for flag, value in re.findall(r"^  (--[\w-]+)( [A-Z])?", text, re.M):
            yield f"command {command} {flag}{' VALUE' if value else ''}"


def facts():
    return {*c_facts(), *python_facts(), *command_facts()}


def promised():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(promised() | facts())))
