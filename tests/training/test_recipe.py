from pathlib import Path

import pytest

from cafcn_deploy.errors import InputError
from cafcn_training.recipe import BUILT_IN, read_recipe
from cafcn_training.runs import stored_recipe, with_parts_kept

REPRODUCTION = Path(__file__).parents[2] / "benchmarks/reproduction"


@pytest.mark.parametrize("fine_tune", [False, True])
@pytest.mark.parametrize("path", [*BUILT_IN.glob("*.toml"), *REPRODUCTION.glob("*.toml")], ids=lambda path: path.stem)
def test_every_committed_recipe_reads(path, fine_tune):
    assert path.stem.startswith(read_recipe(str(path), fine_tune).name)


def test_cafcn_has_the_papers_settings():
    recipe = read_recipe("cafcn")
    optimiser = recipe.optimiser
    assert (optimiser.name, optimiser.rate, optimiser.momentum, optimiser.weight_decay) == ("sgd", 1e-4, 0.9, 0.005)
    assert (recipe.steps, optimiser.schedule, optimiser.tenth_every_epochs) == (60_000, "tenths", 50)
    assert (recipe.batches.grouping, recipe.batches.group_size) == ("gist", 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_recipe_saved_on_windows_reads_the_same(tiny_recipe, tmp_path, encoding):
    plain = tiny_recipe()
    (path := tmp_path / "windows.toml").write_bytes(plain.read_text().replace("\n", "\r\n").encode(encoding))
    assert read_recipe(str(path)) == read_recipe(str(plain))


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("validate_every", "validate_evry", "validate_evry"),
        ("input_size", "inputsize", "inputsize"),
        ("rate =", "rat =", "rat"),
        ("[batches]", "[batchs]", "batchs"),
        ("[optimiser]", "[fine_tune]\nstpes = 3\n[optimiser]", "stpes"),
        ('"edge"', '"egde"', "egde"),
        ("group_size = 4", "group_size = 1", "group_size"),
    ],
)
def test_a_mistake_is_named(tiny_recipe, right, wrong, named):
    path = tiny_recipe()
    path.write_text(path.read_text().replace(right, wrong))
    with pytest.raises(InputError, match=named):
        read_recipe(str(path))


def test_an_unknown_recipe_lists_the_known_ones():
    with pytest.raises(InputError, match="cafcn, edge, edge-clutter"):
        read_recipe("cafnc")


@pytest.mark.parametrize("name", ["edge", "large"])
def test_a_shipped_model_was_last_trained_by_a_committed_recipe(name):
    stems = [path.stem for path in BUILT_IN.glob(f"{name}*.toml")]
    recipes = [with_parts_kept(read_recipe(stem, fine_tune), name) for stem in stems for fine_tune in (False, True)]
    assert stored_recipe(name) in recipes


def test_a_cpu_and_fine_tuning_each_replace_their_own_keys():
    on_cpu, tuned = read_recipe("edge", on_cpu=True), read_recipe("edge", fine_tune=True, on_cpu=True)
    assert (on_cpu.batches.groups, on_cpu.steps, bool(on_cpu.teacher)) == (2, 8800, False)
    assert (tuned.steps, tuned.optimiser.rate, tuned.optimiser.clip) == (600, 4e-5, 2)
