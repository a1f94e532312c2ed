"""Backward through a streamed model, and its weights and gradients in a swap directory."""

import copy
import datetime
import errno
import resource
from functools import partial
from pathlib import Path

import pytest
from interrupts import at_every_line, press_ctrl_c
from support import MIB, in_new_process, memory_status, require, run_two_ranks

torch = require("torch")

import torch.distributed as dist  # noqa: E402
from older_torch import has, needs  # noqa: E402
from stream_support import (  # noqa: E402
    Experts,
    Language,
    layers,
    read_by,
    saved,
    size_of,
    streamed,
    twins,
)
from test_stream_modules import MODULES  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint_sequential  # noqa: E402

import tensorferry.torch as ft  # noqa: E402
from tensorferry import ChecksumError  # noqa: E402
from tensorferry._io import progress  # noqa: E402
from tensorferry._native import default_engine  # noqa: E402
from tensorferry.optim import AdamW  # noqa: E402
from tensorferry.torch._stream import open_checkpoint, widening  # noqa: E402
from tensorferry.torch._stream.recycling import Recycler  # noqa: E402

X = torch.linspace(-1, 1, 512).view(2, 256)
TOKENS = torch.tensor([[0, 4098, 7, 8, 7]])
EXACTLY = {"rtol": 0, "atol": 0}
needs_grouped_mm = needs(hasattr(nn.functional, "grouped_mm"), "grouped_mm")


def plain(tensors):
    return {k: None if t is None else torch.empty_like(t).copy_(t) for k, t in tensors.items()}


def assert_same_gradients(model, resident, **tolerances):
    for name, parameter in model.named_parameters():
        assert (
            parameter.grad is None or not parameter.numel() or type(parameter.grad) is ft.DiskTensor
        ), name
    found, expected = (
        plain({k: p.grad for k, p in m.named_parameters()}) for m in (model, resident)
    )
    torch.testing.assert_close(found, expected, **tolerances)


def assert_same_weights(model, resident, **tolerances):
    torch.testing.assert_close(plain(model.state_dict()), dict(resident.state_dict()), **tolerances)


def moved_by(call):
    before = default_engine().stats()
    call()
    return [default_engine().stats()[key] - before[key] for key in ("read_bytes", "written_bytes")]


@pytest.mark.parametrize(
    "name", ["encoder", "recurrent", "convolutions", "parametrized", "irregular"]
)
def test_any_module_accumulates_the_same_gradients(tmp_path, name):
    resident, model = twins(MODULES[name], tmp_path, swap_dir=tmp_path)
    for x in torch.randn(2, 2, 5, 64):
        for each in (model, resident):
            each(x).square().sum().backward()
    assert_same_gradients(model, resident, **EXACTLY)


@pytest.mark.parametrize("way", ["select", "index"])
def test_experts_are_trained(tmp_path, way):
    resident, model = twins(partial(Experts, way), tmp_path, swap_dir=tmp_path)
    x, chosen = torch.randn(3, 128), torch.tensor([1, 1, 30])
    for each in (model, resident):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            each(x, chosen).square().mean().backward()
            optimizer.step()
    assert_same_weights(model, resident)


def test_few_of_the_gradients_that_are_let_go_together_are_kept_for_reuse():
    memory = Recycler(4 * MIB)
    held = [memory.empty([MIB], torch.uint8) for _ in range(20)]
    del held
    assert sum(map(len, memory._idle)) == 5 * MIB


class Stack(nn.Module):
    """Its experts straddle the pieces in which a gradient is written."""

    def __init__(self, is_transposed, shape):
        super().__init__()
        self.is_transposed, self.stack = is_transposed, nn.Parameter(torch.randn(shape) / 25)

    def forward(self, x, chosen):
        ends = chosen.bincount(minlength=len(self.stack)).cumsum(0).int()
        stack = self.stack.transpose(-2, -1) if self.is_transposed else self.stack
        return nn.functional.grouped_mm(x, stack, offs=ends)


