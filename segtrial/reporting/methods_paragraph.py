"""Write a methods paragraph from what runs recorded. A value that differs between runs is given with its variants."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Self

from segtrial.evaluation.agreement import LEAST_PAIRS
from segtrial.evaluation.intervals import RESAMPLES
from segtrial.evaluation.methods_text import MethodsText
from segtrial.evaluation.scores import CaseScore, spreads
from segtrial.models.card import ModelCard
from segtrial.planning.plan import Plan
from segtrial.reporting.references import REFERENCES, Citations
from segtrial.runs.folder import RunFolder
from segtrial.runs.results import RunSummary
from segtrial.settings import BASELINE, RESNET, UNET, Augment
from segtrial.text import format_size
from segtrial.training.records import Recipe


@dataclass(frozen=True)
class RecordedRun:
    recipe: Recipe
    card: ModelCard
    summary: RunSummary

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        stored = folder.stored_recipe()
        assert stored is not None
        return cls(stored.recipe, ModelCard.read(folder.model / "model.json"), folder.summary())


class MethodsWriter:
    """Each method adds a few sentences, in the order of the calls."""

    def __init__(self) -> None:
        self._citations, self._sentences = Citations(), list[str]()
        self._cite = self._citations.mark

    def text(self) -> MethodsText:
        return MethodsText(paragraph=" ".join(self._sentences), references=self._citations.references())

    def say(self, sentence: str) -> None:
        self._sentences.append(sentence)

    def opening(self, what: str) -> None:
        self.say(f"We used segtrial {metadata.version('segtrial')} to {what}.")

    def networks(self, cards: Sequence[ModelCard]) -> None:
        spacing = _either(_spacing(card.plan) for card in cards)
        self.say(f"Scans were resampled to {spacing}, and {_either(map(_normalisation, cards))}.")
        self.say(f"The network was {_either(self._network(card.plan) for card in cards)}.")
        if staged := [card for card in cards if card.locator]:
            some = "It" if len(staged) == len(cards) else f"In {len(staged)} of the {len(cards)} runs it"
            box = _either(format_size(card.plan.box_mm or ()) for card in staged)
            coarse = _either(_spacing(card.stages[0].plan) for card in staged)
            self.say(f"{some} worked inside a box of {box} mm, which a first U-Net at {coarse} placed.")

    def training(self, runs: Sequence[RecordedRun], titles: Mapping[str, str]) -> None:
        """`titles` has each method's name in prose."""
        recipes, requests = [run.recipe for run in runs], [run.recipe.request for run in runs]
        for method in dict.fromkeys(recipe.method for recipe in recipes):
            own = [run.summary.result for run in runs if run.recipe.method == method]
            scans = f"{_range(each.labelled for each in own)} labelled"
            if any(each.unlabelled for each in own):
                scans += f" and {_range(each.unlabelled for each in own)} unlabelled"
            how = "Supervised training" if method == BASELINE else f"Training by {titles[method]}{self._cite(method)}"
            steps, minutes = _range(each.steps for each in own), _range((each.train_seconds / 60 for each in own), 1)
            self.say(f"{how} used {scans} scans, and took {steps} steps in {minutes} minutes a run.")
        if any(recipe.method != BASELINE and recipe.method in REFERENCES for recipe in recipes):
            self.say("Each semi-supervised method differs from its paper in ways that segtrial's manual lists.")
        if starts := [each.start_from for each in requests if each.start_from and each.start_with == "weights"]:
            some = "The runs" if len(starts) == len(runs) else f"{len(starts)} of the {len(runs)} runs"
            self.say(f"{some} started from the weights of {_either(starts)}.")
        if tuning := [each.tuning_cases for each in requests if each.tuning_cases]:
            self.say(f"Of the labelled scans, {_range(tuning)} were set aside, to choose the post-processing by Dice.")
        self.say(f"The hardware was {_either(run.summary.cost.hardware for run in runs)}.")
        patches = _either(
            f"{each.plan.batch * each.groups} labelled patches of {format_size(each.plan.patch)}" for each in recipes
        )
        self.say(f"Each step had {patches} voxels, {_either(_augmentation(each.augment) for each in requests)}.")
        loss, optimiser = (
            _either(map(self._loss, runs)),
            _either(self._optimiser(each.optimiser) for each in requests),
        )
        rate = _either(f"{each.learning_rate:g}" for each in requests)
        self.say(
            f"The loss was {loss}. It was minimised with {optimiser}, at a learning rate that rose to {rate} and then "
            "followed a cosine. The final moving average of the weights was used; no held-out scan chose a checkpoint."
        )

    def prediction(self, cards: Sequence[ModelCard]) -> None:
        roi = _either(format_size(card.window.roi or card.plan.patch) for card in cards)
        overlap = _either(f"{card.window.overlap:.0%}" for card in cards)
        flips = _either("with" if card.window.flip_average else "without" for card in cards)
        self.say(
            f"Whole scans were segmented in windows of {roi} voxels that overlapped by {overlap}, {flips} averaging "
            f"over mirror images, and {_either(map(_post_processing, cards))}."
        )

    def evaluation(self, rows: Sequence[CaseScore], scans: int, tolerances_mm: Iterable[float], lesions: bool) -> None:
        if not (dice := spreads(rows).get("dice")):
            return
        cohort = f"{dice.cases} scans from {dice.subjects} subjects"
        if dice.cases == dice.subjects:
            self.say("Each scan was taken for a subject of its own, as nothing in the data showed two to be of one.")
            cohort = f"{dice.cases} scans"
        if scans > dice.cases:
            cohort += f", and of {scans - dice.cases} more scans whose references held no label,"
        tolerance = _either(f"{each:g}" for each in tolerances_mm)
        self.say(
            f"Masks of {cohort} were scored on the references' own grids, by "
            "the Dice coefficient, the 95th-percentile Hausdorff distance, the average symmetric surface distance and "
            f"the normalised surface Dice at {tolerance} mm{self._cite('metrics')}. Each was averaged over the scans "
            "whose reference has the label, and then over labels. A missed structure counted as Dice 0, with the "
            "scan's diagonal as its distances."
        )
        if any(row.partial for row in rows):
            self.say("Partly drawn references were scored on their drawn voxels, and gave no distances.")
        if lesions:
            self.say("A lesion was a 26-connected piece, and counted as found if the other mask touched it.")
        if dice.interval:
            self.say(
                f"The 95% intervals of the means are from a studentised bootstrap{self._cite('bootstrap')} with "
                f"{RESAMPLES:,} resamples of subjects; they do not include the variation between trainings."
            )
        if len({row.case for row in rows if row.volume_error_ml is not None and row.reference_ml}) >= LEAST_PAIRS:
            self.say(
                f"Volumes were compared by their 95% limits of agreement{self._cite('bland-altman')} and by the "
                f"intraclass correlation ICC(2,1){self._cite('icc')}, with each scan as one observation."
            )

    def contrasts(self, pairs: Iterable[int]) -> None:
        self.say(
            f"Differences in mean Dice were tested by a two-sided t-test on {_range(pairs)} pairs of runs that shared "
            f"a fold, a seed and their labelled scans, with Holm's correction{self._cite('holm')}."
        )

    def _network(self, plan: Plan) -> str:
        network = plan.network
        if network.name == UNET:
            widths = ", ".join(str(level.channels) for level in network.levels)
            return f"a {'2D' if plan.is_2d else '3D'} U-Net{self._cite(UNET)} with levels of {widths} channels"
        if network.name == RESNET:
            source = f", pretrained ({network.pretrained.source})" if network.pretrained else ""
            return f"a U-Net{self._cite(UNET)} with a slice-wise ResNet-18{self._cite(RESNET)} as its encoder{source}"
        return f"'{network.name}', from a plug-in"

    def _loss(self, run: RecordedRun) -> str:
        name = run.recipe.loss
        if name == "plain-dice-ce":
            return f"soft Dice{self._cite('dice-loss')} plus cross-entropy"
        if name != "dice-ce":
            return f"'{name}', from a plug-in"
        text = f"cross-entropy plus, for the labels in the batch, soft Dice{self._cite('dice-loss')} and its logarithm"
        if run.card.sometimes_absent_lesions():
            text += ", with a penalty on marking a lesion in a patch that had none"
        return text

    def _optimiser(self, name: str) -> str:
        if name == "muon":
            return f"Muon{self._cite('muon')} for the hidden kernels and AdamW{self._cite('adamw')} for other weights"
        return f"AdamW{self._cite('adamw')}"


