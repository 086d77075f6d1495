import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest

from cafcn_deploy import InputError, Predictor
from cafcn_deploy.backends.base import Maps
from cafcn_deploy.inference import banks
from cafcn_deploy.inference.banks import SPACING, VIEW_LIFETIME, RollingBank
from cafcn_deploy.inference.pipeline import Stream
from cafcn_deploy.inference.steady import prior_for_frames
from cafcn_deploy.inputs.frames import number_frames
from cafcn_deploy.inputs.photos import read_picture


def same(left, right):
    return all(
        a.as_record() == b.as_record() and np.array_equal(a.small_mask, b.small_mask)
        for a, b in zip(left, right, strict=True)
    )


class Batching:
    """The real engine behind a larger batch size, counting what it is asked for."""

    def __init__(self, backend, batch_size):
        self.backend, self.batch_size, self.batches, self.banks = backend, batch_size, [], []

    def encode(self, pixels):
        self.batches.append(len(pixels))
        return [self.backend.encode(one[None]) for one in pixels]

    def summaries(self, features):
        return np.concatenate([self.backend.summaries(one) for one in features])

    def make_bank(self, inputs):
        self.banks.append(int(inputs["valid"].sum()))
        return self.backend.make_bank(inputs)

    def decode(self, features, bank, weights):
        maps = [self.backend.decode(one, bank, row[None]) for one, row in zip(features, weights, strict=True)]
        return Maps(*map(np.concatenate, zip(*maps, strict=True)))


def stream_batched(predictor, frames, batch_size, **changes):
    pipeline = predictor._pipeline
    backend = Batching(pipeline.inference.backend, batch_size)
    pipeline = replace(pipeline, inference=replace(pipeline.inference, backend=backend), **changes)
    return list(Stream(pipeline, None, lambda _, result: result).run(number_frames(frames, False), 4)), backend


@pytest.mark.parametrize("with_references", [False, True])
def test_reading_ahead_changes_nothing_even_from_a_reused_buffer(predictor, frames, cups, with_references):
    references = cups if with_references else None

    def reusing():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[...] = frame
            yield buffer

    assert same(predictor.stream(frames, references), predictor.stream(reusing(), references, ahead=6))


def test_a_result_comes_before_the_next_frame_is_asked_for(predictor, frames):
    source = iter(frames)
    first = next(predictor.stream(source))
    assert (first.name, first.mask.shape, len(list(source))) == ("000000", (240, 320), len(frames) - 1)


def test_an_endless_stream_is_read_only_so_far_ahead_and_can_be_left(predictor, frames):
    counter = itertools.count()
    stream = predictor.stream((frames[0] for _ in counter), ahead=3)
    assert len(list(itertools.islice(stream, 5))) == 5
    stream.close()
    assert next(counter) <= 5 + 3
    assert "cafcn-feed" not in [thread.name for thread in threading.enumerate()]


def test_the_first_frame_agrees_with_predict(predictor, photos, cups):
    bank = predictor.encode_references(cups)
    stricter = replace(bank, prior=prior_for_frames(bank))
    for photo, alone in zip(photos, predictor.predict(photos, stricter), strict=True):
        (streamed,) = predictor.stream([photo], bank)
        assert streamed.score == pytest.approx(alone.score, abs=1e-4)
        assert np.array_equal(streamed.mask, alone.mask)


def test_several_cameras_form_a_group(predictor, photos):
    streamed = list(predictor.stream([tuple(photos[1:5])]))
    assert [result.name for result in streamed] == [f"{view}/000000" for view in range(4)]
    for result, grouped in zip(streamed, predictor.predict(photos[1:5]), strict=True):
        assert np.array_equal(result.mask, grouped.mask)


