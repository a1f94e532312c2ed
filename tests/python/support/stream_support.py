"""Small models, saved and then streamed beside their resident twins."""

import torch
from torch import nn

import tensorferry as ferry
import tensorferry.torch as ft


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def saved(make, folder, dtype=torch.float32):
    """The resident model, and its checkpoint."""
    torch.manual_seed(0)
    model, path = make().to(dtype).eval(), folder / "model.safetensors"
    ft.save_model(model, path)
    return model, path


def streamed(make, path, limit, dtype=torch.float32, **options):
    with torch.device("meta"):
        empty = make().to(dtype)
    return ft.stream(empty, path, memory_limit=limit, **options).eval()


def twins(make, folder, share=0.25, dtype=torch.float32, **options):
    resident, path = saved(make, folder, dtype)
    return resident, streamed(make, path, int(size_of(resident) * share), dtype, **options)


def bytes_read():
    """Counted as reads end, so it lags by what is being read ahead."""
    return ferry.default_engine().stats()["bytes_read"]


def layers(count=16, width=256):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)))


class Language(nn.Module):
    """Its embedding, which is also its output layer, is over half of it."""

    def __init__(self, is_tied=True):
        super().__init__()
        self.embedding = nn.Embedding(4099, 128)
        self.body = layers(12, 128)
        self.head = nn.Linear(128, 4099)
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


class Experts(nn.Module):
    """Row n of the input goes to expert `chosen[n]` of each layer. They come sorted."""

    def __init__(self, way="select"):
        super().__init__()
        self.way = way
        self.dense = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))
        self.stacks = nn.ParameterList(torch.randn(32, 128, 128) / 11 for _ in range(3))

    def forward(self, x, chosen):
        for dense, stack in zip(self.dense, self.stacks, strict=True):
            x = dense(x)
            if self.way == "select":
                x = torch.stack([stack[n] @ row for n, row in zip(chosen, x, strict=True)])
            elif self.way == "index":
                x = torch.bmm(stack[chosen], x.unsqueeze(-1)).squeeze(-1)
            else:
                ends = chosen.bincount(minlength=32).cumsum(0).int()
                x = nn.functional.grouped_mm(x, stack.transpose(1, 2), offs=ends)
        return x
