"""What a streamed model reads, and what it keeps."""

import importlib
import random
import sys
from functools import partial

import pytest
from support import MIB, in_new_process, memory_status, require

torch = require("torch")

from stream_support import (  # noqa: E402
    Experts,
    Language,
    layers,
    read_by,
    size_of,
    streamed,
    twins,
)
from torch import nn  # noqa: E402

import tensorferry.torch as ft  # noqa: E402
from tensorferry._native import default_engine  # noqa: E402
from tensorferry.torch._stream import buffers, statistics  # noqa: E402
from tensorferry.torch._stream.limits import spare_host_memory  # noqa: E402

EXPERT = 128 * 128 * 4


@pytest.fixture
def late(monkeypatch):
    """The names of weights that were asked for with no other's read started since theirs."""
    names, wait_for = [], buffers.Buffers.wait_for

    def noting(self, part):
        if not any(lease.is_wanted for other, lease in self.leases.items() if other is not part):
            names.append(part.weight.name)
        return wait_for(self, part)

    monkeypatch.setattr(buffers.Buffers, "wait_for", noting)
    return names


def test_a_fixed_share_stays_and_the_rest_is_read_once_a_pass(tmp_path, late):
    _, model = twins(partial(layers, 48), tmp_path)
    run = partial(model, torch.ones(1, 256))
    assert read_by(model, run) < 1.15 * size_of(model)
    run()
    for _ in range(140):  # Past the halving of the counts.
        held = statistics(model)
        assert read_by(model, run) == size_of(model) - held["resident_bytes"]
    assert held["memory_limit"] / 2 <= held["resident_bytes"]
    assert held["resident_bytes"] + held["window_bytes"] <= held["memory_limit"]
    assert late == []


def test_an_order_is_learnt_and_another_can_replace_it(tmp_path, late):
    resident, model = twins(partial(layers, 48), tmp_path)
    x = torch.ones(1, 256)
    for seed in range(2):
        order = random.Random(seed).sample(range(48), 48)
        order += [order[10], order[30]]
        ours, theirs = (nn.Sequential(*(each[at] for at in order)) for each in (model, resident))
        for _ in range(12):
            assert torch.equal(ours(x), theirs(x))
        late.clear()
        assert read_by(model, partial(ours, x)) <= size_of(model) * 0.92
        assert late == []


def test_only_the_used_rows_of_an_embedding_are_read(tmp_path):
    resident, model = twins(partial(Language, is_tied=False), tmp_path)
    tokens = torch.tensor([[5, 4000, 5, 6]])
    assert read_by(model, partial(model.embedding, tokens)) == 3 * 128 * 4
    assert torch.equal(model.embedding(tokens), resident.embedding(tokens))


@pytest.mark.parametrize("way", ["select", "index", "grouped"])
def test_only_routed_experts_are_read_and_the_most_used_stay(tmp_path, way):
    if way == "grouped" and not hasattr(nn.functional, "grouped_mm"):
        pytest.skip("this torch has no grouped_mm")
    resident, model = twins(partial(Experts, way), tmp_path)
    x = torch.randn(3, 128)

    def run(*chosen):
        assert torch.equal(model(x, torch.tensor(chosen)), resident(x, torch.tensor(chosen)))

    assert read_by(model, partial(run, 4, 4, 9)) <= (3 + 3 * 2) * EXPERT
    for other in range(2, 29):
        run(other, other + 1, other + 2)
    for other in range(2, 14):
        run(0, other, 31)
    assert read_by(model, partial(run, 0, 31, 31)) == 0
    assert 0 < read_by(model, partial(run, 0, 25, 31)) <= 3 * EXPERT


def test_experts_that_are_modules_stop_being_read_ahead(tmp_path):
    _, model = twins(partial(layers, 64), tmp_path)
    chance, x = random.Random(0), torch.ones(1, 256)

    def run(passes):
        for _ in range(passes):
            for first in range(0, 64, 16):
                model[first + chance.randrange(1, 16)](model[first](x))

    run(60)
    assert read_by(model, partial(run, 40)) <= 40 * 4 * size_of(model[0])


@in_new_process
def test_memory_stays_within_the_limit_and_reads_need_no_copy(tmp_path):
    def make():
        body = [nn.Linear(1024, 1024) for _ in range(24)]
        return nn.Sequential(nn.Embedding(9000, 1024), *body, nn.Linear(1024, 9000))

    with torch.device("meta"):
        shapes = {name: each.shape for name, each in make().state_dict().items()}
    zeros = {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}
    ft.save_file(zeros, tmp_path / "model.safetensors")
    # What torch loads on first use depends on its version and the CPU, and is not the model's.
    if torch.__version__ < "2.16":
        importlib.import_module("torch._dynamo")
    modules, tokens = set(sys.modules), torch.arange(4)
    for dtype in (torch.float32, torch.bfloat16):
        nn.Linear(1024, 1024, dtype=dtype)(torch.ones(4, 1024, dtype=dtype))
    before, moved = memory_status("VmRSS"), default_engine().stats()
    model = streamed(make, tmp_path, "32M")
    outputs = [model(tokens) for _ in range(3)]
    outputs.append(model.bfloat16()(tokens))
    assert all(each.grad_fn for each in outputs)
    assert (grown := memory_status("VmRSS") - before) < (32 + 32) * MIB, grown / MIB
    assert not {"torch._dynamo", "sympy"} & (sys.modules.keys() - modules)
    now = default_engine().stats()
    assert (
        now["staged_bytes"] - moved["staged_bytes"] < (now["read_bytes"] - moved["read_bytes"]) / 20
    )


@pytest.mark.parametrize(
    ("group", "files", "room"),
    [
        ("0::/", {}, 1000 << 10),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 500, "a/memory.current": 300}, 250),
        ("0::/unseen", {"memory.max": 900, "memory.current": 300}, 650),
        (
            "4:cpu,memory:/",
            {"memory/memory.limit_in_bytes": 700, "memory/memory.usage_in_bytes": 9},
            751,
        ),
    ],
)
def test_auto_goes_by_the_tightest_limit(tmp_path, monkeypatch, group, files, room):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    stat = "anon 7\ninactive_file 50\ntotal_inactive_file 60\n"
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {f"{name.rpartition('/')[0]}/memory.stat": stat for name in files}
    files |= {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n",
        "proc/self/cgroup": group,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}")
    assert spare_host_memory(tmp_path) == int(room * 0.7 / 2)
