import pytest

from cafcn_kernels.problem import Problem, batch_size

SHAPES = [(4, 5, 6), (1, 2, 3, 6), (1, 2, 3, 7), (4, 2, 3), (1, 2)]


def test_sizes_come_from_the_shapes():
    assert Problem.from_shapes(SHAPES, half=True) == Problem(5, 2, 3, 6, 7, True)
    assert batch_size([shape[0] for shape in SHAPES]) == 4


@pytest.mark.parametrize(("index", "shape"), [(0, (5, 6)), (1, (1, 2, 3, 8)), (3, (4, 1, 3)), (4, (1, 3))])
def test_shapes_that_disagree_are_refused(index, shape):
    with pytest.raises(ValueError, match="Expected Q"):
        Problem.from_shapes([*SHAPES[:index], shape, *SHAPES[index + 1 :]], half=True)


@pytest.mark.parametrize("sizes", [(0, 1, 1, 1, 1), (1, 2**12, 2**12, 1, 2**7)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match=r"at least 1|too large"):
        Problem(*sizes, True)


@pytest.mark.parametrize("batches", [(2, 3, 1, 1, 1), (0, 1, 1, 1, 1), (65536, 1, 1, 1, 1)])
def test_impossible_batches_are_refused(batches):
    with pytest.raises(ValueError, match="leading dimension"):
        batch_size(batches)