def _spacing(plan: Plan) -> str:
    sides = [f"{side:.2g}" for side in plan.resampling.spacing if side]
    return " x ".join(sides) + (" mm" if len(sides) == 3 else " mm, with their own spacing kept on the other axes")


def _normalisation(card: ModelCard) -> str:
    ct = "CT was clipped and standardised with one window for all scans"
    others = "standardised by each scan's own mean and deviation"
    if not any(card.normalisation):
        return f"intensities were {others}"
    return ct if all(card.normalisation) else f"{ct}, while other channels were {others}"


def _augmentation(augment: Augment) -> str:
    spatial = {"rotation": augment.rotation_degrees, "scaling": augment.scale, "elastic deformation": augment.elastic}
    changes = [name for name, amount in spatial.items() if amount and augment.spatial_share]
    changes += ["mirroring"] if augment.flips else []
    changes += ["changes of intensity"] if augment.intensity else []
    return f"augmented by random {_listed(changes, 'and')}" if changes else "without augmentation"


def _post_processing(card: ModelCard) -> str:
    names = [label.name for label in card.labels if label.value in card.keep_largest]
    return f"only the largest cluster was kept of {_listed(names, 'and')}" if names else "no piece was removed"


def _either(values: Iterable[str]) -> str:
    return _listed(list(dict.fromkeys(values)), "or")


def _listed(words: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _range(values: Iterable[float], digits: int = 0) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:,.{digits}f}" for value in (ordered[0], ordered[-1])))
