"""Files that are not read, each named for what it is, with a way forward."""

import os
import re
from pathlib import Path

from imgcls_jax.errors import UserError

POINTER = "is a Git LFS pointer, and not the file itself; run git lfs pull"
_SAVE = "and save x and y with numpy.savez"
_SLICES = "save the slices to classify as PNG"
_PICKLE = f"is a pickle, which can run code; if you trust it, open it yourself, {_SAVE}"
_KINDS = (  # how its content starts, its name, and what to say
    (rb"version https://git-lfs", None, POINTER),
    (rb"\x89HDF|MATLAB 7\.3", None, f"is an HDF5 file; open it with h5py, {_SAVE}"),
    (rb"MATLAB \d", r".*\.mat", f"is a MATLAB file; open it with scipy.io.loadmat, {_SAVE}"),
    (rb".{128}DICM", r".*\.dcm", f"is a DICOM file; open it with pydicom, and {_SLICES}"),
    (None, r".*\.(nii|nii\.gz|nrrd|mh[ad]|mgz)", f"is a volume; {_SLICES}"),
    (rb"\x80[\x02-\x05]", r".*\.(pkl|pickle|pth?)(\.gz)?", _PICKLE),
    (
        rb"\0\0\x08[\x01\x03]",
        r".*ubyte\.gz",
        f"is in MNIST's idx format; read it yourself, {_SAVE}",
    ),
    (None, r".*\.(xlsx?|ods|numbers)", 'is a spreadsheet; save it as "CSV UTF-8"'),
    (None, r".*\.(arrow|feather)", "is an Arrow file; save it as Parquet"),
    (
        None,
        r".*\.(7z|rar|zip\.\d+|z\d\d|csv\.gz)",
        "is packed, but not as one zip or tar; unpack it",
    ),
    (
        rb"(?i)\s*<(!doctype )?html",
        None,
        "is a web page, as a failed download leaves; fetch it again",
    ),
)
_AMONG_IMAGES = (None, r".*\.(np[yz]|parquet)", "holds many images; give it alone as the data")


def describe(content: Path | bytes, *, among_images: bool = False) -> str | None:
    """What it is, if it is of a kind that people take for data."""
    if isinstance(content, bytes):
        start, name = content, ""
    elif os.path.isfile(content) and os.access(content, os.R_OK):  # noqa: PTH113 (it never raises)
        with content.open("rb") as file:
            start, name = file.read(132), content.name.lower()
    else:
        return None
    for starts, names, kind in (*_KINDS, *[_AMONG_IMAGES] * among_images):
        if (starts and re.match(starts, start, re.S)) or (names and re.fullmatch(names, name)):
            return kind
    return None


def refuse(path: Path) -> None:
    if kind := describe(path):
        raise UserError(f"{path} {kind}.")
