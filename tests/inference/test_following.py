"""Following and searching, on composed scenes in which the truth is known."""

import compose
import cv2
import follow
import numpy as np
import pytest
from PIL import Image
from skimage import data

from cafcn_deploy import InputError, Predictor, Reference
from cafcn_deploy.evaluation.measures import iou

SIZE = (480, 360)


def scene(*objects, size=SIZE, background=data.grass):
    """The picture, and the last object's mask."""
    picture, _ = compose.compose(background, objects, size)
    mask = compose.compose(background, objects[-1:], size)[1][objects[-1][0]] if objects else Image.new("L", size)
    return np.asarray(picture), np.asarray(mask) > 127


def box_of(mask):
    return cv2.boundingRect(mask.astype(np.uint8))


def overlaps(results, truths):
    return [iou(result.mask > 127, truth) for result, truth in zip(results, truths, strict=True)]


@pytest.fixture(scope="module")
def passing():
    """A small cup crosses below a large cat, and passes its own twin."""
    others = [("cat", 240, 90, 200, 0), ("cup", 240, 215, 70, 0)]
    return list(zip(*(scene(*others, ("cup", x, 290, 70, x // 20)) for x in range(60, 420, 12)), strict=True))


@pytest.mark.parametrize("by", ["box", "mask"])
def test_the_marked_thing_is_followed_past_a_prominent_one_and_a_twin(predictor, passing, by):
    frames, truths = passing
    results = list(predictor.stream(frames, follow=box_of(truths[0]) if by == "box" else truths[0]))
    assert min(overlaps(results, truths)) > 0.7
    assert {result.object for result in results} == {None}
    assert {instance.id for result in results for instance in result.instances} == {1}


def test_large_searches_with_its_own_matcher_and_follows_with_edges(passing):
    frames, truths = (part[:4] for part in passing)
    cup, marked = scene(("cat", 120, 100, 150, 0), ("cup", 330, 250, 120, 20))
    photo, truth = scene(("cat", 300, 130, 220, 0), ("cup", 90, 280, 70, 0))
    masks = []
    for name in ("edge", "large"):
        with Predictor(name, backend="onnxruntime", precision="fp32") as predictor:
            masks.append([result.mask for result in predictor.stream(frames, follow=truths[0])])
            assert overlaps(predictor.predict([photo], Reference(cup, mask=marked)), [truth])[0] > 0.8
    assert np.array_equal(*masks)


def test_it_is_reported_gone_and_is_found_again_elsewhere(predictor):
    cat = ("cat", 120, 100, 150, 0)
    before = [scene(cat, ("cup", 100 + 4 * step, 270, 80, 0)) for step in range(4)]
    after = [scene(cat, ("cup", 400 - 2 * step, 90, 80, 10)) for step in range(10)]
    frames, truths = zip(*before, *[scene(cat)] * 12, *after, strict=True)
    results = list(predictor.stream(frames, follow=truths[0]))
    assert not any(result.present for result in results[4:16])
    assert min(overlaps(results[-3:], truths[-3:])) > 0.7


def test_several_things_are_numbered_and_reading_ahead_changes_nothing(predictor, passing):
    frames, truths = passing
    marks = [truths[0], (150, 10, 180, 160)]
    plain, ahead = (list(predictor.stream(frames[:8], follow=marks, ahead=count)) for count in (0, 4))
    assert [result.object for result in plain] == ["1", "2"] * 8
    assert all(result.present for result in plain)
    assert all(np.array_equal(one.mask, other.mask) for one, other in zip(plain, ahead, strict=True))


def test_things_are_added_and_removed_while_a_session_runs(predictor, passing):
    frames, truths = passing
    session = predictor.session()
    session.push(frames[0])
    session.follow("cup", truths[0], frame=frames[0])
    (result,) = session.push(frames[1])
    assert result.object == "cup"
    assert iou(result.mask > 127, truths[1]) > 0.7
    session.unfollow("cup")
    assert [result.object for result in session.push(frames[2])] == [None]


def test_a_source_may_change_its_resolution(predictor, passing):
    frames, truths = passing
    *_, last = predictor.stream([*frames[:2], cv2.resize(frames[2], (960, 720))], follow=truths[0])
    assert iou(last.mask[::2, ::2] > 127, truths[2]) > 0.7


@pytest.mark.parametrize("seed", range(6))
def test_any_box_in_any_frame_is_followed_without_a_fault(predictor, seed):
    rng = np.random.default_rng(seed)
    width, height = (int(side) for side in np.exp(rng.uniform(1, 6.5, 2)))
    frames = rng.integers(0, 256, (14, height, width, 3), np.uint8)
    box = rng.integers(0, width), rng.integers(0, height), rng.integers(1, 2 * width), rng.integers(1, 2 * height)
    results = list(predictor.stream(frames, follow=box))
    assert results[0].present
    assert all(result.mask.shape == (height, width) and 0 <= result.score <= 1 for result in results)


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ((500, 10, 20, 20), "holds none"),
        ((1, 2, 3), "four numbers"),
        (np.ones((10, 10), bool), "its mask is 10×10"),
        (np.zeros(SIZE[::-1], bool), "marks nothing"),
    ],
)
def test_a_bad_mark_is_named(predictor, passing, mark, message):
    with pytest.raises(InputError, match=message):
        list(predictor.stream(passing[0][:3], follow=mark, ahead=2))


def test_the_command_follows_by_box_and_by_mask(cli, read_results, passing, tmp_path):
    frames, truths = passing
    (tmp_path / "frames").mkdir()
    for number, frame in enumerate(frames[:5]):
        Image.fromarray(frame).save(tmp_path / f"frames/{number}.png")
    Image.fromarray(truths[0]).save(tmp_path / "cup.png")
    run = ["run", "--video", tmp_path / "frames", "--out", tmp_path / "out", "--save", "mask"]
    cli(*run, "--follow", tmp_path / "cup.png", "--follow", "150,10,180,160")
    assert [line["object"] for line in read_results(tmp_path / "out")] == ["1", "2"] * 5
    assert iou(np.asarray(Image.open(tmp_path / "out/masks/1/000004.png")) > 127, truths[4]) > 0.7
    assert "is neither" in cli(*run, "--follow", "1,2,3", status=2).stderr
    assert "holds none" in cli(*run, "--follow", "900,900,5,5", status=2).stderr
    assert len(read_results(tmp_path / "out")) == 10
    assert not (tmp_path / "out/earlier").exists()


@pytest.mark.parametrize("name", compose.OBJECTS)
def test_a_marked_reference_finds_its_own_object_and_no_other(predictor, name):
    places = {"cup": (80, 200, 110, 0), "cat": (240, 170, 190, 0), "helmet": (410, 200, 90, 0)}
    picture, masks = compose.compose(data.gravel, [(key, *place) for key, place in places.items()])
    (result,) = predictor.predict(picture, Reference(picture, mask=masks[name]))
    assert iou(result.mask > 127, np.asarray(masks[name]) > 127) > 0.8


def test_a_thirty_pixel_object_is_found_in_720p_photos_and_streams(predictor):
    photo, mask = scene(("cup", 240, 180, 200, 0), background=data.gravel)
    cup = predictor.encode_references(Reference(photo, mask=mask))
    empty, _ = scene(size=(1280, 720), background=data.rocket)
    small, truth = scene(("cup", 1010, 200, 30, 0), size=(1280, 720), background=data.rocket)
    nothing, found = predictor.predict([empty, small], cup)
    assert not nothing.present
    assert iou(found.mask > 127, truth) > 0.6
    results = list(predictor.stream([empty, *[small] * 16], cup, smooth=False))
    assert min(overlaps(results[-3:], [truth] * 3)) > 0.6


def test_a_twin_does_not_take_the_place_of_a_hidden_thing(predictor):
    frames = [follow.frame(number) for number in range(follow.FRAMES)]
    results = list(predictor.stream(frames, follow=follow.BOX))
    assert all(result.box[1] > 150 for result in results if result.present)  # the twin keeps above that
    assert not results[48].present and results[-1].present


def test_large_takes_its_second_look_with_its_own_matcher(caplog):
    photos, truths = zip(*(scene(("cup", x, 180, 260, x // 10)) for x in (200, 280)), strict=True)
    with caplog.at_level("INFO"), Predictor("large", precision="fp32", refine=True) as predictor:
        assert min(overlaps(predictor.predict(photos), truths)) > 0.95
    assert "borrows" not in caplog.text


def test_large_follows_with_edges_matcher_and_still_searches_with_its_own(caplog):
    photo, _ = scene(("cup", 200, 180, 260, 20))
    cup = Reference(photo, box=(90, 80, 220, 200))
    with caplog.at_level("INFO"), Predictor("large", precision="fp32") as predictor:
        (before,) = predictor.predict(photo, cup)
        assert all(result.present for result in predictor.stream([photo] * 3, follow=cup.box))
        (after,) = predictor.predict(photo, cup)
    assert caplog.text.count("large borrows edge's matcher") == 1
    assert before.present and after.score == before.score