@needs_grouped_mm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_gradient_of_a_stack_of_experts_is_made_in_pieces(tmp_path, is_transposed, dtype):
    make = partial(Stack, is_transposed, (12, 1048, 520) if is_transposed else (12, 520, 1048))
    resident, model = twins(make, tmp_path, 0.4, dtype, swap_dir=tmp_path)
    kinds, results = set(), []
    model.stack.register_hook(lambda gradient: kinds.add(type(gradient)))
    for each in (model, resident):
        x = torch.linspace(-1, 1, 5 * 520, dtype=dtype).view(5, 520).requires_grad_()
        for chosen in torch.tensor([[0, 1, 1, 3, 11], [1, 2, 2, 2, 3]]):
            each(x, chosen).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(each.parameters(), 1)
        results.append([x.grad, norm, *plain({0: each.stack.grad}).values()])
    assert kinds == {ft.DiskTensor}
    model.zero_grad()
    assert moved_by(model(x.detach(), chosen).sum().backward)[1] < model.stack.nbytes * 0.7
    for ours, theirs in zip(*results, strict=True):
        bound = 1e-3 if dtype == torch.float32 else 1e-2
        assert (ours - theirs).double().norm() < theirs.double().norm() * bound


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
def test_gradients_over_the_limit_are_made_in_pieces(tmp_path, is_tied, autocast):
    make = partial(Language, is_tied)
    resident, model = twins(make, tmp_path, share=0.2, swap_dir=tmp_path)
    norms = []
    for each in (model, resident):
        each.embedding.padding_idx = 8
        for _ in range(2):
            with torch.autocast("cpu", enabled=autocast):
                each(TOKENS).mul_(2).float().square().mean().backward()
        norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1))
    tolerances = {"rtol": 0.05, "atol": 1e-4} if autocast else {"rtol": 1e-4, "atol": 1e-7}
    torch.testing.assert_close(*norms, **tolerances)
    assert_same_gradients(model, resident, **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_clipping_and_unscaling_are_exact_and_move_nothing(tmp_path, dtype):
    resident, model = twins(layers, tmp_path, dtype=dtype, swap_dir=tmp_path)
    norms = []

    def clip(each, scaler):
        if dtype == torch.float32:
            scaler.unscale_(torch.optim.SGD(each.parameters()))
        norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.3))

    for each in (resident, model):
        each[3].requires_grad_(False)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(each(X.to(dtype)).sum()).backward()
        each(X.to(dtype))  # Nothing that this reads ahead is for the gradients.
        store_reads = moved_by(partial(clip, each, scaler))
    assert store_reads[0] <= size_of(model) / 8 and store_reads[1] == 0
    assert torch.equal(*norms)
    assert_same_gradients(model, resident, **EXACTLY)
    for each in (resident, model):
        each[5][0].weight.grad[3:9] += 1
        each[6][0].weight.grad.mul_(3).clamp_(-0.001, 0.001)
        each(X.to(dtype)).sum().backward()
        each[7].zero_grad(set_to_none=False)
        norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.3))
    assert torch.equal(*norms[2:])
    assert_same_gradients(model, resident, **EXACTLY)


@pytest.mark.parametrize("share", [0.3, 0.2], ids=["whole", "in pieces"])
def test_sixteen_bit_products_in_float32_differ_only_in_rounding(tmp_path, monkeypatch, share):
    monkeypatch.setattr(widening, "cpu_multiplies", lambda dtype: False)
    make = partial(layers, 4, 800)
    resident, model = twins(make, tmp_path, share, torch.bfloat16, swap_dir=tmp_path)
    x = torch.randn(2, 3, 800).bfloat16()
    for each in (model, resident):
        each(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), resident.parameters(), strict=True):
        assert (ours.grad - theirs.grad).float().norm() < theirs.grad.float().norm() / 200


def test_a_copy_keeps_its_gradients_out_of_memory_too(tmp_path):
    resident, model = twins(layers, tmp_path)
    layer = copy.deepcopy(model[0])
    for each in (layer, resident[0]):
        each(X).sum().backward()
    assert torch.equal(layer[0].weight.grad, resident[0][0].weight.grad)
    with pytest.raises(RuntimeError, match="nowhere to keep a gradient"):
        copy.deepcopy(model)(X).sum().backward()
    layer = copy.deepcopy(twins(layers, tmp_path, swap_dir=tmp_path)[1][0])
    layer(X).sum().backward()
    assert_same_gradients(layer, resident[0], **EXACTLY)


def test_a_scaler_skips_a_step_that_overflowed(tmp_path):
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 1)
    scaler.scale(model(X).sum() * 1e38).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert_same_weights(model, resident, **EXACTLY)


