"""What a long training of a whole model needs: live batch norms, episodes as tensors, and replayed steps."""

import copy

import cv2
import msgspec
import numpy as np
import pytest
import torch

from cafcn_deploy import InputError
from cafcn_deploy.bundle.cells import REFERENCE_CELLS, Memory
from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.evaluation.measures import iou
from cafcn_training import runs
from cafcn_training.data.episodes import Episode
from cafcn_training.data.scripts import write_script
from cafcn_training.data.views import Pose
from cafcn_training.models.norms import unfold_batch_norms
from cafcn_training.recipe import Episodes, read_recipe
from cafcn_training.train.episode_lessons import EpisodeLessons
from cafcn_training.train.loop import train
from cafcn_training.train.matching import Player
from cafcn_training.train.replay import Replay


@pytest.fixture
def edge():
    return runs.load_network("edge")[0].requires_grad_(False)


def square(centre, size):
    steps = (np.arange(128) + 0.5) / 128
    inside = np.outer(abs(steps - centre[1]) < size / 2, abs(steps - centre[0]) < size / 2)
    return inside.astype(np.float32), Pose(np.array(centre), np.full(2, size))


def played_banks(network, episode, seed=0):
    """What the matcher's bank is made from, in each frame."""
    made, make_bank = [], network.matcher.make_bank
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network.matcher, "make_bank", lambda *inputs: made.append(inputs) or make_bank(*inputs))
        Player(network, compiled=False).play(write_script(np.random.default_rng(seed), [episode]))
    return made


def test_unfolded_norms_change_nothing_and_can_follow_the_batch(edge, pixels):
    before = edge.encode(pixels)[1]
    unfold_batch_norms(edge, lambda: edge.encode(pixels))
    torch.testing.assert_close(edge.encode(pixels)[1], before, atol=2e-3, rtol=1e-3)
    live = edge.train().encode(pixels)[1]
    assert all((now - then).norm() < 0.1 * then.norm() for now, then in zip(live, before, strict=True))


def test_training_fills_the_bank_as_the_runner_does(edge, pixels):
    pictures = list(pixels[:, :128, :128].numpy())
    marks = [square(centre, 0.4)[0] for centre in [(0.3, 0.4), (0.5, 0.5), (0.7, 0.6)]]
    episode = Episode("search", pictures, marks, pictures[:1] * 4, marks[:1] * 4)
    cells, prior, hints = played_banks(edge, episode)[0]

    summaries = edge.encode_cells(torch.from_numpy(np.stack(pictures)))[0].numpy()
    summaries[..., -4:] = write_script(np.random.default_rng(0), [episode]).labels
    expected = Memory(list(summaries)).bank_inputs()
    np.testing.assert_allclose(cells[:, :REFERENCE_CELLS], expected["cells"][:, :REFERENCE_CELLS], atol=1e-4)
    np.testing.assert_allclose(hints, expected["hints"], atol=1e-4)
    assert not prior.any()


def test_the_last_mask_is_moved_to_where_the_object_is_expected(edge):
    places = [((0.3, 0.4), 0.3), ((0.6, 0.5), 0.45), ((0.5, 0.7), 0.3), ((0.7, 0.3), 0.4)]
    truths, poses = map(list, zip(*(square(*place) for place in places), strict=True))
    frames = [(truth[..., None] * [200, 0, 0] + 40).astype(np.uint8) for truth in truths]
    episode = Episode("clip", frames[:1], truths[:1], frames, truths, truths, poses, poses, [1.0] * 4)
    overlaps = []
    for seed in range(5):
        priors = [inputs[1].view(8, 8, 2, 2).permute(0, 2, 1, 3) for inputs in played_banks(edge, episode, seed)]
        pairs = zip(priors, truths, strict=True)
        overlaps.append([iou(prior.reshape(16, 16).numpy() > 0.5, truth[4::8, 4::8] > 0.5) for prior, truth in pairs])
    assert np.median(overlaps, 0).min() > 0.7  # some are spoilt on purpose


def test_all_of_a_model_trains_on_at_another_size(dataset, tmp_path):
    recipe = read_recipe("edge-full", fine_tune=True)
    recipe = msgspec.structs.replace(
        recipe,
        network=msgspec.structs.replace(recipe.network, input_size=128),
        batches=msgspec.structs.replace(recipe.batches, groups=1, group_size=4),
        episodes=Episodes(1, 1),
    )
    list(train(recipe, [dataset], tmp_path / "start", init="edge", max_steps=0))
    list(train(recipe, [dataset], tmp_path / "end", init="edge", max_steps=2))
    before, after = (runs.load_network(tmp_path / name)[0] for name in ("start", "end"))
    assert after.input_size == 128
    for name in ("backbone.bn1.running_var", "imitate.weight", "voter.turn.weight", "matcher.detail.weight"):
        assert not torch.equal(before.state_dict()[name], after.state_dict()[name])


def test_a_compiled_step_needs_a_steady_number_of_references(edge, dataset, tmp_path):
    recipe = msgspec.structs.replace(read_recipe("edge-full"), episodes=Episodes(1, 3))
    with pytest.raises(InputError, match="multiple of 8"):
        EpisodeLessons(edge, open_dataset(dataset).samples, recipe, tmp_path)


def test_other_processes_compose_the_same_episodes(edge, dataset, tmp_path):
    lessons = EpisodeLessons(edge, open_dataset(dataset).samples, read_recipe("edge-matcher"), tmp_path)
    seeds, threads = [(0, step, 0) for step in range(3)], cv2.getNumThreads()
    alone = [vars(script) for script in lessons.draw(seeds)]
    lessons.composers = 2
    torch.testing.assert_close([vars(script) for script in lessons.draw(seeds)], alone, atol=0, rtol=0)
    cv2.setNumThreads(threads)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_replayed_steps_equal_eager_ones():
    def trained(network, wrap):
        def passes(inputs):
            network.zero_grad()
            (loss := (network(inputs[0]) - inputs[1]).square().mean()).backward()
            return loss.detach()

        torch.manual_seed(0)
        step, optimiser, losses = wrap(passes), torch.optim.SGD(network.parameters(), 0.1), []
        for _ in range(8):
            losses.append(step(tuple(torch.randn(2, 16, 8, device="cuda").unbind())))
            optimiser.step()
        return torch.stack(losses), network.state_dict()

    network = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).cuda()
    torch.testing.assert_close(trained(copy.deepcopy(network), Replay), trained(network, lambda passes: passes))
