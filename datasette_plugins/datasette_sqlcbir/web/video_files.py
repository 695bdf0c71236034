"""The media types of videos, and the check that a file has the content that was ingested."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING

from sqlcbir.filesystem.content import compute_file_hash
from sqlcbir.filesystem.file_state import FileSignature, make_stat_signature

if TYPE_CHECKING:
    from sqlcbir.filesystem.source_files import SourceFile

# The containers that browsers play. They read QuickTime files as MP4.
_MEDIA_TYPES = {
    **dict.fromkeys((".mp4", ".m4v", ".mov", ".3gp", ".3g2"), "video/mp4"),
    **dict.fromkeys((".webm", ".mkv"), "video/webm"),
}
# With one worker, a player's concurrent requests hash its file once, and hashing occupies no other pool.
_hash_pool = ThreadPoolExecutor(1, thread_name_prefix="sqlcbir-hash")


def get_video_media_type(path: str) -> str | None:
    """Return the media type of the video at `path`, or None if browsers do not play its container."""
    return _MEDIA_TYPES.get(os.path.splitext(path)[1].lower())


async def has_stored_content(
    file: SourceFile, stored_hash: bytes | None, stored_signature: FileSignature | None
) -> bool:
    """Return True if `file` has the content that was ingested. It is hashed only if its signature has changed."""
    if (signature := make_stat_signature(file.stat_result)) == stored_signature:
        return True
    content_hash = await asyncio.get_running_loop().run_in_executor(_hash_pool, _hash_file, file.path, signature)
    return content_hash is not None and content_hash == stored_hash


@lru_cache(1024)
def _hash_file(path: str, signature: FileSignature) -> bytes | None:
    """Return the hash of the file at `path`. `signature` is only a part of the cache key."""
    return compute_file_hash(path)
