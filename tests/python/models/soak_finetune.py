"""Twenty steps of a real model. They move so many bytes that only `make soak` takes them."""

import pytest
import torch
from support import missing
from test_finetune import assert_near, train
from tiny_models import transformers

from tensorferry.optim import AdamW
from tensorferry.torch import DiskTensor
from tensorferry.transformers import from_pretrained


@pytest.mark.timeout(600)
def test_distilgpt2_ends_with_the_weights_of_a_resident_run(tmp_path):
    name, steps = "distilbert/distilgpt2", range(20)
    try:
        resident = transformers.AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        missing(f"distilgpt2: {error}")
    model = from_pretrained(name, memory_limit="128M", swap_dir=tmp_path)
    assert all(isinstance(each, DiskTensor) for each in model.parameters())
    start = resident.lm_head.weight.detach().clone()
    train(resident, torch.optim.AdamW(resident.parameters(), lr=1e-5, fused=True), steps)
    train(model, AdamW(model.parameters(), lr=1e-5, swap_dir=tmp_path), steps)
    assert (resident.lm_head.weight - start).abs().max() > 1e-4
    assert_near(model, resident)
