import pytest

TINY = """
name = "tiny"
steps = {steps}
validate_every = {validate_every}

[network]
kind = "edge"
input_size = 64
width = 32
deep_blocks = 1
context_blocks = 1

[batches]
groups = 2
group_size = 4
held_out = 0.25

[optimiser]
rate = 3e-3
"""


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Here and in child processes alike, so that both round the same way. It is also quicker on a busy machine."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory):
    """Writes the recipe of an `edge` that takes a few hundredths of a second a step."""

    def write(steps=60, validate_every=20):
        path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
        path.write_text(TINY.format(steps=steps, validate_every=validate_every))
        return path

    return write


@pytest.fixture(scope="session")
def pixels(cups):
    import numpy as np
    import torch

    from cafcn_deploy.inputs.photos import read_picture

    return torch.from_numpy(np.stack([read_picture(photo, 224).pixels for photo in sorted(cups.iterdir())[:3]]))
