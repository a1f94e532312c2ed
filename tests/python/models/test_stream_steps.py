"""Nothing that a streamed model holds in memory outlives the step that changes it."""

import pytest
from support import require

torch = require("torch")

from stream_support import layers, twins  # noqa: E402
from test_stream_training import EXACTLY, X, assert_same_weights  # noqa: E402

from tensorferry.optim import AdamW  # noqa: E402


@pytest.mark.parametrize("casts", [(1, 1, 1), (1, 0, 0, 1)])
def test_a_cast_that_is_read_ahead_has_the_last_steps_values(tmp_path, casts):
    resident, model = twins(layers, tmp_path, swap_dir=tmp_path)
    for each in (model, resident):
        optimizer = AdamW(each.parameters(), lr=0.01, swap_dir=tmp_path, memory_limit="4M")
        for is_cast in casts:
            with torch.autocast("cpu", enabled=bool(is_cast)):
                loss = each(X).square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, resident, **EXACTLY)
