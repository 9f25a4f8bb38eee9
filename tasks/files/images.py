"""Image folders. Every image is decoded once, so that a broken one is named before training."""

import io
import json
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
from PIL import Image

from ...errors import DataError

logger = logging.getLogger(__name__)

MAX_IMAGE_PIXELS = 150_000_000
IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".pbm", ".pgm", ".ppm"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_PNG_OR_JPEG = (b"\x89PNG", b"\xff\xd8")
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def read_listed_images(listing: Path, batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The images that the column `file_name` of a folder's table lists, with its other columns."""
    if not batches or "file_name" not in (table := pa.Table.from_batches(batches)).column_names:
        raise DataError(f"{listing} needs a column `file_name`, with each image's path inside the folder.")
    present = set(_image_files(listing.parent))
    files = [listing.parent / str(name).strip().replace("\\", "/") for name in table["file_name"].to_pylist()]
    if missing := [file for file in files if file not in present]:
        raise DataError(f"{listing} lists {len(missing)} images that aren't in its folder, first {missing[0]}.")
    if unlisted := len(present - set(files)):
        logger.warning("%s: left out %d images that it doesn't list.", listing, unlisted)
    others = table.drop_columns("file_name")
    batch = _batch(files, {name: others[name].combine_chunks() for name in others.column_names}, {})
    yield batch.replace_schema_metadata((table.schema.metadata or {}) | batch.schema.metadata)


def read_images(path: Path) -> Iterator[pa.RecordBatch]:
    """One image, or all those below a folder. The folders directly inside it are the classes."""
    files = _image_files(path) if path.is_dir() else [path]
    folders = [file.relative_to(path).parts[:-1] for file in files]
    classes = sorted({parts[0] for parts in folders if parts})
    if classes and {name.lower() for name in classes} <= _SPLITS and any(len(parts) > 1 for parts in folders):
        raise DataError(f"{path} holds the splits {classes}, each with its classes. Name one: {path / classes[0]}.")
    if classes and (loose := folders.count(())):
        logger.warning("%s: %d images are in no class folder, and have no label.", path, loose)
    ids = {name: position for position, name in enumerate(classes)}
    labels = {"label": pa.array([ids[parts[0]] if parts else None for parts in folders], pa.int64())}
    yield _batch(files, labels if classes else {}, {"label": {"_type": "ClassLabel", "names": classes}})


def _batch(files: list[Path], columns: dict[str, pa.Array], features: dict[str, object]) -> pa.RecordBatch:
    _check((str(file), file) for file in files)
    images = pa.array([{"path": str(file.absolute())} for file in files], _IMAGE)
    info = {"info": {"features": {**features, "image": {"_type": "Image"}}}}
    return pa.record_batch({"image": images, **columns}, metadata={"huggingface": json.dumps(info)})


def check_image_column(column: pa.Array, path: Path, first_row: int) -> None:
    """Decode the images in a Parquet column. Audio has the same type, so each cell's name or first bytes decide."""
    if column.type == _IMAGE:
        _check(
            (f"{path}, row {row}", io.BytesIO(cell["bytes"]))
            for row, cell in enumerate(column.to_pylist(), first_row)
            if cell and cell["bytes"]
            if Path(cell["path"] or "").suffix.lower() in IMAGE_SUFFIXES or cell["bytes"].startswith(_PNG_OR_JPEG)
        )


def _image_files(folder: Path) -> list[Path]:
    images, others, seen = list[Path](), list[Path](), set[str]()
    for parent, children, names in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link back up the tree
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if not name.startswith(".") and name.lower() not in ("thumbs.db", "desktop.ini", *METADATA_NAMES):
                file = Path(parent, name)
                (images if file.suffix.lower() in IMAGE_SUFFIXES else others).append(file)
    if not images:
        hint = f" For a data file, name it: {others[0]}." if others else ""
        raise DataError(f"{folder} is a folder with no images in it.{hint}")
    if others:
        logger.warning("%s: left out %d files that aren't images, such as %r.", folder, len(others), others[0].name)
    return images


def _raise(error: OSError) -> None:
    raise error


def _check(images: Iterable[tuple[str, Path | io.BytesIO]]) -> None:
    with ThreadPoolExecutor(min(pa.cpu_count(), 8)) as pool:
        faults = list(filter(None, pool.map(lambda pair: _fault(*pair), images)))
    if faults:
        raise DataError(f"{len(faults)} of the images can't be read. Replace or remove:\n" + "\n".join(faults[:10]))


def _fault(name: str, source: Path | io.BytesIO) -> str | None:
    try:
        with Image.open(source) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                return f"{name}: {image.width}×{image.height} is over the limit of {MAX_IMAGE_PIXELS:,} pixels"
            image.load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        return f"{name}: {error}"
    return None
