import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from helpers import CLASSES, PICTURES, encode, write, write_pictures, write_table

from imgcls_jax import UserError
from imgcls_jax.data.formats import archives
from imgcls_jax.data.loading import load_dataset
from imgcls_jax.runtime import files

EACH = dict.fromkeys(CLASSES, 12)


@pytest.fixture
def pack(tmp_path):
    def pack(format="zip", pattern="pets/{label}/{n}.png", name="download"):
        shutil.rmtree(tmp_path / "source", ignore_errors=True)
        write_pictures(tmp_path / "source", pattern)
        return tmp_path / shutil.make_archive(tmp_path / name, format, tmp_path / "source")

    return pack


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_its_folder(pack, tmp_path, format):
    packed, plain = load_dataset(pack(format)), load_dataset(tmp_path / "source")
    np.testing.assert_array_equal(packed.images(), plain.images())
    assert (packed.ids.tolist(), packed.class_counts()) == (plain.ids.tolist(), EACH)


def test_a_contest_of_archives_in_a_folder_or_in_another_archive(pack, tmp_path):
    pack(pattern="train/{n}.png", name="contest/train")
    rows = ((n, CLASSES[n % 3]) for n in range(36))
    write_table(tmp_path / "contest/labels.csv", ("id", "breed"), *rows)
    before = sorted(tmp_path.rglob("*"))
    assert load_dataset(tmp_path / "contest").class_counts() == EACH
    assert sorted(tmp_path.rglob("*")) == before
    outer = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "contest")
    assert load_dataset(outer).class_counts() == EACH


def test_the_unpacked_copy_is_never_stale_or_partial(pack):
    load_dataset(path := pack())
    home = files.private_cache("unpacked", str(path))
    next(home.rglob("*.png")).unlink()
    assert load_dataset(path).class_counts() == EACH
    assert load_dataset(pack(pattern="{part}/{n}.png")).class_names == ("1", "2")
    assert len(list(home.glob("*/"))) == 1


def add(tar, name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    tar.addfile(member, io.BytesIO(content))


def test_links_are_not_followed_and_nothing_is_written_outside(pack, tmp_path, capsys):
    private = write(tmp_path / "outside/private.png", encode(PICTURES[0] // 2))
    with tarfile.open(path := pack("tar"), "a") as tar:
        add(tar, "pets/cat/soft.png", type=tarfile.SYMTYPE, linkname=str(private))
        add(tar, "pets/cat/hard.png", type=tarfile.LNKTYPE, linkname=str(private))
        add(tar, "way", type=tarfile.SYMTYPE, linkname=str(private.parent))
        add(tar, "way/a.txt", b"x")
        add(tar, f"{private.parent}/b.txt", b"x")
    assert load_dataset(path).class_counts() == EACH
    assert "Not following the 3 links" in capsys.readouterr().err
    with zipfile.ZipFile(path := pack(), "a") as archive:
        archive.writestr("../" * 12 + f"{private.parent}/c.txt", "x")
    with pytest.raises(UserError, match="would lie outside"):
        load_dataset(path)
    assert list(private.parent.iterdir()) == [private]


def test_an_archive_that_unpacks_past_the_limit_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros.png", bytes(2**22))
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        add(tar, "zeros.png", bytes(2**22))
    for name in ("a.zip", "a.tgz"):
        with pytest.raises(UserError, match="unpacks to over"):
            load_dataset(tmp_path / name)
    assert not list(files.data_folder().rglob("zeros.png"))


@pytest.mark.parametrize(("format", "kept"), [("zip", 3000), ("gztar", 3000), ("tar", 10_240)])
def test_a_download_that_was_cut_short(pack, format, kept):
    path = pack(format)
    for size in (kept, kept + 512, kept + 1024, kept + 1536):
        with pytest.raises(UserError, match="Cannot unpack"):
            load_dataset(write(path.with_name(f"cut{path.name}"), path.read_bytes()[:size]))
