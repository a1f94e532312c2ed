"""Twin parameters, for an optimizer on disk and one in memory."""

import torch

# With the least memory a chunk has 65,536 elements, and the first shape's state overfills it.
SHAPES = [(900, 701), (), (0, 3), (1,), (17,), (3, 5, 7), (65536,)]
LEAST_MEMORY = "64K"


def make_params(shapes=SHAPES, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def set_gradients(seed, *models):
    """Give each model the same gradients, which the first model's dtypes hold exactly."""
    noise = make_params([param.shape for param in models[0]], seed=seed + 100)
    for gradient, *params in zip(noise, *models, strict=True):
        for param in params:
            param.grad = gradient.detach().to(params[0].dtype).to(param.dtype, copy=True)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(*optimizers, seeds=range(3)):
    for seed in seeds:
        set_gradients(seed, *map(params_of, optimizers))
        for optimizer in optimizers:
            optimizer.step()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@torch.no_grad()
def copy_params(into, source):
    for param, values in zip(into, source, strict=True):
        param.copy_(values)
