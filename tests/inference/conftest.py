import compose
import pytest
from skimage import data


@pytest.fixture(scope="session")
def views():
    """Three photos of each of the composed objects."""
    backgrounds = data.gravel, data.rocket, data.brick
    return {
        name: [compose.compose(b, [(name, 200 + 30 * n, 180, 240, 10 * n)])[0] for n, b in enumerate(backgrounds)]
        for name in compose.OBJECTS
    }
