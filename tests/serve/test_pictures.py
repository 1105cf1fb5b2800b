"""Picture files as clients send them, whole or damaged."""

import io
from contextlib import suppress

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, ImageOps

from extractlab.errors import InputError
from extractlab.rows.photos import as_bytes, opened, pixels
from extractlab.serve.pictures import FORMATS

PICTURE = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8))


def saved(kind, turn=6):
    exif = PIL.Image.Exif()
    exif.update({ExifTags.Base.Orientation: turn, ExifTags.Base.Make: "Make", ExifTags.Base.XResolution: 72})
    PICTURE.save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


def read(data):
    with opened(io.BytesIO(data), "Picture 0", FORMATS, 10_000) as picture:
        return pixels(picture, 3, None, "Picture 0")


@pytest.mark.parametrize("turn", range(10))
def test_every_orientation_is_undone_as_pillow_undoes_it(turn):
    data = saved("PNG", turn)
    assert np.array_equal(read(data), as_bytes(ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))))


def test_a_damaged_exif_field_does_not_change_the_picture():
    whole, make = saved("JPEG"), b"\x01\x0f\x00\x02"
    damaged = whole.replace(make, b"\x01\x1b\x00\x02")  # text, where a resolution belongs
    assert damaged != whole and np.array_equal(read(damaged), read(whole))


@settings(max_examples=300)
@given(st.sampled_from(FORMATS), st.dictionaries(st.integers(0, 150), st.integers(0, 255), max_size=6))
def test_a_damaged_header_is_read_or_refused_as_bad_input(kind, changes):
    data = bytes(changes.get(place, byte) for place, byte in enumerate(saved(kind)))
    with suppress(InputError):
        assert len(read(data)) == 3
