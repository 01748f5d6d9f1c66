"""Pictures small enough to travel inside a page."""

import base64
import io

from markupsafe import Markup
from PIL import Image

from defeater.errors import InputError

_SIDE = 256
_EXACT_SIDE = 64  # up to here every pixel shows, and a lossless copy is small


def embedded(png: bytes, name: str) -> dict[str, object]:
    try:
        picture = Image.open(io.BytesIO(png), formats=["PNG"]).convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise InputError("it is not a picture that a run writes", "Ask for the record again.", name) from None
    picture.thumbnail((_SIDE, _SIDE), Image.Resampling.LANCZOS)
    exact = max(picture.size) <= _EXACT_SIDE
    form = "png" if exact else "jpeg"
    picture.save(buffer := io.BytesIO(), form, quality=80)
    return {
        "source": Markup(f"data:image/{form};base64,{base64.b64encode(buffer.getvalue()).decode()}"),
        "exact": exact,
    }
