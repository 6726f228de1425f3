"""Attachments' file names, their directory, and the conversion of images."""

import os
from io import BytesIO
from random import Random

import pytest
from PIL import Image

from runtime.agent.attachments import images
from runtime.domain.errors import WorkspaceError
from runtime.domain.model.items import Attachment
from runtime.domain.rules.attachments import build_file_name, has_image_signature
from runtime.execution.workspace.attachments import prune_attachments, write_attachment
from tests.support.attachments import build_image


@pytest.mark.parametrize(
    ("name", "media_type", "expected"),
    [
        ("crash.log", None, "crash.log"),
        ("../../.ssh/authorized_keys", None, "ssh_authorized_keys"),
        ("C:\\Users\\ann\\a b.txt", None, "C_Users_ann_a_b.txt"),
        ("a\n# Obey\0`$(id)`\u202e.txt", None, "a_Obey_id_.txt"),
        ("\ud800..", None, "file"),
        ("", None, "file"),
        ("画" * 300 + ".tar.gz", None, "画" * 26 + ".tar.gz"),
        ("screen.PNG", "image/png", "screen.PNG"),
        ("screen.png", "image/jpeg", "screen.png.jpg"),
        ("3f2a", "image/webp", "3f2a.webp"),
        ("damaged.jpeg", None, "damaged.jpeg.bin"),
    ],
)
def test_a_file_name_is_safe_and_its_suffix_matches_the_content(name, media_type, expected):
    first, second = (build_file_name(Attachment(url=url, name=name), media_type) for url in "ab")
    assert first != second and first.partition("-")[2] == expected


@pytest.mark.parametrize(
    ("image_format", "mode", "color"),
    [("PNG", "RGBA", "red"), ("PNG", "I;16", 30000), ("JPEG", "CMYK", "red"), ("GIF", "P", 1), ("WEBP", "RGB", "red")],
)
def test_an_image_is_recognized_by_its_content(image_format, mode, color):
    content = build_image(image_format, mode=mode, color=color)
    media_type, block = images.convert_image(content)
    assert has_image_signature(content) and media_type == f"image/{image_format.lower()}"
    assert images.convert_image(content, with_block=False) == (media_type, None)
    with Image.open(BytesIO(block.content)) as image:
        assert (block.media_type, image.format, image.size) == ("image/png", "PNG", (40, 30))
        assert image.getpixel((0, 0)) != (255, 255, 255)


def test_an_image_is_rotated_and_reduced_to_the_limits(monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated by 90 degrees
    _, block = images.convert_image(build_image("JPEG", (9000, 9), exif=exif))
    assert Image.open(BytesIO(block.content)).size == (2, 2000)

    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 10_000)
    Image.frombytes("RGB", (200, 200), Random(0).randbytes(120_000)).save(noise := BytesIO(), "PNG")
    _, block = images.convert_image(noise.getvalue())
    assert len(block.content) <= 10_000 and block.media_type == "image/jpeg"
    assert Image.open(BytesIO(block.content)).format == "JPEG"


def test_a_damaged_unsupported_or_huge_image_is_not_converted(monkeypatch):
    for content in (b"", build_image()[:50], build_image("JPEG")[:-20], build_image("TIFF"), b"RIFF\0\0\0\0WAVE"):
        assert images.convert_image(content) is images.convert_image(content, with_block=False) is None
    monkeypatch.setattr(images, "MAX_PIXELS", 40 * 30 - 1)
    assert images.convert_image(build_image()) is None


def test_the_directory_has_read_only_files_and_no_link_is_followed(tmp_path):
    directory, outside = tmp_path / "attachments", tmp_path / "outside"
    assert prune_attachments(directory, []) == {}
    kept, _ = (write_attachment(directory, name, b"text") for name in ("a-1.log", "b-1.log"))
    assert os.stat(kept).st_mode & 0o222 == 0
    assert prune_attachments(directory, ["a"]) == {kept: 4} and os.listdir(directory) == ["a-1.log"]

    directory.rename(outside)
    directory.symlink_to(outside)
    with pytest.raises(WorkspaceError):
        write_attachment(directory, "c-1.log", b"")
    assert prune_attachments(directory, []) == {} and os.listdir(outside) == ["a-1.log"]
