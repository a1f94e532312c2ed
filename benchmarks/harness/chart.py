"""The README's chart, from the samples that the benchmarks saved."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.timing import Sample, gb_per_s, speed_ratio

OURS, THEIRS, INK = "#0b6e99", "#b0b7bf", "#24292f"


class Row(NamedTuple):
    """Speeds are in GB/s. The ratio pairs the turns of each round, as the tables do."""

    label: str
    peer: str
    ours: float
    theirs: float
    limit: float
    ratio: float


def _row(label: str, peer: str, result: dict[str, Any], *contenders: str) -> Row:
    ours, theirs, limit = (
        [Sample(**each) for each in result["samples"][name]] for name in (*contenders, "limit")
    )
    speeds = [gb_per_s(turns, result["size"]).median for turns in (ours, theirs, limit)]
    return Row(label, peer, speeds[0], speeds[1], speeds[2], speed_ratio(ours, theirs).median)


def rows(folder: Path) -> list[Row]:
    transfers, checkpoints = (
        json.loads((folder / f"{name}.json").read_text())["results"]
        for name in ("transfers", "checkpoints")
    )
    found = [
        _row(label, "DeepNVMe", transfers[work], f"tensorferry {kind}", f"DeepNVMe {kind}")
        for label, work, kind in (
            ("Read a tensor", "read", "tensor"),
            ("Scattered 64 KiB reads", "scattered", "buffer"),
            ("Write a tensor, synced", "new file", "tensor"),
        )
    ]
    for work, verb, manner in (("load", "Load", "cold"), ("save", "Save", "synced")):
        for kind, noun, stock, peer in (
            ("safetensors", "safetensors", "safetensors", "safetensors"),
            ("torch", "a torch zip", "torch", f"torch.{work}"),
            ("dcp", "a DCP folder", "DCP", f"dcp.{work}"),
        ):
            names = f"tensorferry {kind}", f"{stock} {kind}"
            found.append(_row(f"{verb} {noun}, {manner}", peer, checkpoints[work], *names))
    return found


def draw(chosen: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 0.9 + 0.36 * len(chosen)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(chosen):
        axes.barh(place - 0.2, row.ours, 0.38, color=OURS, label="tensorferry")
        axes.barh(place + 0.2, row.theirs, 0.38, color=THEIRS, label="what it replaces")
        axes.vlines(row.limit, place - 0.45, place + 0.45, INK, label="the drive's limit")
        note = f"  {row.ratio:.1f} \N{MULTIPLICATION SIGN} {row.peer}"
        axes.text(max(row.ours, row.theirs, row.limit), place, note, va="center", color=INK)
    axes.set_yticks(range(len(chosen)), [row.label for row in chosen])
    axes.set_ylim(len(chosen) - 0.4, -0.6)
    axes.set_xlim(0, 1.32 * max(max(row.ours, row.theirs, row.limit) for row in chosen))
    axes.set_xlabel("GB/s")
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    once = dict(zip(labels, handles, strict=True))
    figure.legend(once.values(), once, loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorferry"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )
