"""Images that differ from each other, and how far a network's results for them may be off."""

import numpy as np

# An output that ignored its image would be 1 or more away.
MOST_DISTANCE = 0.1


def as_tuple(result: object) -> tuple:
    return result if isinstance(result, tuple) else (result,)


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The RMS difference, as a share of how much the output varies from image to image.

    `actual` is for the same images, over and over, or for the first of them.
    """
    variation = np.sqrt(np.mean(expected.var(axis=0)))
    squares = [np.mean((one - expected[i % len(expected)]) ** 2) for i, one in enumerate(actual)]
    return float(np.sqrt(np.mean(squares)) / variation)


def sample_images(count: int, size: int, seed: int = 0) -> np.ndarray:
    """NCHW patchwork at several scales, in which each image has its own colour."""
    images = np.zeros((count, 3, size, size), np.float32)
    for index, image in enumerate(images):
        random = np.random.default_rng([seed, index])
        for cells, strength in ((1, 1), (3, 0.5), (9, 0.3), (27, 0.2), (size, 0.1)):
            cell = np.arange(size) * cells // size
            patches = strength * random.uniform(-1.2, 1.2, (3, cells, cells))
            image += patches[:, cell][:, :, cell]
    return images
