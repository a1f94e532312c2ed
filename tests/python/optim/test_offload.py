"""offload() against plain torch optimizers."""

import errno
import warnings
from fractions import Fraction
from functools import partial

import pytest
from support import MIB, count_descriptors, require

torch = require("torch")

from older_torch import has  # noqa: E402

from tensorferry.optim import offload  # noqa: E402

optim = torch.optim
SHAPES = [(300, 257), (5, 3), (64, 64), (7,), (), (0, 4), (4, 3, 5, 6), (90_000,)]
KINDS = {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "stateless SGD": partial(optim.SGD, lr=0.1),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "Adafactor": optim.Adafactor,
    "Adagrad": optim.Adagrad,
    "Adadelta": optim.Adadelta,
    "Adamax": optim.Adamax,
    "ASGD": optim.ASGD,
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "Rprop": optim.Rprop,
    "foreach Adam": partial(optim.Adam, foreach=True, amsgrad=True),
    "fused AdamW": partial(optim.AdamW, fused=True, lr=torch.tensor(0.01)),
}
if has(hasattr(optim, "Muon")):
    KINDS["Muon"] = optim.Muon


def make_params(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]
    return [
        (t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t).requires_grad_()
        for t in tensors
    ]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps):
    """Each step leaves one parameter without a gradient."""
    params = params_of(optimizer)
    for step in steps:
        torch.manual_seed(step)
        for at, param in enumerate(params):
            param.grad = None if at == step % len(params) else torch.randn_like(param)
        optimizer.step()


def assert_identical(a, b):
    torch.testing.assert_close(params_of(a), params_of(b), rtol=0, atol=0)
    ours, theirs = a.state_dict(), b.state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)


def live_bytes(optimizer):
    return optimizer._swap.store.stats()["live_bytes"]


def build(name, dtype=torch.float32):
    shapes = SHAPES
    if name in ("Muon", "Adafactor"):
        shapes = [s for s in SHAPES if 0 not in s and (len(s) == 2 or name == "Adafactor")]
    params = make_params(shapes, dtype)
    return KINDS[name]([{"params": params[:2]}, {"params": params[2:], "lr": 0.003}])


