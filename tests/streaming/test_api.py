import itertools
import threading

import compose
import numpy as np
import pytest
from skimage import data

from cafcn_deploy import InputError, Predictor
from cafcn_deploy.backends.base import Maps
from cafcn_deploy.engine.record import Engine
from cafcn_deploy.inference.rolling import SPACING, VIEW_LIFETIME
from cafcn_deploy.inference.session import only_results
from cafcn_deploy.inputs.frames import Frame, Stamp, make_step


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
        self.banks.append(int(inputs["valid"].sum()) if "valid" in inputs else None)
        return self.backend.make_bank(inputs)

    def decode(self, features, bank, weights):
        maps = [self.backend.decode(one, bank, row[None]) for one, row in zip(features, weights, strict=True)]
        return Maps(*map(np.concatenate, zip(*maps, strict=True)))

    def close(self):
        self.backend.close()


@pytest.fixture
def batching(predictor, monkeypatch):
    """Opens a Predictor whose engine takes batches, and gives it with that engine."""
    load, backends = Engine.load, []

    def open_(batch_size, **options):
        def load_batching(*arguments):
            backends.append(Batching(load(*arguments), batch_size))
            return backends[-1]

        monkeypatch.setattr(Engine, "load", load_batching)
        return Predictor(threads=2, **options), backends[-1]

    return open_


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


def test_pushing_gives_what_stream_does_and_goes_on_past_a_bad_frame(predictor, frames):
    session = predictor.session()
    pushed = [result for frame in frames[:14] for result in session.push(frame)]
    assert same(pushed, predictor.stream(frames[:14]))
    with pytest.raises(InputError, match="frame 14"):
        session.push(b"torn")
    assert [(result.name, result.present) for result in session.push(frames[14])] == [("000015", True)]


def test_a_frame_that_fails_leaves_the_others_in_order(photos, cups):
    rng = np.random.default_rng(0)
    noisy = [(photos[5] + rng.normal(0, 3, photos[5].shape)).clip(0, 255).astype(np.uint8) for _ in range(6)]
    slow = np.repeat(np.repeat(noisy[1], 12, 0), 12, 1)
    frames = [noisy[0], slow, None, noisy[2], None, noisy[3]]
    with Predictor(threads=4) as predictor:
        session, references = predictor.session(cups), predictor.encode_references(cups)
        futures = [session.submit(make_step(frame, number), only_results) for number, frame in enumerate(frames)]
        scores = [future.result()[0][0].score for future in futures if not future.exception()]
        assert scores == [r.score for r in predictor.stream([f for f in frames if f is not None], references)]


def test_several_cameras_form_a_group(predictor, photos):
    streamed = list(predictor.stream([tuple(photos[1:5])]))
    assert [result.name for result in streamed] == [f"{view}/000000" for view in range(4)]
    for result, grouped in zip(streamed, predictor.predict(photos[1:5]), strict=True):
        assert np.array_equal(result.mask, grouped.mask)


def test_the_batch_size_changes_nothing(predictor, batching, frames, photos):
    moments = [(frames[index], frames[index + 12], frames[index + 24]) for index in range(4)]
    batched, backend = batching(2)
    assert same(batched.stream(moments, ahead=4), predictor.stream(moments))
    assert sorted(backend.batches) == [1] * 4 + [2] * 4
    assert same(batched.predict(photos[:7]), predictor.predict(photos[:7]))
    assert same(batched.predict(photos[:5], photos[5:7]), predictor.predict(photos[:5], photos[5:7]))


def test_a_group_larger_than_the_bank_is_the_same_in_batches(batching, photos):
    (single, _), (batched, backend) = batching(1, bank=3), batching(4, bank=3)
    assert same(single.predict(photos), batched.predict(photos))
    assert backend.banks == [3] and max(backend.batches) == 4


def test_a_picture_is_encoded_once_for_all_objects(batching, photos):
    batched, _ = batching(1)
    one, three = (batched.encode_references({str(n): photos[0] for n in range(count)}) for count in (1, 3))
    backend, encoded = one.detector.matcher.backend, []
    for references in (one, three):
        backend.batches.clear()
        batched.predict(photos[:4], references)
        encoded.append(sum(backend.batches))
    assert 4 <= encoded[0] == encoded[1]


def test_each_frame_is_encoded_once_and_the_bank_is_spaced_and_bounded(batching, photos):
    batched, backend = batching(8, bank=3)
    assert all(result.present for result in batched.stream([photos[3]] * (3 * SPACING + 1)))
    assert sum(backend.batches) == 3 * SPACING + 1
    assert backend.banks[1::2] == [1, 2, 3, 3]  # each comes after a trial of the new frame alone


@pytest.mark.parametrize("empty", ["black", "gravel"])
def test_empty_frames_stay_out_of_the_bank(predictor, photos, empty):
    scene = np.dstack([data.gravel()[:240, :320]] * 3) * (empty == "gravel")
    *before, first, second = predictor.stream([scene] * (SPACING + 2) + [photos[3]] * 2)
    assert not any(result.present for result in before)
    for result, fresh in zip([first, second], predictor.stream([photos[3]] * 2), strict=True):
        assert result.present and np.array_equal(result.mask, fresh.mask)


def test_another_object_is_found_at_once_after_a_cut(predictor):
    cup, cat = (compose.compose(data.grass, [(name, 240, 180, 220, 0)]) for name in ("cup", "cat"))
    results = list(predictor.stream([cup[0]] * (2 * SPACING + 3) + [cat[0]] * 3))
    assert all(result.present for result in results)
    assert ((results[-3].mask > 127) == (np.asarray(cat[1]["cat"]) > 127)).mean() > 0.95


def test_a_source_that_has_gone_quiet_leaves_the_group(batching, photos):
    batched, backend = batching(1)
    session = batched.session()
    session.push((photos[0], photos[1]))
    for number in range(VIEW_LIFETIME + 1):
        session.submit([Frame(photos[0], Stamp(0, number))], only_results).result()
    assert backend.banks == [2] * (VIEW_LIFETIME + 1) + [1]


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

    streamed, alone = list(predictor.stream(noisy, cups)), predictor.predict(noisy, cups)
    assert flicker(streamed) < flicker(alone) / 2
    for result, expected in zip(predictor.stream(noisy[:5], cups, smooth=False), alone, strict=False):
        assert result.score == expected.score and np.array_equal(result.mask, expected.mask)
    assert len({result.present for result in streamed}) == 1


def test_nothing_lingers_after_a_cut(predictor, photos, cups):
    *_, after = predictor.stream([photos[5]] * 5 + [photos[3]], cups)
    assert np.array_equal(after.mask, predictor.predict([photos[3]], cups)[0].mask)
