"""When two images are the same. Stored runs hold these digests, so they must never change."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from imgcls_jax.data.image import JPEG_FORMATS
from imgcls_jax.data.source import Example
from imgcls_jax.runtime.files import digest_of

_END_OF_IMAGE = re.compile(b"\xff\xd9")
_ROBOFLOW = re.compile(r"([^/]+)\.rf\.[^/]+$")  # NAME.rf.HASH.jpg is one version of NAME


class Identity(NamedTuple):
    digest: str  # finds the same image again, after a rename and at any --image-size
    picture: str  # is also the same for a copy with other comments and tags
    pixels: str  # as decoded, which is the same for a JPEG that was recoded without loss


def identify(
    example: Example,
    content: bytes | np.ndarray,
    format: str | None,
    pixels: Image.Image | np.ndarray,
) -> Identity:
    """By the pixels, however stored; or by the bytes, where decoders and drafts differ."""
    digest = picture = decoded = digest_of(pixels.tobytes())
    if isinstance(content, bytes) and format in (*JPEG_FORMATS, "HEIF"):
        digest = digest_of(content)
        picture = digest if format == "HEIF" else digest_of(_without_tags(content))
    if example.digest not in (None, digest):  # packing has converted it
        digest = picture = str(example.digest)
    return Identity(digest, example.picture or picture, decoded)


def _without_tags(jpeg: bytes) -> bytes:
    """Its tables and scans, without the APPn and COM segments, or what follows its end."""
    kept, at = [], 2
    while jpeg[at : at + 1] == b"\xff" and (marker := jpeg[at + 1 : at + 2]) not in (b"\xda", b""):
        end = at + 1 if marker == b"\xff" else at + 2 + int.from_bytes(jpeg[at + 2 : at + 4])
        if marker < b"\xe0":
            kept.append(jpeg[at:end])
        at = end
    last = _END_OF_IMAGE.search(jpeg, at)
    return b"".join([*kept, memoryview(jpeg)[at : last.start() if last else None]])


def kinship(example: Example) -> str | None:
    """What an image shares with others that must stay on its side of a split."""
    if example.group is not None:
        return f"group {example.group}"
    original = _ROBOFLOW.search(example.id) if ".rf." in example.id else None
    return original and f"original {original[1]} of {example.label_name or example.label}"


def group_together(identities: Sequence[Identity], kin: Sequence[str | None]) -> list[str]:
    """A digest for each image, the same for all that are copies or kin, directly or through others.

    It comes from the group's name if there is one, so that it stays as the group grows.
    """
    leaders: dict[str, str] = {}

    def leader(key: str) -> str:
        top = key
        while top in leaders:
            top = leaders[top]
        while key != top:  # shortens the way for the next
            leaders[key], key = top, leaders[key]
        return top

    # The lowest key leads, so the prefixes put names before pictures, and those before pixels.
    pictures = {identity.picture for identity in identities}
    for (_, picture, pixels), name in zip(identities, kin, strict=True):
        others = [f"a{digest_of(ascii(name).encode())}"] if name else []
        others += [f"{'b' if pixels in pictures else 'c'}{pixels}"] * (pixels != picture)
        for other in others:
            first, second = sorted((leader(f"b{picture}"), leader(other)))
            if first != second:
                leaders[second] = first
    return [leader(f"b{identity.picture}")[1:] for identity in identities]
