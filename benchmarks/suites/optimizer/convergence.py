"""Train a small language model on Python's own manual with each state_dtype, and compare losses."""

import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.func import functional_call

from benchmarks.harness import disk, options, report
from tensorferry.optim import AdamW

STATE_DTYPES = ("float32", "bfloat16", "int8")
WEIGHTS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
WIDTH, CONTEXT, BATCH, WARM_UP = 128, 32, 24, 20
TOLERANCE = 0.01


class Model(nn.Module):
    """Two transformer layers that predict the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.bytes(text[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


def passages() -> Tensor:
    text = bytearray("".join(topics.values()).encode())
    rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT + 1).long()
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def train(
    directory: Path, dtype: torch.dtype, state_dtype: str, steps: int
) -> tuple[list[float], float]:
    """Each step's loss, and the loss at the end on passages that were held out."""
    torch.manual_seed(0)
    model, rows = Model().to(dtype), passages()
    held_out, batches = rows[:512], torch.split(rows[512:], BATCH)
    optimizer = AdamW(model.parameters(), lr=2e-3, swap_dir=directory, state_dtype=state_dtype)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / steps)
    )

    def loss_on(text: Tensor) -> Tensor:
        """In float32, because many processors are very slow in bfloat16."""
        weights = {name: param.float() for name, param in model.named_parameters()}
        loss: Tensor = functional_call(model, weights, (text,))
        return loss

    losses = []
    for step in range(steps):
        loss = loss_on(batches[step % len(batches)])
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, loss_on(held_out).item()


def draw(curves: dict[tuple[str, str], list[float]], path: Path) -> None:
    """The curves hide one another, so their differences are drawn below them."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    grid = figure.subplots(2, len(WEIGHTS), sharex=True, sharey="row")
    for (above, below), weights in zip(grid.T, WEIGHTS, strict=True):
        for state_dtype in STATE_DTYPES:
            losses, exact = curves[weights, state_dtype], curves[weights, "float32"]
            above.plot(losses, linewidth=0.8, label=f"{state_dtype} state")
            below.plot([100 * (a / b - 1) for a, b in zip(losses, exact, strict=True)], lw=0.8)
        above.set_title(f"{weights} weights")
        below.set_xlabel("Step")
    grid[0, 0].set_ylabel("Loss")
    grid[1, 0].set_ylabel("% above float32 state")
    grid[0, -1].legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorferry"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> int:
    parser = options.parser("benchmarks.suites.optimizer.convergence", __doc__)
    parser.add_argument("--steps", type=options.count, default=200, help="default: 200")
    parser.add_argument("--chart", type=Path, help="where to draw the curves")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # So that the losses don't depend on the number of cores.
    curves, held_out, rows, worst = {}, {}, [], 0.0
    with disk.scratch_directory(arguments.dir) as directory:
        for weights, dtype in WEIGHTS.items():
            for state in STATE_DTYPES:
                losses, held_out[state] = train(directory, dtype, state, arguments.steps)
                curves[weights, state] = losses
                excess = held_out[state] / held_out["float32"] - 1
                worst = max(worst, abs(excess))
                last = statistics.mean(losses[-20:])
                rows.append(
                    [weights, state, f"{last:.4f}", f"{held_out[state]:.4f}", f"{excess:+.2%}"]
                )
    print(report.table(["Weights", "State", "Last 20 steps", "Held out", "Against float32"], rows))
    if arguments.chart:
        draw(curves, arguments.chart)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
