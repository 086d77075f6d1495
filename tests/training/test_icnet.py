import pytest
import torch
import torch.nn.functional as F

from cafcn_training.models.icnet import Icnet, Level, cosal_attention, single_image_vectors
from cafcn_training.recipe import EdgeSpec, IcnetSpec


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def network():
    return Icnet(IcnetSpec(saliency=EdgeSpec(input_size=64, width=32)), pretrained=False).eval()


def unit_features(*shape):
    return F.normalize(torch.randn(*shape) + 0.5, dim=-1)


def test_it_has_the_authors_parameter_count(network):
    assert sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad) == 18_432_068


def test_the_saliency_model_stays_frozen_in_training(network):
    try:
        assert not any(module.training for module in network.train().saliency.modules())
    finally:
        network.eval()


def test_csa_maps_follow_the_definition_and_ignore_padding():
    units, masks = unit_features(4, 49, 16), torch.rand(4, 1, 49)
    vectors = F.normalize((masks.transpose(1, 2) * units).mean(1), dim=-1)
    torch.testing.assert_close(single_image_vectors(units, masks)[:, 0], vectors, atol=1e-4, rtol=0)
    padded, weights = torch.cat([vectors, unit_features(3, 16)])[None], (torch.arange(7) < 4).float().expand(4, 7)
    for own, found in zip(units, cosal_attention(units, padded, weights), strict=True):
        maps = torch.stack([F.normalize(own @ vector, dim=0) for vector in vectors])
        fused = (maps @ maps.sum(0)).softmax(0) @ maps
        torch.testing.assert_close(found, (fused - fused.min()) / (fused.max() - fused.min()), atol=1e-4, rtol=0)


def test_the_cheap_rscf_equals_the_literal_one():
    level, units, csa = Level(14), unit_features(2, 196, 32), torch.rand(2, 196)
    correlations = units @ units.transpose(1, 2)
    rearranged = torch.stack(
        [one[order] for one, order in zip(correlations, csa.argsort(descending=True), strict=True)]
    )
    literal = F.conv2d(
        (rearranged * csa[:, None]).view(2, 196, 14, 14), level.read.weight[..., None, None], level.read.bias
    )
    torch.testing.assert_close(level.read_correlations(units, csa), literal, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("flat", [False, True])
def test_blank_saliency_and_flat_features_stay_finite(dtype, flat):
    units = unit_features(2, 1 if flat else 49, 16).expand(2, 49, 16).to(dtype)
    vectors = single_image_vectors(units, torch.stack([torch.zeros(2, 49), torch.ones(2, 49)], 1).to(dtype))
    for side in range(2):
        csa = cosal_attention(units, vectors[None, :, side], torch.ones(2, 2, dtype=dtype))
        assert 0 <= csa.min() <= csa.max() <= 1
