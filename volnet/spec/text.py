"""Read the small text files that describe a net."""

import io
import json
from pathlib import Path

from volnet.errors import InputError

MOST_BYTES = 2**20


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is over 1 MB, which is too large for a spec. Is it the right file?")
    return decode_text(data, path)


def decode_text(data: bytes, path: Path) -> str:
    """Text with plain line ends, from any of the Unicode encodings that YAML and JSON allow."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: This is not UTF-8 text. Save the file as UTF-8.") from None
