"""Images that are one picture, though resized or recompressed, found without trying every pair."""

import numpy as np
from jaxtyping import Float, Int, UInt8
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FREQUENCIES = 10  # along each side. Finer ones do not survive a small or coarse copy.
SORTINGS = 24
NEIGHBOURS = 2
CROWD_GAP = 16  # far enough along a sorting to be past an image's own copies
TIMES_NEARER = 20  # than the crowd, that a copy is
MOST_COLOUR_CHANGE = 28  # of 255. JPEG blurs the colours of a tiny copy nearly this much.
ALWAYS, NEVER = 0.0005, 0.05  # distances that are, and are not, a copy's whatever the crowd

Signatures = Float[np.ndarray, "n features"]
Pairs = Int[np.ndarray, "pairs 2"]


def signatures(images: UInt8[np.ndarray, "n h w c"]) -> Signatures:
    """Unit vectors of the brightness's low frequencies, which JPEG and resizing spare."""
    frequency = np.arange(FREQUENCIES)
    down, across = (
        np.cos(np.pi * np.outer(frequency, np.arange(side) + 0.5) / side, dtype=np.float32)
        for side in images.shape[1:3]
    )
    bands = images.shape[-1]
    luma = np.array([0.299, 0.587, 0.114] if bands == 3 else [1 / bands] * bands, np.float32)
    brightness = (images.reshape(-1, len(luma)).astype(np.float32) @ luma).reshape(images.shape[:3])
    spectra = down @ (brightness - brightness.mean((1, 2), keepdims=True)) @ across.T
    # A picture's amplitudes fall as 1/f. Unless that is undone, any two horizons look alike.
    spectra *= np.hypot(*np.meshgrid(frequency, frequency))
    features = spectra.reshape(len(spectra), -1)
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-6)


def colours(images: UInt8[np.ndarray, "n h w c"]) -> UInt8[np.ndarray, "n features"]:
    """The mean colour of each sixteenth of the image."""
    means = images.astype(np.float32)
    for axis in (1, 2):
        parts = np.array_split(means, min(4, images.shape[axis]), axis)
        means = np.stack([part.mean(axis) for part in parts], axis)
    return means.reshape(len(images), -1).round().astype(np.uint8)


def of_one_colour(pairs: Pairs, colours: UInt8[np.ndarray, "n features"]) -> Pairs:
    """A red shirt is no copy of the same shirt in blue, though their signatures are alike."""
    some, others = colours[pairs.T].astype(int)
    return pairs[np.abs(some - others).max(1) <= MOST_COLOUR_CHANGE]


def near_pairs(signatures: Signatures) -> Pairs:
    """Pairs of rows that are copies, nearest first.

    Sorted by which side of random planes they lie on, two like vectors often end up as neighbours.
    So only neighbours are compared, in many such sortings. No one distance suits all data: two
    different trousers on black are nearer than a photograph and its thumbnail. So each pair is
    measured against the crowd of merely similar images, which lies a little further along.
    """
    random, count = np.random.default_rng(0), len(signatures)
    if count < 2:
        return np.empty((0, 2), int)
    centred = signatures - signatures.mean(0)  # or most would share their first bits
    crowds, found = np.empty((SORTINGS, count), np.float32), []
    for crowd in crowds:
        planes = random.standard_normal((signatures.shape[1], 32), np.float32)
        order = np.argsort(np.packbits(centred @ planes > 0, axis=1).view(">u4").ravel())
        ordered = signatures[order]
        for gap in range(1, NEIGHBOURS + 1):
            (near,) = np.nonzero(_distance(ordered[:-gap], ordered[gap:]) <= NEVER)
            found.append(np.column_stack([order[near], order[near + gap]]))
        further = np.roll(ordered, min(CROWD_GAP, count // 2), axis=0)
        crowd[order] = _distance(ordered, further)
    pairs = np.unique(np.sort(np.concatenate(found), axis=1), axis=0)
    distances = _distance(*signatures[pairs.T])
    # Not the very nearest of the crowd, which may be a copy after all.
    near_crowd = np.sort(crowds, axis=0)[2]
    is_copy = distances <= np.maximum(ALWAYS, near_crowd[pairs].min(1) / TIMES_NEARER)
    return pairs[is_copy][np.argsort(distances[is_copy], kind="stable")]


def _distance(some: Signatures, others: Signatures) -> Float[np.ndarray, " n"]:
    return 1 - np.vecdot(some, others)


def exact_pairs(digests: np.ndarray) -> Pairs:
    """Each later copy, with the first."""
    _, firsts, copy_of = np.unique(digests, return_index=True, return_inverse=True)
    pairs = np.column_stack([firsts[copy_of], np.arange(len(digests))])
    return pairs[pairs[:, 0] != pairs[:, 1]]


def groups(pairs: Pairs, count: int) -> list[list[int]]:
    """The rows that pairs join, directly or through others, in the order of their first pairs."""
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    component = connected_components(links, directed=False)[1]
    members: dict[int, set[int]] = {}
    for pair in pairs.tolist():
        members.setdefault(component[pair[0]], set()).update(pair)
    return [sorted(rows) for rows in members.values()]
