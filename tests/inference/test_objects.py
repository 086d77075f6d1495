"""References: by name, from memory, and the one verdict that they give."""

import io

import compose
import numpy as np
import pytest
from skimage import data

from cafcn_deploy import InputError, Predictor, Reference


def iou(mask, truth):
    mask, truth = np.asarray(mask) > 127, np.asarray(truth) > 127
    return (mask & truth).sum() / (mask | truth).sum()


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def both():
    return compose.compose(data.gravel, [("cat", 350, 200, 200, 5), ("cup", 120, 160, 200, 0)])


def test_each_named_object_gets_its_own_result(predictor, views, both):
    picture, masks = both
    results = predictor.predict([picture, views["cup"][0]], {name: views[name] for name in ("cup", "cat")})
    assert [(r.name, r.as_record()["object"], r.present) for r in results] == [
        ("0", "cup", True),
        ("0", "cat", True),
        ("1", "cup", True),
        ("1", "cat", False),
    ]
    assert all(iou(result.mask, masks[result.object]) > 0.8 for result in results[:2])


def test_a_second_object_cures_the_false_finds_of_the_first(views):
    yellow = [np.asarray(view)[..., [0, 0, 2]] // 4 * 3 for view in views["cup"]]
    with Predictor(min_score=0, threads=1) as lenient:
        assert lenient.predict(yellow[:1], views["cup"])[0].present
        cup, lookalike = lenient.predict(yellow[:1], {"cup": views["cup"], "lookalike": yellow[1:]})
    assert (cup.present, lookalike.present) == (False, True)


def test_masks_and_boxes_in_memory_say_which_object_is_meant(predictor, both, tmp_path):
    reference, marks = compose.compose(*compose.SCENES["6-grass"])
    picture, masks = both
    for name in ("cup", "cat"):
        drawn = np.asarray(marks[name]) > 127
        marks[name].save(tmp_path / "mask.png")
        forms = [drawn, drawn.astype(np.uint8), drawn * np.uint8(255), png(marks[name]), tmp_path / "mask.png"]
        found = [predictor.predict(picture, Reference(png(reference), mask))[0] for mask in [*forms, marks[name]]]
        assert all(np.array_equal(result.mask, found[0].mask) for result in found)
        left, top, right, bottom = marks[name].getbbox()
        found += predictor.predict(picture, [Reference(reference, box=(left, top, right - left, bottom - top))])
        assert all(iou(result.mask, masks[name]) > 0.8 for result in found), name


@pytest.mark.parametrize(
    ("marks", "cause"),
    [
        ({"mask": np.ones((5, 7), bool)}, "its mask is 7×5, but it is 480×360"),
        ({"mask": np.zeros((360, 480), bool)}, "marks nothing"),
        ({"mask": np.ones((360, 480, 2))}, "shape"),
        ({"box": (500, 0, 20, 20)}, "holds none"),
        ({"box": (1, 2, 3)}, "four numbers"),
        ({"box": (1, 2, 3, 4), "mask": np.ones((360, 480), bool)}, "not both"),
    ],
)
def test_a_wrong_mark_is_refused(predictor, views, marks, cause):
    with pytest.raises(InputError, match=cause):
        predictor.encode_references(Reference(views["cup"][0], **marks))


@pytest.mark.parametrize("references", [{}, {"cup": []}, {"": "examples"}, {1: "examples"}, []])
def test_references_need_photos_and_names(predictor, references):
    with pytest.raises(InputError, match="at least one"):
        predictor.encode_references(references)


def test_photos_and_frames_get_one_verdict_and_a_repeated_reference_changes_nothing(predictor, views, cups):
    photos, references = sorted(cups.iterdir())[4:], predictor.encode_references(views["cup"])
    repeated = predictor.predict(photos, views["cup"] + views["cup"][:1])
    for photo, alone, again in zip(photos, predictor.predict(photos, references), repeated, strict=True):
        (streamed,) = predictor.stream([photo], references)
        assert alone.score == streamed.score == again.score
        assert np.array_equal(alone.mask, streamed.mask) and np.array_equal(alone.mask, again.mask)


def test_min_score_decides_presence_for_photos_and_frames(predictor, views, cups):
    photos = sorted(cups.iterdir())
    scores = [result.score for result in predictor.predict(photos, views["cup"])]
    limit = float(np.mean(sorted(scores)[3:5]))
    with Predictor(min_score=limit, threads=1) as strict:
        for found in (strict.predict(photos, views["cup"]), strict.stream(photos, views["cup"], smooth=False)):
            assert [(r.present, bool(r.mask.any())) for r in found] == [(score > limit,) * 2 for score in scores]


def test_nothing_is_found_where_a_photo_is_transparent(predictor, views):
    erased = views["cup"][0].convert("RGBA")
    erased.paste((0, 0, 0, 0), (200, 0, 230, 360))
    (result,) = predictor.predict(erased, views["cup"])
    assert result.present and not result.mask[:, 206:224].any()


def test_three_cups_are_three_instances_that_keep_their_ids(predictor, views):
    places = [("cup", 90, 100, 130, 0), ("cup", 330, 100, 130, 10), ("cup", 210, 270, 130, -10)]
    scene = np.asarray(compose.compose(data.gravel, places)[0])
    session, seen = predictor.session(views["cup"]), []
    for shift in range(0, 40, 8):
        (result,) = session.push(np.roll(scene, shift, axis=1))
        seen.append([instance.id for instance in sorted(result.instances, key=lambda instance: instance.box[0])])
    assert sorted(seen[0]) == [1, 2, 3] and seen == [seen[0]] * 5
