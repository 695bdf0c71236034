"""Reads the list of paths that `--files-from` names."""

import codecs
import os
from typing import BinaryIO

from sqlcbir.errors import OptionError


def read_path_list(file: BinaryIO) -> list[str]:
    """Return the paths in `file`. They are separated by NULs if it contains any, and otherwise by line breaks."""
    content = file.read().removeprefix(codecs.BOM_UTF8)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise OptionError(f"The list of paths {file.name} is encoded as UTF-16. Save it as UTF-8.")
    if b"\0" in content:
        entries = content.split(b"\0")
    else:  # An editor may leave spaces around a line, but a name may have them too.
        entries = [line if os.path.lexists(line) else line.strip() for line in content.splitlines()]
    return [os.fsdecode(entry) for entry in entries if entry.strip()]
