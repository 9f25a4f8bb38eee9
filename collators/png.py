"""A shortcut for the plainest PNG files. Opening a small one with PIL takes several times as long as decoding it."""

import struct
import zlib

from PIL import Image

_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
_END = b"\x00\x00\x00\x00IEND\xaeB`\x82"
# The image header's fields and checksum, then the length and the type of the next chunk.
_HEADER = struct.Struct(">IIBBBBBII4s")
_DATA_START = len(_START) + _HEADER.size
_MODES = {0: "L", 2: "RGB"}
_LARGEST = 512 * 512


def decode_plain_png(data: bytes) -> Image.Image | None:
    """The image, if `data` is a small 8-bit grey or colour PNG with one data chunk and no metadata. Else None."""
    if len(data) < _DATA_START or not (data.startswith(_START) and data.endswith(_END)):
        return None
    width, height, depth, colour, *methods, checksum, length, kind = _HEADER.unpack_from(data, len(_START))
    if checksum != zlib.crc32(data[12:29]):
        return None
    is_alone = kind == b"IDAT" and _DATA_START + length + 4 + len(_END) == len(data)
    if not is_alone or depth != 8 or colour not in _MODES or any(methods) or not 0 < width * height <= _LARGEST:
        return None
    mode = _MODES[colour]
    return Image.frombytes(mode, (width, height), data[_DATA_START : _DATA_START + length], "zip", mode)