@pytest.mark.parametrize("reentrant", [False, True])
def test_steps_with_checkpointing_and_autocast_change_only_the_swap(tmp_path, reentrant):
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    for each in (model, resident):
        optimizer = AdamW(each.parameters(), lr=0.01, swap_dir=tmp_path, memory_limit="4M")
        for step in range(4):
            with torch.autocast("cpu", enabled=step > 0):
                x = X.clone().requires_grad_()
                loss = checkpoint_sequential(each, 4, x, use_reentrant=reentrant).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, resident, **EXACTLY)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_casts_and_copies_keep_their_values_when_the_weight_changes(tmp_path):
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    results = []
    for each in (model, resident):
        kept = []
        with torch.no_grad():
            for step in range(3):
                weight = each[step % 2][0].weight
                kept += [weight.double(), weight.half().float(), weight.half(), weight.half()]
                kept[-1][100:].add_(1)
                kept.append(copy.deepcopy(each[0])[0].weight)
                each(X)
                weight[40:50].mul_(2)
            each.double()[0][0].weight[7].zero_()
            results.append([each(X.double()), *plain(dict(enumerate(kept))).values()])
    torch.testing.assert_close(*results, **EXACTLY)


def test_lora_reads_each_weight_twice_and_writes_nothing(tmp_path):
    peft = require("peft")
    config = peft.LoraConfig(
        target_modules=[f"{at}.0" for at in range(48)], init_lora_weights=False
    )
    pair = []
    for base in twins(partial(layers, 48), tmp_path):
        torch.manual_seed(1)
        pair.append(peft.get_peft_model(base, config))
    optimizers = [
        torch.optim.AdamW(p for p in each.parameters() if p.requires_grad) for each in pair
    ]

    def step(at):
        pair[at](X).square().sum().backward()
        optimizers[at].step()
        optimizers[at].zero_grad()

    for _ in range(3):
        step(0)
        assert moved_by(partial(step, 1))[1] == 0
    assert_same_weights(pair[1], pair[0], **EXACTLY)
    assert read_by(pair[1], partial(step, 1)) <= 2 * 0.88 * 48 * 256 * 256 * 4


def test_a_swap_directory_that_is_too_small_fails_at_once(tmp_path):
    _, path = saved(layers, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(OSError, match=r"need 8,5\d\d,\d+ bytes in swap_dir"):
            streamed(layers, path, "1M", swap_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@in_new_process
def test_after_a_failed_write_only_loading_resumes(tmp_path, device):
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    model(X).sum().backward()
    optimizer.step()
    device.errno, device.bad_offset = errno.EIO, 2 * MIB
    with pytest.raises(OSError), torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.ones(parameter.shape))
    device.errno = 0
    for call in (partial(model, X), partial(ft.save, model.state_dict(), tmp_path / "half.pt")):
        with pytest.raises(RuntimeError, match="half updated"):
            call()
    model[:15].load_state_dict(resident[:15].state_dict())
    with pytest.raises(RuntimeError, match="half updated"):
        model(X)
    model.load_state_dict(open_checkpoint(tmp_path / "model.safetensors"))
    assert torch.equal(model(X), resident(X))

    optimizer.zero_grad()
    loss = model[-1](X).sum()
    device.errno, device.bad_offset = errno.EIO, 0
    with pytest.raises(OSError):
        loss.backward()
    device.errno = 0
    with pytest.raises(RuntimeError, match="gradient is half updated"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)


def test_ctrl_c_at_any_line_of_backward_leaves_training_usable(tmp_path):
    make = partial(layers, 1, 64)
    resident, path = saved(make, tmp_path)
    model, x = streamed(make, path, "64K", swap_dir=tmp_path), X[:, :64]

    def accumulate(each):
        each.zero_grad()
        for _ in range(2):
            each(x).sum().backward()

    accumulate(resident)
    folder = Path(ft.__file__).parent
    others = [
        f"/{each.name}" for each in folder.parent.rglob("*.py") if each.name != "gradients.py"
    ]
    for place, _ in at_every_line(partial(accumulate, model), press_ctrl_c, skipping=others):
        accumulate(model)
        assert_same_gradients(model, resident, **EXACTLY, msg=place)


@in_new_process
def test_training_memory_is_far_below_the_largest_gradient(tmp_path):
    def make():
        return nn.Sequential(nn.Embedding(40000, 1024), layers(8, 1024), nn.Linear(1024, 40000))

    with torch.device("meta"):
        shapes = {name: each.shape for name, each in make().state_dict().items()}
    ones = {name: torch.ones(()).expand(shape) for name, shape in shapes.items()}
    ft.save_file(ones, tmp_path / "model.safetensors")
    layers(2, 1024)(torch.ones(4, 1024)).sum().backward()
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    model = streamed(make, tmp_path, "32M", swap_dir=tmp_path)
    model(torch.arange(4)).sum().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1) > 1
    assert memory_status("VmHWM") - before < (32 + 96) * MIB


