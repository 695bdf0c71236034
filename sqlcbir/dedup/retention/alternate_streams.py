"""Lists a file's alternate data streams, which are the extended attributes of Windows."""

import ctypes
import errno
from functools import cache

_INVALID_HANDLE = ctypes.c_void_p(-1).value
_ERROR_HANDLE_EOF = 38
# ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED and ERROR_INVALID_PARAMETER: the file system has no streams, as FAT.
_UNSUPPORTED_ERRORS = (1, 50, 87)


class _StreamData(ctypes.Structure):
    """WIN32_FIND_STREAM_DATA."""

    _fields_ = (("size", ctypes.c_int64), ("name", ctypes.c_wchar * (260 + 36)))


def list_stream_names(path: str) -> list[str]:
    """Return the names of the non-empty alternate streams of the file at `path`. Raise `OSError` on failure."""
    kernel32, data, names = _load_kernel32(), _StreamData(), []
    handle = kernel32.FindFirstStreamW(path, 0, data, 0)
    if handle == _INVALID_HANDLE:
        _require_last_error(path, _ERROR_HANDLE_EOF, *_UNSUPPORTED_ERRORS)
        return []
    try:
        while True:
            # The form is ":NAME:$DATA". The file's content is the stream without a name.
            if data.size and (name := data.name.split(":")[1]):
                names.append(name)
            if not kernel32.FindNextStreamW(handle, data):
                _require_last_error(path, _ERROR_HANDLE_EOF)
                return names
    finally:
        kernel32.FindClose(handle)


@cache
def _load_kernel32() -> ctypes.CDLL:
    kernel32: ctypes.CDLL = ctypes.WinDLL("kernel32", use_last_error=True)  # type: ignore[attr-defined]
    handle_type, data_type = ctypes.c_void_p, ctypes.POINTER(_StreamData)
    kernel32.FindFirstStreamW.argtypes = ctypes.c_wchar_p, ctypes.c_int, data_type, ctypes.c_uint32
    kernel32.FindFirstStreamW.restype = handle_type
    kernel32.FindNextStreamW.argtypes = handle_type, data_type
    kernel32.FindClose.argtypes = (handle_type,)
    return kernel32


def _require_last_error(path: str, *expected_codes: int) -> None:
    if (code := ctypes.get_last_error()) not in expected_codes:  # type: ignore[attr-defined]
        raise OSError(errno.EIO, f"Listing the streams failed with the Windows error {code}", path)
