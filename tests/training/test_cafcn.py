import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from cafcn_deploy.datasets import open_dataset
from cafcn_training.data.gist import GistGrouping, describe_scenes
from cafcn_training.data.store import Store
from cafcn_training.models.cafcn import Cafcn, weighted_entropy
from cafcn_training.recipe import CafcnSpec, read_recipe
from cafcn_training.train.optimiser import make_optimiser, set_rate


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    made = Cafcn().eval()
    assert not made.attention.gamma.any()
    made.attention.gamma.data = torch.tensor([0.7, -0.4])
    made.attention.g.reset_parameters()
    return made


@pytest.fixture(scope="module")
def encoded(network, pixels):
    with torch.no_grad():
        return network.encode(pixels)


def decode_first(network, encoded, references):
    summaries, features = encoded
    weights = torch.tensor([references], dtype=torch.float32)
    bank = network.make_bank(summaries[None], torch.ones_like(weights))
    return network.decode(tuple(feature[:1] for feature in features), bank, weights)


def by_the_equations(network, encoded, references):
    """With features as C×N matrices, as the paper writes them."""
    (maps, pool4, pool3), module = encoded[1], network.attention
    x, pairs = maps[0].flatten(1), []
    for y in maps[references].flatten(2):
        s = (module.f.weight @ x).T @ (module.g.weight @ y)
        x_w = module.gamma[0] * (module.h2.weight @ y) @ s.softmax(1).T + x
        y_w = module.gamma[1] * (module.h1.weight @ x) @ s.softmax(0) + y
        pairs.append(torch.cat([x_w, y_w]))
    both = torch.stack(pairs).mean(0).view(1, 512, 7, 7)
    merged = torch.cat([network.conv5(network.conv4(both)), both[:, :256]], 1)
    fused = network.deconv8(network.deconv7(network.conv6(merged)) + pool4[:1]) + pool3[:1]
    return network.classify(network.deconv9(fused))


def test_the_layers_are_those_of_table_one(network):
    shapes = [tuple(p.shape) for name, p in network.named_parameters() if "conv" in name and p.ndim == 4]
    assert shapes == [
        *[(1024, 512, 7, 7), (1024, 1024, 1, 1), (256, 1024, 1, 1)],
        *[(256, 512, 7, 7), (256, 256, 1, 1), (256, 512, 1, 1)],
        *[(256, 512, 4, 4), (512, 256, 4, 4), (256, 1, 16, 16)],
    ]


def test_a_pair_gives_what_the_equations_give(network, encoded, pixels):
    expected = by_the_equations(network, encoded, [1])
    torch.testing.assert_close(decode_first(network, encoded, [0, 1, 0]).logits, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network.pair(pixels[:2])[0], expected.sigmoid()[0, 0], atol=1e-4, rtol=1e-4)
    assert (expected - by_the_equations(network, encoded, [2])).abs().max() > 1e-2


def test_a_group_gives_the_mean_of_its_pairs_weighted_features(network, encoded):
    decoded = decode_first(network, encoded, [0, 1, 1])
    torch.testing.assert_close(decoded.logits, by_the_equations(network, encoded, [1, 2]), atol=1e-4, rtol=1e-4)
    assert 0 <= decoded.attention.min() < decoded.attention.max() == 1


def test_training_takes_the_same_sums_as_inference(network, encoded):
    try:
        trained = decode_first(network.train(), encoded, [0, 1, 1]).logits
    finally:
        network.eval()
    torch.testing.assert_close(trained, decode_first(network, encoded, [0, 1, 1]).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("co_attention", "merging"), [(False, True), (True, False), (False, False)])
def test_the_group_reaches_an_ablation_only_through_what_is_left(encoded, co_attention, merging):
    ablated = Cafcn(CafcnSpec(co_attention=co_attention, merging=merging)).eval()
    if co_attention:
        ablated.attention.gamma.fill_(1)
    one, other = (decode_first(ablated, encoded, references).logits for references in ([0, 1, 0], [0, 0, 1]))
    assert torch.equal(one, other) == (not co_attention and not merging)


def test_the_loss_is_equation_six():
    torch.manual_seed(0)
    logits, truth = torch.randn(2, 1, 8, 8), torch.rand(2, 1, 8, 8).round()
    expected = F.binary_cross_entropy(logits.sigmoid(), truth, weight=0.7 * truth + 0.3 * (1 - truth))
    torch.testing.assert_close(weighted_entropy(logits, truth, torch.ones(2)), expected)


def test_the_rate_falls_tenfold_every_fifty_epochs(network):
    recipe = read_recipe("cafcn")
    spec, optimiser = recipe.optimiser, make_optimiser(network, recipe)
    for epoch, rate in [(49.9, 1e-4), (50, 1e-5), (120, 1e-6)]:
        set_rate(optimiser, spec, 0.5, epoch)
        assert [group["lr"] for group in optimiser.param_groups] == pytest.approx([rate] * len(optimiser.param_groups))


@pytest.mark.parametrize("differing", ["texture", "colour"])
def test_gist_and_lab_pair_photos_that_look_alike(tmp_path, differing):
    rng = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (tmp_path / kind / "all").mkdir(parents=True)
    for index in range(8):
        stripes = np.tile(0.6 + 0.3 * np.sin(np.arange(64) / 2 + rng.uniform(0, 6)), (64, 1))
        stripes = stripes.T if differing == "texture" and index % 2 else stripes
        colour = (60, 90, 250) if differing == "colour" and index % 2 else (250, 90, 60)
        Image.fromarray((stripes[..., None] * colour).astype(np.uint8)).save(tmp_path / f"images/all/{index}.png")
        Image.new("1", (64, 64), 1).save(tmp_path / f"masks/all/{index}.png")
    store = Store(open_dataset(tmp_path).samples, 64, torch.device("cpu"), tmp_path)
    grouping = GistGrouping(store, np.arange(8), describe_scenes(store))
    pairs = np.array([grouping.draw(rng, 2).members for _ in range(40)])
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert (pairs[:, 0] % 2 == pairs[:, 1] % 2).all()
