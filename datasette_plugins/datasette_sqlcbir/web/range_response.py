"""Streams a file, or one byte range of it, in constant memory. Datasette has no support for range requests."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from datasette import Request, Response

from sqlcbir.filesystem.file_state import make_stat_signature

if TYPE_CHECKING:
    from sqlcbir.filesystem.source_files import SourceFile

BLOCK_BYTES = 1 << 20
_RANGE_PATTERN = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)


def parse_byte_range(header: str, size: int) -> range | None:
    """Return the offsets that the Range `header` selects among `size` bytes, which are empty if it is unsatisfiable.

    Return None for an invalid header or several ranges. RFC 9110 lets a server ignore those.
    """
    if not (match := _RANGE_PATTERN.fullmatch(header.strip())):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size) if last else None
    if not last:
        return range(int(first), size)
    return range(int(first), min(int(last) + 1, size)) if int(first) <= int(last) else None


class RangeResponse(Response):  # type: ignore[misc]
    """The part of `file` that `request` selects, with status 200, 206 or 416. `etag` identifies its content."""

    def __init__(
        self, request: Request, file: SourceFile, etag: str, media_type: str, headers: Mapping[str, str]
    ) -> None:
        size, status = file.stat_result.st_size, 200
        headers = {**headers, "Accept-Ranges": "bytes", "ETag": f'"{etag}"'}
        self._request, self._file, self._offsets = request, file, range(size)
        is_current = request.headers.get("if-range", headers["ETag"]) == headers["ETag"]
        if is_current and (offsets := parse_byte_range(request.headers.get("range", ""), size)) is not None:
            self._offsets, status = offsets, 206 if offsets else 416
            headers["Content-Range"] = f"bytes {offsets[0]}-{offsets[-1]}/{size}" if offsets else f"bytes */{size}"
        headers["Content-Length"] = str(len(self._offsets))
        super().__init__(b"", status=status, headers=headers, content_type=media_type)

    async def asgi_send(self, send: Callable[[dict[str, object]], Awaitable[None]]) -> None:
        """Send the response as the base class does, with the file's blocks in place of its empty body."""

        async def send_message(message: dict[str, object]) -> None:
            is_body = message["type"] == "http.response.body" and self._request.method != "HEAD"
            # Without the final message, the server closes the connection, so the client sees an incomplete response.
            if not is_body or await self._send_blocks(send):
                await send(message)

        await super().asgi_send(send_message)

    async def _send_blocks(self, send: Callable[[dict[str, object]], Awaitable[None]]) -> bool:
        """Send the selected bytes. Return False if the client disconnects or the file changes first."""
        # A player abandons its request at each seek, and `send` then discards the blocks without an error.
        disconnect_task = asyncio.create_task(self._wait_for_disconnect())
        try:
            for offset in self._offsets[::BLOCK_BYTES]:
                block = await asyncio.to_thread(self._read_block, offset, min(BLOCK_BYTES, self._offsets.stop - offset))
                if not block or disconnect_task.done():
                    return False
                await send({"type": "http.response.body", "body": block, "more_body": True})
            return True
        finally:
            disconnect_task.cancel()

    async def _wait_for_disconnect(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            await asyncio.sleep(0)

    def _read_block(self, offset: int, length: int) -> bytes | None:
        """Return `length` bytes from `offset`, or None if the file has changed or cannot be read.

        It opens the file for each block, because a paused player's open handle would keep Windows from moving it.
        """
        with suppress(OSError), open(self._file.path, "rb") as handle:
            handle.seek(offset)
            block = handle.read(length)
            if make_stat_signature(os.fstat(handle.fileno())) == make_stat_signature(self._file.stat_result):
                return block
        return None
