"""Plan a run, and resample whatever the cache lacks."""

import json
import logging
from pathlib import Path

from segtrial.config_file import to_yaml
from segtrial.data.cache import Cache
from segtrial.inference.model import SavedModel
from segtrial.tasks.stage import progress, stage, uncached_task
from segtrial.text import by
from segtrial.tracking.scores import as_params
from segtrial.training.budget import with_budget
from segtrial.training.lineage import descended_from
from segtrial.training.recipe import cases_to_prepare, make_card, resolve, unlabelled_pool
from segtrial.training.run import Run

logger = logging.getLogger(__name__)


@uncached_task
def prepare(folder: Path) -> None:
    run = Run(folder)
    with stage(run, "prepare") as (record, log):
        split, settings = record.split, record.settings or with_budget(record.requested)
        plan = record.plan
        cache = Cache(run.workspace, plan.resampling, record.labels)
        with progress("Preparing") as update:
            cache.prepare(cases_to_prepare(split, settings), update)
        card = record.card or make_card(split, plan, cache, settings, record.modalities)
        if run.ancestor.exists():
            card = descended_from(SavedModel.read(run.ancestor).card, card)
        settings = resolve(settings, card)
        run.update(settings=settings, card=card)
        counts = {part: len(cases) for part, cases in split} | {"unlabelled": len(unlabelled_pool(split, settings))}
        digests = {"data.digest": record.data_digest, "split.digest": split.digest()}
        log.params(as_params(settings) | digests | {f"cases.{part}": count for part, count in counts.items()})
        log.files({"settings.yaml": to_yaml(settings), "split.json": json.dumps(split.names(), indent=1)})
        logger.info(
            "Plan: %s mm, %d patches of %s a step; %s.",
            by(plan.resampling.spacing),
            plan.batch,
            by(plan.patch),
            ", ".join(f"{count} {part}" for part, count in counts.items() if count),
        )
