"""A font that has the letters of a class name. Pillow's own has little more than ASCII."""

import functools

from PIL import ImageFont

from fastdetr.runtime.log import warn_once

_USUAL_FAMILY = "DejaVu Sans"  # comes with matplotlib, and covers Latin, Greek, Cyrillic, Arabic and Hebrew


@functools.lru_cache(maxsize=1024)
def font_for(text: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Returns a Pillow font of `size` pixels that can draw `text`."""
    if text.isascii():
        return ImageFont.load_default(size)
    from matplotlib import font_manager  # slow to import

    return ImageFont.truetype(font_manager.findfont(font_manager.FontProperties(family=[family_for(text)])), size)


@functools.lru_cache(maxsize=1024)
def family_for(text: str) -> str:
    """Returns the name of an installed font family that has all the letters of `text`, or else the usual one."""
    from matplotlib import font_manager

    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != _USUAL_FAMILY, font.name))
    for font in fonts:
        is_plain = font.style == "normal" and font.weight in (400, "normal")
        if not is_plain or font.name.startswith("Last Resort"):  # which has a box for every letter
            continue
        face = font_manager.get_font(font.fname)
        if all(face.get_char_index(ord(letter)) for letter in text if letter.isprintable()):
            return font.name
    warn_once("no installed font has the letters of some class names, so pictures show boxes in their place")
    return _USUAL_FAMILY
