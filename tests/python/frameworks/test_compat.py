"""torch's private names are all in tensorferry._compat, and the package works without them."""

import ast
import inspect
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support import run_python
from zip_support import assert_equal, flip_bit_in

import tensorferry
from tensorferry._compat import modules, serialization, tensors
from tensorferry.dcp import Reader, Writer
from tensorferry.optim import AdamW, offload
from tensorferry.optim._offload import Offloaded
from tensorferry.torch import load, save

PACKAGE = Path(tensorferry.__file__).parent
# Those of the standard library's objects. Names in its modules need no listing.
NOT_TORCHS = {"_asdict", "_condition", "_fields", "_make", "_replace", "_state"}


def is_private(name):
    return re.fullmatch(r"_(?!_)\w+", name) and not re.fullmatch("_[A-Z]{2,}", name)


def private_names_of(*objects):
    return {name for each in objects for name in dir(each) if is_private(name)}


def names_defined(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_private_names(tree, ours):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name) if ast.unparse(node).startswith("torch."):
                yield from filter(is_private, [name])
            case ast.Attribute(ast.Name(owner)) if owner in {"self", *sys.stdlib_module_names}:
                pass
            case ast.Attribute(_, name) | ast.Constant(str(name)) if is_private(name):
                yield from {name} - ours
            case ast.Constant(str(text)) if re.fullmatch(r"torch(\.\w+)+", text):
                yield from filter(is_private, text.split("."))
            case ast.Import() | ast.ImportFrom(level=0) if " torch" in ast.unparse(node):
                paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
                yield from filter(is_private, ".".join(paths).split("."))


def test_no_private_name_of_torchs_is_used_elsewhere():
    paths = [path for path in PACKAGE.rglob("*.py*") if path.suffix in (".py", ".pyi")]
    trees = {path: ast.parse(path.read_text()) for path in paths if path.parent.name != "_compat"}
    assert len(trees) > 50
    ours = {name for tree in trees.values() for name in names_defined(tree)}
    ours |= NOT_TORCHS | {name for path in paths for name in (path.stem, path.parent.name)}
    # A name that is also torch's passes only as an attribute of self.
    ours -= private_names_of(torch.Tensor, torch.nn.Module(), torch.optim.AdamW([torch.ones(1)]))
    found = {(p.name, name) for p, t in trees.items() for name in foreign_private_names(t, ours)}
    assert not found


@pytest.mark.parametrize("kind", [AdamW, Offloaded, Reader, Writer])
def test_no_subclass_of_torchs_touches_a_private_name(kind, tmp_path):
    base = next(each for each in kind.__mro__ if each.__module__.startswith("torch."))
    is_optimizer = issubclass(base, torch.optim.Optimizer)
    theirs = private_names_of(
        torch.optim.AdamW([torch.ones(1)]) if is_optimizer else base(tmp_path)
    )
    assert theirs
    tree = ast.parse(inspect.getsource(kind))
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert not theirs & {*used, *names_defined(tree)}


@pytest.mark.parametrize(
    "code",
    [
        "tensor._version",
        "torch._C.anything",
        "torch.serialization._load(f)",
        "import torch._dynamo",
        "from torch._utils import public",
        "from torch.serialization import _load as load",
        "getattr(optimizer, '_hooks', None)",
        "import_module('torch.distributed._tensor')",
    ],
)
def test_the_search_finds_each_way_to_use_one(code):
    assert list(foreign_private_names(ast.parse(code), ours={"_load"}))


class Public:
    """An object, less its private attributes."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)


@pytest.mark.filterwarnings("ignore:.*(sparse|TypedStorage).*")
def test_without_private_attributes():
    sparse = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 4.0], (3,))
    rebuilt = torch.sparse_coo_tensor(*tensors.sparse_parts(Public(sparse)), (3,))
    assert rebuilt.to_dense().tolist() == [2, 5, 0]

    tensor = torch.ones(4, dtype=torch.half)
    storage, kind = serialization.unwrap_storage(Public(tensor.storage()))
    assert (storage.data_ptr(), kind) == (tensor.data_ptr(), torch.HalfStorage)

    assert not modules.may_customize_loading(torch.nn.Linear(1, 1))
    assert modules.may_customize_loading(Public(torch.nn.Linear(1, 1)))


def test_storages_are_told_apart_without_their_handles(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_cdata", None)
    tensor, other = torch.ones(4), torch.ones(4)
    storages = [each.untyped_storage() for each in (tensor, tensor[1:], other)]
    first, second, third = map(serialization.storage_identity, storages)
    assert first == second != third


def test_loading_an_optimizers_state_warns_of_nothing(tmp_path, path):
    param = torch.ones(9, requires_grad=True)
    param.grad = torch.ones(9)
    optimizer = offload(torch.optim.Adam([param]), tmp_path)
    optimizer.step()
    optimizer.save_state(path)
    with warnings.catch_warnings(action="error"):
        optimizer.load_state(path)
        optimizer.load_state_dict(optimizer.state_dict())
    assert_equal(optimizer.state_dict()["state"][0]["exp_avg"], torch.full((9,), 0.1))


WITHOUT_LOOKUPS = """
    import sys, pytest
    from tensorferry._compat import lookup

    find, hidden = lookup.find, []

    def find_public(module, name):
        if name.startswith("_") or "._" in module:
            return hidden.append(name)
        return find(module, name)

    import older_torch  # The tests may still use them.
    lookup.find = find_public
    status = pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]])
    assert {"_load", "_StorageInfo", "_preserve_state_dtype_on_load"} <= set(hidden), hidden
    sys.exit(status)
    """
STILL_HOLD = {
    "zip": [
        "every_kind_of_value",
        "tied_weights_and_disjoint_views_still_share",
        "map_location",
        "a_file_from_the_first_release",
    ],
    "dcp": [
        "interchangeable_with_the_stock_pair",
        "a_flipped_bit_names_the_tensor",
        "a_folder_from_the_first_release",
    ],
    "offload": ["state_that_is_wider_than_its_parameter_is_not_narrowed"],
    "compat": [
        "loading_an_optimizers_state_warns_of_nothing",
        "a_changed_byte_and_skipped_data",
        "a_shard_becomes_a_dtensor",
    ],
}


def test_without_the_private_names_that_are_looked_up(tmp_path):
    tests = [
        f"{path}::test_{name}"
        for file, names in STILL_HOLD.items()
        for path in [next(Path(__file__).parents[1].glob(f"*/test_{file}.py"))]
        for name in names
    ]
    child = run_python(WITHOUT_LOOKUPS, f"--basetemp={tmp_path}/inner", *tests)
    assert child.returncode == 0, child.stdout + child.stderr


def test_a_changed_byte_and_skipped_data(path):
    tensor = torch.arange(1000.0)
    save(tensor, path)
    flip_bit_in(path, tensor)
    with pytest.raises(tensorferry.ChecksumError):
        load(path)
    with torch.serialization.skip_data():
        save(tensor, path)
    assert tensor.numpy().tobytes() not in path.read_bytes()


def test_a_shard_becomes_a_dtensor(monkeypatch):
    from torch.distributed.tensor import Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed, whole = torch.distributed, torch.arange(6.0).view(3, 2)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        made = tensors.dtensor_around(whole, mesh, (Shard(0),), whole.shape, whole.stride())
        assert made.placements == (Shard(0),)
        # No collective: gloo can hang if its group is destroyed just after one.
        assert (made.shape, made.device_mesh) == (whole.shape, mesh)
        assert_equal(made.to_local(), whole)
    finally:
        distributed.destroy_process_group()
