import os
import threading
import time
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps
from toy_data import scenes

from fastdetr.data import images
from fastdetr.data.images import as_pixels, image_size, read_image
from fastdetr.data.listing import files_under, for_each_file
from fastdetr.runtime.log import warn_once

RAMP = np.tile(np.arange(256, dtype=np.uint16), (4, 1))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "png"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "JPG"), ("I;16", "png"), ("I;16", "tif")],
)
def test_image_modes(tmp_path, mode, suffix):
    grey = np.kron([[0, 102], [204, 255]], np.ones((16, 16))).astype(np.uint8)
    image = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    image.save(tmp_path / f"image.{suffix}")
    np.testing.assert_allclose(read_image(tmp_path / f"image.{suffix}").int(), np.stack([grey] * 3), atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation_follows_the_annotated_size(tmp_path, orientation, suffix):
    path, exif = tmp_path / f"photo.{suffix}", Image.Exif()
    exif[274] = orientation
    next(scenes(1, 0))[1].save(path, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert image_size(path) == upright.shape[:2] == ((64, 96) if orientation < 5 else (96, 64))
    assert np.array_equal(read_image(path, upright.shape[:2]).permute(1, 2, 0), upright)
    if orientation >= 5 and suffix != "tif":
        assert np.array_equal(read_image(path, (64, 96)).permute(1, 2, 0), Image.open(path))


def test_a_truncated_image_is_named(tmp_path):
    Image.effect_noise((200, 200), 50).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:3000])
    with pytest.raises(ValueError, match=r"cut\.jpg cannot be read.*truncated"):
        read_image(tmp_path / "cut.jpg")


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("depth", [10, 12, 16])
def test_sixteen_bit_files_are_scaled_by_the_depth_in_use(tmp_path, caplog, depth, channels, suffix):
    import cv2  # Pillow cannot write 16-bit colour

    warn_once.cache_clear()
    expected = np.dstack([RAMP, RAMP // 2, 255 - RAMP] if channels == 3 else [RAMP] * 3)
    cv2.imwrite(str(tmp_path / f"scan.{suffix}"), expected[..., :channels][..., ::-1] << (depth - 8))
    for _ in range(2):
        assert np.array_equal(read_image(tmp_path / f"scan.{suffix}").permute(1, 2, 0), expected)
    assert caplog.text.count(f"use {depth} bits") == (depth != 16)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_background_is_laid_on_white(tmp_path, mode):
    ink = np.zeros((4, 4, 4), np.uint8)
    ink[1, 2, 3] = 255
    Image.fromarray(ink).convert(mode).save(tmp_path / "ink.png")
    for pixels in (read_image(tmp_path / "ink.png"), as_pixels(Image.open(tmp_path / "ink.png")), as_pixels(ink)):
        assert np.array_equal(pixels, np.stack([255 - ink[..., 3]] * 3))


def test_a_200_megapixel_photo_is_read_and_pillows_limit_is_left_as_it_was(tmp_path, monkeypatch):
    Image.new("1", (16320, 12240)).save(tmp_path / "photo.png")
    Image.new("L", (100, 100)).save(tmp_path / "small.tif", compression="tiff_lzw")
    with warnings.catch_warnings(action="error"):
        assert image_size(tmp_path / "photo.png") == (12240, 16320)
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)  # decoding past the limit, in little memory
        assert read_image(tmp_path / "small.tif").shape == (3, 100, 100) and Image.MAX_IMAGE_PIXELS == 1000
    monkeypatch.setattr(images, "MOST_PIXELS", 9999)
    with pytest.raises(ValueError, match="100x100, over the limit of 9,999 pixels"):
        read_image(tmp_path / "small.tif")


def test_files_on_a_slow_disk_are_visited_by_threads_and_in_order():
    def visit(index):
        time.sleep(0.05 if index == 0 else 0)
        return index, threading.current_thread()

    indices, threads = zip(*for_each_file(visit, 700, "read"), strict=True)
    assert indices == tuple(range(700)) and threads[0] is not threads[-1]


def test_linked_folders_are_walked_and_a_loop_ends(tmp_path):
    for name in ("top/a/1.jpg", "top/.hidden/2.jpg", "top/__MACOSX/3.jpg", "store/4.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "top/linked").symlink_to(tmp_path / "store")
    (tmp_path / "top/a/loop").symlink_to(tmp_path / "top")
    assert [os.path.relpath(path, tmp_path) for path in files_under(tmp_path / "top")] == [
        "top/a/1.jpg",
        "top/linked/4.jpg",
    ]


def test_a_malformed_exif_tag_does_not_stop_a_photo_from_being_turned(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    exif[271] = "Camera"
    # The maker's text gets the number of a tag that holds a fraction.
    malformed = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    assert malformed != exif.tobytes()
    Image.new("RGB", (16, 8)).save(tmp_path / "photo.jpg", exif=malformed)
    assert read_image(tmp_path / "photo.jpg").shape == (3, 16, 8)
    with Image.open(tmp_path / "photo.jpg") as photo:
        assert as_pixels(photo).shape == (3, 16, 8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_a_damaged_file_is_read_or_named(tmp_path, suffix):
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip(f"this Pillow cannot write {suffix}")
    path = tmp_path / f"photo.{suffix}"
    Image.new("RGB", (16, 8)).save(path)
    whole = path.read_bytes()
    errors = []
    for position in range(min(len(whole), 300)):
        path.write_bytes(whole[:position] + b"\x02" + whole[position + 1 :])
        try:
            if max(image_size(path)) < 1000:
                read_image(path)
        except ValueError as error:
            errors.append(str(error))
    assert errors and all(str(path) in error for error in errors)
