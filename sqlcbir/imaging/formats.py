"""Detects image formats by file name and by signature, and reports which ones have an installed decoder."""

import functools
import importlib.util
import os
import re

from sqlcbir.errors import ImageError, OptionError

# Formats with an optional decoder: the pip extra, and the module that it installs.
OPTIONAL_DECODERS = {"HEIC": ("heic", "pillow_heif"), "RAW": ("raw", "rawpy"), "JPEG XL": ("jxl", "pillow_jxl")}

# The suffix only marks a file as an image. The signature selects the decoder.
_SUFFIXES_BY_FORMAT = {
    "JPEG": "jpg jpeg jpe jfif jif pjpeg mpo insp",
    "PNG": "png apng",
    "WebP": "webp",
    "AVIF": "avif avifs",
    "GIF": "gif",
    "BMP": "bmp dib",
    "TIFF": "tif tiff",
    "HEIC": "heic heif hif heics heifs",
    "RAW": "3fr arw cr2 cr3 crw dcr dng erf fff gpr iiq kdc mef mos mrw nef nrw orf ori pef "
    "raf raw rw2 rwl sr2 srf srw x3f",
    "JPEG XL": "jxl",
    "JPEG 2000": "jp2 j2k jpf jpx",
    "Photoshop": "psd psb",
    "SVG": "svg",
    "EPS": "eps",
    "OpenEXR": "exr",
    "Netpbm": "pbm pgm ppm pnm",
    "TGA": "tga",
}
_FORMAT_BY_SUFFIX = {
    f".{suffix}": format_name for format_name, suffixes in _SUFFIXES_BY_FORMAT.items() for suffix in suffixes.split()
}
# The videos that ingest samples. ".mod" and ".ts" are more often source code.
_VIDEO_EXTENSIONS = "3g2 3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv vob webm wmv"
VIDEO_SUFFIXES = tuple(f".{suffix}" for suffix in _VIDEO_EXTENSIONS.split())
_OTHER_MEDIA_SUFFIXES = (".360", ".braw", ".crm", ".insv", ".mod", ".aac", ".amr", ".flac", ".m4a", ".mp3", ".wav")
# The `format_name` of a file that has a video's suffix, but only sound and perhaps cover art, or source code.
NON_VIDEO_TYPES = AUDIO_ONLY, TYPESCRIPT = "audio", "TypeScript"
BUILT_IN_FORMATS = ("JPEG", "PNG", "WebP", "AVIF", "GIF", "BMP", "TIFF", "JPEG 2000", "Photoshop", "Netpbm", "TGA")

SIGNATURE_BYTES = 64
# AVIF and HEIC have the same container and the brand "mif1", so AVIF is tested first.
_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(....)*?avi[fs]",
    "HEIC": rb"....ftyp(he[iv][cxms]|mif1|msf1)",
    "RAW": rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|....ftypcrx |\0MRM|FOVb|II....HEAPCCDR",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c(48@l|]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "Photoshop": rb"8BPS",
    "EPS": rb"%!PS|\xc5\xd0\xd3\xc6",
    "Netpbm": rb"P[1-6]\s+[#\d]",
    # TGA has no magic number, so it is tested last: the color map type, the image type and the bit depths.
    "TGA": rb".(\0[\x02\x03\x0a\x0b].{5}|\x01[\x01\x02\x09\x0a].{4}[\x0f\x10\x18 ]).{8}[\x01\x08\x0f\x10\x18 ]",
}


class UnsupportedImageError(ImageError):
    """The image's format, `format_name`, is recognized, but no decoder for it is installed."""

    def __init__(self, format_name: str, label: str = "The image") -> None:
        super().__init__(format_name, label)  # Stored in `args`, so that the error can be pickled by a worker.
        self.format_name = format_name
        self.label = label

    def __str__(self) -> str:
        hint = get_unsupported_format_hint(self.format_name)
        return f"{self.label} is of the type {self.format_name}, which cannot be read here. {hint}"


def detect_format_from_name(file_name: str | os.PathLike[str]) -> str | None:
    """Return the format that the suffix of `file_name` implies, such as "JPEG" or "RAW", or None."""
    return _FORMAT_BY_SUFFIX.get(os.path.splitext(file_name)[1].lower())


def is_still_image(name: str) -> bool:
    """Return True if `name` has the extension of a still image other than RAW."""
    return detect_format_from_name(name) not in (None, "RAW")


def is_video_or_audio_name(file_name: str) -> bool:
    """Return True if `file_name` has the suffix of a video or audio file."""
    return file_name.lower().endswith(VIDEO_SUFFIXES + _OTHER_MEDIA_SUFFIXES)


def is_video_name(file_name: str) -> bool:
    """Return True if `file_name` has the suffix of a video that can be sampled."""
    return file_name.lower().endswith(VIDEO_SUFFIXES)


def has_video_decoder() -> bool:
    """Return True if the extra `video` is installed."""
    return _is_installed("av")


def require_video_decoder() -> None:
    """Raise `OptionError` unless the extra `video` is installed."""
    if not has_video_decoder():
        raise OptionError("Reading videos needs PyAV. Install it: pip install 'sqlcbir[video]'")


def detect_format_from_content(prefix: bytes) -> str | None:
    """Return the format of a file whose first `SIGNATURE_BYTES` bytes are `prefix`, or None if it is unknown."""
    return next(
        (format_name for format_name, pattern in _SIGNATURES.items() if re.match(pattern, prefix, re.DOTALL)), None
    )


def is_format_supported(format_name: str) -> bool:
    """Return True if a decoder for `format_name` is installed."""
    return format_name in BUILT_IN_FORMATS or (
        format_name in OPTIONAL_DECODERS and _is_installed(OPTIONAL_DECODERS[format_name][1])
    )


def get_unsupported_format_hint(format_name: str) -> str:
    """Return the sentence of an error message that says how to make files of `format_name` readable."""
    if format_name in OPTIONAL_DECODERS:
        return f"Install its decoder: pip install 'sqlcbir[{OPTIONAL_DECODERS[format_name][0]}]'"
    return "Export it as JPEG or PNG."


@functools.cache
def _is_installed(module_name: str) -> bool:
    return importlib.util.find_spec(module_name) is not None
