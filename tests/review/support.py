"""Scans that a threshold segments, and a scheduled model's nights without any server."""

from types import SimpleNamespace

import numpy as np

from segtrial import api
from segtrial.data.layouts import find_cases
from segtrial.data.splits import split_cases
from segtrial.data.survey import survey_data
from segtrial.prediction.predict import predict_and_review
from segtrial.retraining.incoming import IncomingFolders
from segtrial.retraining.reviewed import fates, with_reviewed
from segtrial.settings import Retraining, Settings
from tests.support import thresholding

USUAL = np.s_[2:4, 2:7, 2:5]


def scan(*boxes, level=140, seed=0, shape=(12, 10, 8)):
    image = np.random.default_rng(seed).integers(0, 20, shape).astype(np.int16)
    for box in boxes:
        image[box] = level
    return image


def patient(number):
    """Scans of one grid, each with noise of its own and a box in a place of its own."""
    x, y = 1 + number % 8, 1 + number // 8 % 4
    return scan(np.s_[x : x + 2, y : y + 5, 2:5], seed=1000 + number)


def edited(mask, value=1):
    """The mask with one more voxel."""
    mask = mask.copy()
    mask[tuple(np.argwhere(mask == 0)[0])] = value
    return mask


def named(card, content):
    segmenter = thresholding(card)
    segmenter.content = content
    return segmenter


def predict(model, scans, out, workspace, **options):
    return predict_and_review([model], scans, out, workspace, **options)


def states(out):
    return {row.case: row.state for row in api.review(out).cases}


class Lab:
    """The steps that a retraining takes before and after it trains."""

    def __init__(self, root, data, card, workspace):
        self.data, self.card, self.workspace = data, card, workspace
        self.incoming, self.out, self.champion, self.name = root / "incoming", root / "out", "first", "lab"
        self.incoming.mkdir()

    def night(self, **settings):
        settings, space = Settings(**settings), self.workspace
        rules = Retraining(incoming=self.incoming, outgoing=self.out)
        folders = IncomingFolders.of(rules, self.name, self.data, space)
        survey = survey_data(find_cases(self.data, settings.reading), space)
        survey, candidates = with_reviewed(survey, folders, folders.records(), settings, space)
        split = split_cases(survey, settings, space)
        reviewed = list(fates(candidates, survey, split, settings, space))
        folders.note_retraining("unchanged", reviewed)
        drawn = folders.segment(named(self.card, self.champion), 0, (), space)
        return SimpleNamespace(
            survey=survey,
            split=split,
            uses={each.case: each.use for each in reviewed},
            reasons={each.case: each.reason for each in reviewed},
            trained=[case for case in split.labelled if case.case.is_reviewed],
            drawn=[path.name for path in drawn.outputs] if drawn else [],
        )