def test_the_batch_size_changes_nothing(predictor, frames):
    moments = [(frames[index], frames[index + 12], frames[index + 24]) for index in range(4)]
    results, backend = stream_batched(predictor, moments, batch_size=2)
    assert sorted(backend.batches) == [1] * 4 + [2] * 4
    assert same(results, predictor.stream(moments))


def test_each_frame_is_encoded_once_and_the_bank_is_spaced_and_bounded(predictor, frames, monkeypatch):
    monkeypatch.setattr(banks, "is_whole_scene", lambda _: False)
    _, backend = stream_batched(predictor, frames[: 3 * SPACING + 1], batch_size=8, capacity=3)
    assert sum(backend.batches) == 3 * SPACING + 1
    assert backend.banks[1::2] == [1, 2, 3, 3]  # each comes after a trial of the new frame alone


def test_empty_frames_stay_out_of_the_bank(predictor, frames, monkeypatch):
    monkeypatch.setattr(banks, "is_whole_scene", lambda _: True)
    _, backend = stream_batched(predictor, frames, batch_size=1)
    assert backend.banks == [1] * len(frames)


def test_a_source_that_has_gone_quiet_leaves_the_group(predictor, photos):
    inference = predictor._pipeline.inference
    encoded = inference.encode([read_picture(photos[0], inference.manifest.input_size)])
    rolling = RollingBank(inference, 4)
    rolling.advance([0, 1], [encoded, encoded])
    sizes = [len(rolling.advance([0], [encoded])[0].slots) for _ in range(VIEW_LIFETIME + 1)]
    assert sizes == [2] * VIEW_LIFETIME + [1]


def test_frames_may_change_size_and_kind(predictor, photos, cups):
    results = predictor.stream([photos[1], photos[1][:51, :77], cups / "3-cat.jpg"])
    assert [result.mask.shape for result in results] == [(240, 320), (51, 77), (360, 480)]


def test_refined_masks_are_full_size(predictor, frames):
    with Predictor(refine=True, threads=1) as refining:
        assert next(refining.stream(frames)).small_mask.shape == (240, 320)


@pytest.mark.parametrize("ahead", [0, 4])
@pytest.mark.parametrize("bad", [None, np.zeros((8, 8), np.uint8), ()])
def test_a_bad_frame_is_named_after_the_good_ones(predictor, frames, ahead, bad):
    stream = predictor.stream([*frames[:2], bad, *frames[:3]], ahead=ahead)
    assert len(list(itertools.islice(stream, 2))) == 2
    with pytest.raises(InputError, match="frame 2"):
        next(stream)


def test_a_path_is_not_an_iterable_of_frames(predictor):
    with pytest.raises(InputError, match="iterable of frames"):
        predictor.stream("video.mp4")


@pytest.mark.parametrize("ahead", [0, 2])
def test_a_stream_ends_with_its_predictor(predictor, frames, ahead):
    with Predictor(threads=1) as closing:
        next(stream := closing.stream(frames, ahead=ahead))
    with pytest.raises(InputError, match="closed"):
        list(stream)


def test_a_noisy_still_scene_is_steadier_than_its_frames_alone(predictor, photos, cups):
    rng = np.random.default_rng(0)
    noisy = [(photos[5] + rng.normal(0, 5, photos[5].shape)).clip(0, 255).astype(np.uint8) for _ in range(30)]

    def flicker(results):
        return np.abs(np.diff([result.small_mask.astype(float) for result in results], axis=0)).mean()

    sure_to_be_there = replace(predictor.encode_references(cups), prior=0.999)
    streamed = list(predictor.stream(noisy, sure_to_be_there))
    assert flicker(streamed) < flicker(predictor.predict(noisy, sure_to_be_there)) / 2
    assert len({result.present for result in streamed}) == 1


def test_nothing_lingers_after_a_cut(predictor, photos, cups):
    *_, after = predictor.stream([photos[5]] * 5 + [photos[3]], cups)
    assert np.array_equal(after.mask, predictor.predict([photos[3]], cups)[0].mask)