@pytest.mark.parametrize("name", KINDS)
def test_bit_identical_to_the_plain_optimizer_across_a_saved_state(name, tmp_path, path):
    plain, swapped = build(name), offload(build(name), swap_dir=tmp_path, memory_limit="64K")
    train(plain, range(4))
    train(swapped, range(4))
    assert_identical(swapped, plain)
    in_memory = [t for s in swapped.state.values() for t in s.values() if type(t) is torch.Tensor]
    assert all(tensor.dim() == 0 for tensor in in_memory)

    swapped.save_state(path)
    resumed = offload(build(name), tmp_path)
    resumed.load_state(path)
    for new, old in zip(params_of(resumed), params_of(swapped), strict=True):
        new.detach().copy_(old)
    train(plain, range(4, 7))
    train(resumed, range(4, 7))
    assert_identical(resumed, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_other_dtypes(dtype, tmp_path):
    plain, swapped = build("RMSprop", dtype), offload(build("RMSprop", dtype), tmp_path, MIB)
    train(plain, range(3))
    train(swapped, range(3))
    assert_identical(swapped, plain)


@pytest.mark.parametrize("kind", [optim.SparseAdam, partial(optim.SGD, momentum=0.9)])
def test_sparse_gradients(kind, tmp_path, path):
    plain, swapped = kind(make_params([(50, 8)])), offload(kind(make_params([(50, 8)])), tmp_path)
    for step in range(3):
        for optimizer in (plain, swapped):
            rows = torch.tensor([step, 7, 7])
            optimizer.zero_grad()
            torch.nn.functional.embedding(rows, *params_of(optimizer), sparse=True).sum().backward()
            optimizer.step()
        swapped.save_state(path)
        swapped.load_state(path)
    assert torch.equal(*params_of(plain), *params_of(swapped))


def test_state_dicts_pass_both_ways_and_existing_state_is_taken_over(tmp_path):
    reference, plain, other = (build("foreach Adam") for _ in range(3))
    for optimizer in (reference, plain, other):
        train(optimizer, range(2))
    swapped = offload(other, tmp_path, "64K")
    assert live_bytes(swapped) > 3 * sum(p.nbytes for p in params_of(swapped))
    plain.load_state_dict(swapped.state_dict())
    swapped.state.clear()
    swapped.load_state_dict(reference.state_dict())
    for optimizer in (reference, plain, swapped):
        train(optimizer, range(2, 4))
    assert_identical(plain, reference)
    assert_identical(swapped, reference)


@pytest.mark.parametrize("scheduled_first", [False, True])
def test_schedulers_closures_hooks_scaling_and_new_groups(scheduled_first, tmp_path):
    def run(wrap):
        first, second, late = make_params([(200, 200), (200,), (200, 1)])
        optimizer, calls = optim.AdamW([("first", first), ("second", second)]), []
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        schedule = partial(optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9)
        scheduler = schedule(optimizer) if scheduled_first else None
        optimizer = wrap(optimizer)
        scheduler = scheduler or schedule(optimizer)
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        scaler = torch.amp.GradScaler("cpu")

        def closure(scale=lambda loss: loss):
            optimizer.zero_grad()
            loss = ((first + second) @ late).square().mean()
            scale(loss).backward()
            return loss

        for step in range(6):
            calls.append(optimizer.step(closure).item())
            closure(scaler.scale)
            first.grad[0, 0] *= float("inf") if step == 2 else 1
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        optimizer.add_param_group({"params": [("late", late)], "lr": 0.5})
        optimizer.step(closure)
        return optimizer, calls

    with warnings.catch_warnings(action="error", category=UserWarning):
        swapped, calls = run(lambda optimizer: offload(optimizer, tmp_path, "64K"))
    plain, expected = run(lambda optimizer: optimizer)
    assert calls == expected
    assert_identical(swapped, plain)


class Homemade(optim.Optimizer):
    """Counts steps outside the state, and keeps nested tensors that it replaces."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0})
        self.steps = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for group in self.param_groups:
            group["count"] += 1
            for param in (p for p in group["params"] if p.grad is not None):
                state = self.state[param]
                state.setdefault("alias", param.detach())
                state["past"] = [*state.get("past", [])[-1:], {"sign": param.grad > 0}]
                signs = sum(each["sign"].float() for each in state["past"])
                state["alias"] -= signs / (group["count"] + self.steps)


def test_an_optimizer_from_outside_torch(tmp_path, path):
    plain, swapped = Homemade(make_params()), offload(Homemade(make_params()), tmp_path, "64K")
    train(plain, range(4))
    train(swapped, range(4))
    assert_identical(swapped, plain)
    swapped.save_state(path)
    swapped.load_state(path)
    assert_identical(swapped, plain)


def test_a_parameter_that_is_listed_twice(tmp_path):
    with pytest.warns(UserWarning, match="duplicate"):
        plain, other = (optim.Adam(2 * make_params(SHAPES[:3])) for _ in range(2))
    swapped = offload(other, tmp_path, "64K")
    train(plain, range(3))
    train(swapped, range(3))
    assert_identical(swapped, plain)


def test_dropped_state_gives_its_disk_space_back(tmp_path):
    swapped = offload(build("SGD"), tmp_path)
    train(swapped, [1, 2])
    size = live_bytes(swapped)
    swapped.state.clear()
    train(swapped, [1, 2])
    assert live_bytes(swapped) == size

    descriptors = count_descriptors()
    del swapped
    assert count_descriptors() < descriptors


def test_what_cannot_work_is_refused_by_name(tmp_path):
    class NeedsClosure(optim.SGD):
        def step(self, closure):
            pass

    swapped = offload(build("SGD"), tmp_path)
    for optimizer, words in [
        (optim.LBFGS(make_params()), "LBFGS can't be offloaded"),
        (NeedsClosure(make_params()), "NeedsClosure can't be offloaded"),
        (optim.Adam(make_params(), differentiable=True), "Adam can't.*differentiable"),
        (swapped, "on disk already"),
        (swapped.optimizer, "on disk already"),
        (make_params(), "expected a torch optimizer, not list"),
    ]:
        with pytest.raises(TypeError, match=words):
            offload(optimizer, tmp_path)
    for use in (swapped.optimizer.step, swapped.optimizer.state_dict):
        with pytest.raises(RuntimeError, match=r"use the optimizer that offload\(\) returned"):
            use()


def test_an_update_across_parameters_is_caught_in_the_step(tmp_path):
    class Global(optim.SGD):
        def step(self, closure=None):
            for group in self.param_groups:
                group["norm"] = sum(float(p.grad.norm()) for p in group["params"])

    with pytest.raises(TypeError, match="Global can't be offloaded: its 'norm'"):
        train(offload(Global(make_params()), tmp_path, "64K"), [1])


def test_bad_arguments_leave_the_optimizer_usable(tmp_path):
    plain = build("Adagrad")
    with pytest.raises(FileNotFoundError, match="missing"):
        offload(plain, tmp_path / "missing")
    for limit, error in [(1, ValueError), ("much", ValueError), (2.5, TypeError)]:
        with pytest.raises(error, match="memory_limit"):
            offload(plain, tmp_path, limit)
    train(plain, [0])

    huge = torch.zeros(1).expand(2**50).requires_grad_()
    with pytest.raises(OSError, match=f"{2 * huge.nbytes} bytes") as caught:
        offload(optim.Adam([huge]), tmp_path)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(tmp_path))
    swapped = offload(build("SGD"), tmp_path)
    with pytest.raises(OSError, match="are free"):
        swapped.add_param_group({"params": [huge]})
    assert len(swapped.param_groups) == 2


def test_a_state_that_does_not_fit_changes_nothing(tmp_path, path):
    plain, swapped = build("RMSprop"), offload(build("RMSprop"), tmp_path)
    train(plain, range(2))
    train(swapped, range(2))
    params = make_params(SHAPES[::-1])
    reshaped = KINDS["RMSprop"]([{"params": params[:2]}, {"params": params[2:]}])
    for other, words in [
        (build("SGD"), "not RMSprop's state"),
        (optim.RMSprop(make_params()), r"groups of \[8\] parameters"),
        (reshaped, "has shape"),
    ]:
        train(other, [3])
        with pytest.raises(ValueError, match=words):
            swapped.load_state_dict(other.state_dict())
        offload(other, tmp_path).save_state(path)
        with pytest.raises(ValueError, match=words):
            swapped.load_state(path)
    train(plain, [2])
    train(swapped, [2])
    assert_identical(swapped, plain)


@pytest.mark.parametrize("name", [*KINDS, "fused SGD", "fused Adagrad"])
def test_a_subclass_of_a_torch_optimizer_takes_empty_groups(name, tmp_path):
    def make():
        optimizer = build(name if name in KINDS else name.removeprefix("fused "))
        for group in optimizer.param_groups:
            if name not in KINDS:
                group["fused"] = True
            elif "foreach" in group and not group.get("fused"):
                group["foreach"] = True
        optimizer.__class__ = type("Subclass", (type(optimizer),), {"__module__": __name__})
        return optimizer

    plain, swapped = make(), offload(make(), tmp_path, "64K")
    train(plain, range(2))
    train(swapped, range(2))
    assert_identical(swapped, plain)


class Averaging(optim.Optimizer):
    """Looks across groups, counts in several ways, and has modes, as schedule-free ones do."""

    def __init__(self, params):
        super().__init__([{"params": [p], "lr": 1 / at} for at, p in enumerate(params, 1)], {})
        self.tensor, self.fraction, self.training = torch.zeros(1), Fraction(0), True

    @torch.no_grad()
    def step(self, closure=None):
        self.tensor += 1
        self.fraction += 1
        self.late = getattr(self, "late", 0) + 1
        rate = self.param_groups[0]["lr"] / (self.tensor.item() + self.fraction + self.late)
        for at, group in enumerate(self.param_groups, 1):
            group["steps"] = group.get("steps", 0) + 1
            for param in (p for p in group["params"] if p.grad is not None):
                group["updates"] = group.get("updates", 0) + 1
                total = self.state[param].setdefault("total", torch.zeros_like(param))
                param -= total.add_(param.grad) * rate * at

    @torch.no_grad()
    def train(self, mode=True):
        if mode != self.training:
            for param in (p for p in params_of(self) if p in self.state):
                param += self.state[param]["total"] * (1 if mode else -1)
        self.training = mode

    def eval(self):
        self.train(False)

    def zero_grad(self):
        for param in params_of(self):
            param.grad = torch.zeros_like(param)


def test_groups_counters_and_methods_of_an_optimizer_from_outside_torch(tmp_path):
    plain, swapped = Averaging(make_params()), offload(Averaging(make_params()), tmp_path, "64K")
    counter = swapped.optimizer.tensor
    for optimizer in (plain, swapped):
        optimizer.step()
        train(optimizer, range(3))
        optimizer.eval()
    assert_identical(swapped, plain)
    assert counter == 4
    for optimizer in (plain, swapped):
        optimizer.train()
        optimizer.zero_grad()
        optimizer.step()
    assert_identical(swapped, plain)
    assert not hasattr(offload(build("SGD"), tmp_path), "train")


def test_a_replaced_tensor_gives_its_disk_space_back(tmp_path):
    swapped = offload(build("RMSprop"), tmp_path)
    train(swapped, [1])
    size, param = live_bytes(swapped), params_of(swapped)[0]
    swapped.state[param]["square_avg"] = torch.ones_like(param)
    train(swapped, [1])
    assert live_bytes(swapped) == size


def test_state_that_is_wider_than_its_parameter_is_not_narrowed(tmp_path, path):
    def make(dtype=torch.bfloat16):
        return offload(KINDS["SGD"](make_params([(64,)], dtype)), tmp_path)

    def momentum(optimizer):
        return optimizer.state_dict()["state"][0]["momentum_buffer"]

    first, second, wide = make(), make(), torch.linspace(0, 1, 64)
    first.state[params_of(first)[0]]["momentum_buffer"] = wide.clone()
    first.save_state(path)
    second.load_state(path)
    torch.testing.assert_close(momentum(second), wide, rtol=0, atol=0)
    second.load_state_dict(first.state_dict())
    assert momentum(second).dtype is torch.bfloat16
    if has(hasattr(optim, "preserve_state_dtype_on_load")):
        with optim.preserve_state_dtype_on_load():
            second.load_state_dict(first.state_dict())
        torch.testing.assert_close(momentum(second), wide, rtol=0, atol=0)

    converted = make(torch.float64)
    converted.load_state(path)
    assert momentum(converted).dtype is torch.float64
