"""Turns what the user names into a picture's URL."""

import base64
import re
from pathlib import Path

from nybble.core.errors import NybbleError
from nybble.frontend.media.formats import FORMATS, image_format


def picture_url(name: str) -> str:
    """The server fetches a web address itself. A file travels in the request, as the server may be elsewhere."""
    if re.match(r"https?://", name):
        return name
    try:
        data = Path(name).expanduser().read_bytes()
    except (OSError, RuntimeError) as error:  # The second is for a ~name that is nobody's.
        raise NybbleError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}. Check the path.") from None
    if (format := image_format(data)) is None:
        raise NybbleError(f"{name} is not a picture. Give a {FORMATS} file.")
    return f"data:image/{format.lower()};base64,{base64.b64encode(data).decode()}"
