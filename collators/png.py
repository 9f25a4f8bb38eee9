"""A shortcut for a batch of plain PNG files. Opening a small one with PIL takes ten times as long as decoding it."""

import struct
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"
_HEADER = struct.Struct(">IIBB3sI")  # width, height, bit depth, colour type, methods, checksum
_HEADER_END = len(_START) + _HEADER.size
_END = b"\x00\x00\x00\x00IEND\xaeB`\x82"
_MODES = {0: "L", 2: "RGB"}
_MOST_PIXELS = 128 * 128


def decode_plain_pngs(files: Sequence[bytes]) -> NDArray[np.uint8] | None:
    """`(B, C, H, W)`, if all are small, whole, 8-bit grey or colour PNGs of one size, with no metadata. Else None."""
    header = files[0][:_HEADER_END]
    if len(header) < _HEADER_END or not header.startswith(_START):
        return None
    width, height, depth, colour, methods, checksum = _HEADER.unpack_from(header, len(_START))
    is_plain = depth == 8 and colour in _MODES and not any(methods) and 0 < width * height <= _MOST_PIXELS
    if not is_plain or checksum != zlib.crc32(header[len(_START) - 4 : -4]):
        return None

    # The files become one tall image, whose filters PIL undoes in one call. A filter reads the line above, and takes
    # it as zeros at the top, so a blank line goes before each image.
    mode = _MODES[colour]
    blank = bytes(1 + width * len(mode))
    try:
        lines = b"".join(blank + _filtered_lines(file, header, height * len(blank)) for file in files)
        tall = Image.frombytes(mode, (width, len(files) * (height + 1)), zlib.compress(lines, 0), "zip", mode)
    except (ValueError, zlib.error):
        return None
    pixels = np.frombuffer(tall.tobytes(), np.uint8).reshape(len(files), height + 1, width, -1)
    return pixels[:, 1:].transpose(0, 3, 1, 2).copy()


def _filtered_lines(file: bytes, header: bytes, size: int) -> bytes:
    data = file[_HEADER_END + 8 : -len(_END) - 4]
    if not (file.startswith(header + len(data).to_bytes(4) + b"IDAT") and file.endswith(_END)):
        raise ValueError("not one data chunk between this header and the end")
    stream = zlib.decompressobj()
    lines = stream.decompress(data, size + 1)
    if len(lines) != size or not stream.eof:
        raise ValueError("not the data that the header describes")
    return lines
