"""Where the masks to be scored come from: a model, or a folder of predictions."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cafcn_deploy.backends.cpu.host import usable_cores
from cafcn_deploy.datasets import Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.evaluation.protocols import PhotoSet
from cafcn_deploy.evaluation.scores import Scored, score
from cafcn_deploy.inference.groups import Group, Prediction
from cafcn_deploy.inputs.photos import read_full
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.results import Failure


def score_model(photo_sets: Sequence[PhotoSet], predictor: Predictor) -> Iterator[Scored]:
    """Masks are scored on the threads that predict them."""

    def groups() -> Iterator[Group]:
        for number, photo_set in enumerate(photo_sets):
            bank = predictor.encode_references(photo_set.references) if photo_set.references else None
            yield Group(str(number), [sample.photo for sample in (*photo_set.scored, *photo_set.fillers)], bank)

    def finish(group: Group, index: int, outcome: Prediction | Failure) -> Scored | None:
        if isinstance(outcome, Failure):
            raise outcome.error
        samples = photo_sets[int(group.name)].scored
        return score(samples[index], outcome.results[0].mask) if index < len(samples) else None

    yield from filter(None, predictor.map_groups(groups(), finish))


def score_folder(samples: Sequence[Sample], folder: Path) -> Iterator[Scored]:
    def score_file(sample: Sample) -> Scored:
        return score(sample, read_full(prediction_file(folder, sample))[..., 0])

    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        yield from pool.map(score_file, samples)


def require_predictions(samples: Sequence[Sample], folder: Path) -> list[Path]:
    paths = [prediction_file(folder, sample) for sample in samples]
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError(f"{missing[0]}: missing ({len(missing)} of {len(paths)} predictions are)")
    return paths


def prediction_file(folder: Path, sample: Sample) -> Path:
    return folder / sample.group / f"{sample.stem}.png"
