"""The plan as a settings file whose comments say why each value was chosen."""

import textwrap
from collections.abc import Sequence

import numpy as np
from pydantic_core import to_jsonable_python

from segtrial.data.organs import LabelKind, describe_kinds, organ_values
from segtrial.data.splits import Split
from segtrial.planning.architecture import training_flops
from segtrial.planning.budget import Budget
from segtrial.planning.plan import Plan, fingerprint, training_images
from segtrial.planning.speed import device
from segtrial.settings import AUTO, Settings
from segtrial.settings.files import to_yaml
from segtrial.text import format_size, three_figures


def explain_plan(
    plan: Plan,
    split: Split,
    settings: Settings,
    budget: Budget,
    ct: Sequence[bool],
    kinds: Sequence[LabelKind],
    stages_reason: str,
) -> str:
    found = fingerprint(training_images(split), settings, plan.box_mm)
    region = "the box" if plan.box_mm else "a median scan"
    spacing = np.array([size or own for size, own in zip(plan.resampling.spacing, found.spacing_mm, strict=True)])
    median = format_size(found.spacing_mm.round(2))
    unit = "steps" if budget.steps else "minutes"
    entries: dict[str, tuple[object, str]] = {
        unit: (
            budget.amount,
            f"The values below were planned for this budget on this {device().upper()}, from "
            f"{len(training_images(split))} training scans. "
            "For another budget, run `segtrial init` again or delete them.",
        ),
        # Left empty while a label is undecided, so that the run can still settle it.
        "organs": (
            None if any(each.undecided for each in kinds) else organ_values(kinds),
            " ".join(describe_kinds(kinds)),
        ),
        "stages": (
            2 if plan.box_mm else 1,
            f"{stages_reason} The values below are those of the second stage." if plan.box_mm else stages_reason,
        ),
        "normalisation": (
            None if len(set(ct)) > 1 else "ct" if ct[0] else "zscore",
            "CT values mean the same in every scan, so all share one window, fitted to the labelled voxels."
            if all(ct)
            else "Intensities that are not CT have no fixed unit, so each scan is z-scored by itself.",
        ),
        "spacing": (
            plan.resampling.spacing,
            f"In mm. At the scans' median of {median}, a patch that the budget affords would see too little."
            if (spacing > 1.06 * found.spacing_mm).any()
            else f"In mm. The scans' median is {median}, and the budget affords it.",
        ),
        "slices_last": (
            plan.resampling.slices_last,
            "The thick axis differs between scans, so each is turned to make it z."
            if plan.resampling.slices_last
            else "The scans agree on their axes, so all keep right, front, head as x, y, z.",
        ),
        "patch": (
            plan.patch,
            f"It spans {format_size(map(three_figures, spacing * plan.patch))} mm, "
            f"where {region} spans {format_size(map(three_figures, found.extent_mm))} mm.",
        ),
        "batch": (plan.batch, "The budget affords this many patches in a step."),
    }
    if plan.levels:
        gflop = plan.batch * training_flops(plan.patch, plan.levels, found.channels) / 1e9
        entries["network"] = (
            plan.network.model_dump(include={"norm", "levels"}),
            f"The largest U-Net that the budget affords, at {gflop:.0f} GFLOP a step. A coarse axis has strides and "
            "kernels of 1 until the other axes have become as coarse.",
        )
    elif settings.network.name == AUTO and not settings.network.weights:
        why = "A pretrained encoder helps with thick slices and few labelled scans."
        entries["network"] = ({"name": plan.network.name}, why)
    given = settings.model_dump(mode="json", exclude_defaults=True)
    blocks = [
        _block("Set by you." if name in given and name != unit else why, {name: value})
        for name, (value, why) in entries.items()
    ]
    if others := {name: value for name, value in given.items() if name not in entries}:
        blocks.append(_block("Set by you.", others))
    return "\n".join(["# Use with: segtrial train DATA -c THIS_FILE\n", *blocks])


def _block(comment: str, values: dict) -> str:
    text = to_yaml(to_jsonable_python(values))
    return f"{textwrap.fill(comment, 100, initial_indent='# ', subsequent_indent='# ')}\n{text}"
