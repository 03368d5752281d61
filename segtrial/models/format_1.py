"""Format 1 stored a model as one U-Net, and its weights by position. These functions bring both up to format 2."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def migrate_card(card: dict[str, Any]) -> dict[str, Any]:
    card, plan = dict(card), dict(card["plan"])
    levels, norm = plan.pop("levels"), plan.pop("norm")
    multiple = np.prod([level["stride"] for level in levels], axis=0).tolist()
    card["plan"] = plan | {"network": {"name": "unet", "multiple": multiple, "levels": levels, "norm": norm}}
    stage = {key: card.pop(key) for key in ("plan", "normalisation", "window")}
    return card | {"stages": [stage], "labels": {"foreground": card["labels"]}}


def weight_names(count: int) -> list[str]:
    """The names of a U-Net's `count` weights, in the order that format 1 had."""
    levels, block = (count + 4) // 12, ("kernel", "scale", "offset")
    layers = [
        ("first", levels, block),
        ("second", levels, block),
        ("down", levels - 1, ("kernel",)),
        ("up", levels - 1, ("kernel", "bias")),
        ("decode", levels - 1, block),
    ]
    names = [f"{kind}{index}/{part}" for kind, many, parts in layers for index in range(many) for part in parts]
    return [*names, "head/kernel", "head/bias"]


def is_positional(arrays: Mapping[str, np.ndarray]) -> bool:
    return "arr_0" in arrays


def by_name(arrays: Mapping[str, np.ndarray], names: list[str]) -> dict[str, np.ndarray]:
    if len(arrays) != len(names):
        raise ValueError(f"it holds {len(arrays)} arrays, which no U-Net has")
    return {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}