@pytest.mark.parametrize("has_swap", [False, True])
def test_load_model_matches_names_as_for_a_resident_model(tmp_path, has_swap):
    resident, model = twins(Language, tmp_path, 4, swap_dir=tmp_path if has_swap else None)
    state = Language(is_tied=False).double().state_dict() | {"extra": torch.ones(0)}
    del state["body.3.0.bias"]
    ft.save_file(state, tmp_path / "untied", max_shard_size="3M")
    ft.save_model(Language(), tmp_path / "tied.safetensors")
    for name in ("untied", "tied.safetensors"):
        found, expected = (ft.load_model(m, tmp_path / name, False) for m in (model, resident))
        assert found == expected and all(found) == (name == "untied")
        assert_same_weights(model, resident, **EXACTLY)

    with open(tmp_path / "model.safetensors", "r+b") as file:
        file.seek(-4, 2)
        file.write(b"rot!")
    with pytest.raises(ChecksumError):
        ft.load_model(model, tmp_path / "model.safetensors")
    assert_same_weights(model, resident, **EXACTLY)


class WithExtraState(nn.Linear):
    kept = torch.zeros(1)

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        self.kept = state


def test_what_a_module_keeps_from_load_model_is_in_memory(tmp_path):
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    resident.append(WithExtraState(2, 2))[-1].kept = torch.arange(3.0)
    ft.save_model(resident, tmp_path / "extra.safetensors")
    ft.load_model(model.append(WithExtraState(2, 2)), tmp_path / "extra.safetensors")
    assert model[-1].kept.tolist() == [0, 1, 2]


@in_new_process
def test_load_model_goes_from_disk_to_disk(tmp_path):
    progress._INTERVAL_S = 0  # Or a fast drive would be done between two reports.
    make = partial(layers, 16, 2048)  # 256 MiB.
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in make().state_dict().items()}
    for value in (0, 1):
        state = {name: torch.full((), float(value)).expand(shape) for name, shape in shapes.items()}
        ft.save_file(state, tmp_path / f"{value}.safetensors")
    model, reports = streamed(make, tmp_path / "0.safetensors", "32M", swap_dir=tmp_path), []
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    ft.load_model(model, tmp_path / "1.safetensors", progress=lambda *both: reports.append(both))
    assert memory_status("VmHWM") - before < 128 * MIB
    assert reports[-2][0] > 1.5 * size_of(model) and reports[-1][0] == reports[-1][1]
    assert all(each.min() == 1 for each in model.parameters())


def run_rank(rank, folder):
    rank, folder = int(rank), Path(folder)
    timeout, address = datetime.timedelta(seconds=60), (folder / "rendezvous").as_uri()
    (own := folder / f"{rank}").mkdir()
    resident, model = twins(Language, own, swap_dir=own)
    dist.init_process_group("gloo", address, timeout, world_size=2, rank=rank)
    batches = torch.arange(24).view(2, 2, 6) * 170
    for batch in batches:
        model(batch[rank]).square().mean().backward()
        resident(batch).square().mean().backward()
    assert_same_gradients(model, resident)
    for each, batch in (model, batches[0, rank]), (resident, batches[0]):
        torch.manual_seed(0)
        each.body.append(nn.Linear(128, 128))  # As PEFT adds layers, and passes by __call__.
        each.forward(batch).square().mean().backward()
    torch.testing.assert_close(*(each.body[-1].weight.grad for each in (model, resident)))
    with pytest.raises(RuntimeError, match="same parameters"):
        model.body[rank](X[:, :128]).sum().backward()

    if has(hasattr(nn.functional, "grouped_mm")):
        resident, model = twins(partial(Stack, True, (16, 128, 256)), own, swap_dir=own)
        chosen = torch.tensor([2, 9])
        model(X[rank, None], chosen[rank, None]).square().mean().backward()
        resident(X, chosen).square().mean().backward()
        assert_same_gradients(model, resident)

    resident, model = twins(layers, own)
    torch.manual_seed(0)
    first = nn.Linear(256, 256)
    ours, theirs = (
        nn.Sequential(copy.deepcopy(first), each.requires_grad_(False))
        for each in (model, resident)
    )
    wrapped = nn.parallel.DistributedDataParallel(ours)
    wrapped(X[rank]).sum().backward()
    theirs(X).sum().div(2).backward()
    torch.testing.assert_close(ours[0].weight.grad, theirs[0].weight.grad)
    assert read_by(model, partial(model, X)) > size_of(model) / 2
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_have_the_gradients_of_one_with_both_batches(tmp_path):
    run_two_ranks("test_stream_training", tmp_path)
