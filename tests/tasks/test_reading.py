import gzip
import io
import json
import socket
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from trainersmith import read_dataset
from trainersmith.errors import DataError
from trainersmith.tasks.files import images

ROWS = [{"text": "Café déjà vu", "label": 1}, {"text": "2024-01-02", "label": 0}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(name, content, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset(name, **options).to_list()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def save_images(*names):
    for shade, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), shade).save(name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data[1].csv", "text,label\nCafé déjà vu,1\n2024-01-02,0\n"),
        ("DATA.TSV", "text\tlabel\nCafé déjà vu\t1\n2024-01-02\t0\n"),
        ("a.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("cp1252")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("lines.json", LINES.replace('"text"', '"Text"').encode("utf-16")),
        ("array.json", json.dumps(ROWS, indent=2)),
        ("a.jsonl.zip", zipped({"data/a.jsonl": LINES, "__MACOSX/._a.jsonl": ""})),
        ("t.csv.zip", zipped({"t.csv": "text,label\nCafé déjà vu,1\n2024-01-02,0\n"})),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("columns.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("pandas.json", json.dumps({key: {"0": ROWS[0][key], "1": ROWS[1][key]} for key in ROWS[0]})),
    ],
    ids=lambda value: value if len(value) < 14 else "",
)
def test_every_form_gives_the_same_rows_with_no_network(name, content, monkeypatch):
    calls = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: calls.append(args))
    monkeypatch.setattr(socket.socket, "connect", lambda *args: calls.append(args))
    assert read(name, content) == ROWS
    assert not calls


def test_text_loses_its_mark_and_counts_its_blank_lines(caplog):
    assert read("a.txt", "Café\r\n\r\n NA\r\n".encode("utf-8-sig")) == [{"text": "Café"}, {"text": " NA"}]
    assert "1 blank lines" in caplog.text


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_what_pandas_saves_as_json_gives_its_rows(orient):
    assert read("a.json", pd.DataFrame(ROWS).to_json(orient=orient, index=False if orient == "table" else None)) == ROWS


def test_late_json_rows_widen_their_columns():
    rows = [{"n": 1, "v": []}, {"n": 2.5, "v": [1], "late": "x" * 90}, {"n": -1e-7, "v": [0.5], "late": None}]
    for content in (json.dumps(rows), json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))):
        assert read("a.json", content) == [{"late": None, **row} for row in rows]


def test_chats_may_have_keys_that_are_null_or_come_late():
    turns = [{"content": "a", "tool": None}, {"content": "b", "tool": None}]
    content = json.dumps({"messages": turns}) + "\n" + json.dumps({"messages": [{"name": "x", "content": "c"}]})
    assert read("a.jsonl", content) == [
        {"messages": [{**turn, "name": None} for turn in turns]},
        {"messages": [{"content": "c", "tool": None, "name": "x"}]},
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
        {"text": "Hi", "tags": [{"name": "a"}, {"name": "b"}]},
        {"prompt_embeds": [0.5, 1.5]},
    ],
)
def test_one_object_with_a_known_column_is_one_row(row):
    assert read("a.json", json.dumps(row)) == [row]


@pytest.mark.parametrize("values", [[1, "x", None], [{"k": 1}, {"k": "a"}, [2]], [1.5, True]])
def test_values_of_mixed_types_stay_as_they_are(values):
    Path("a.jsonl").write_text("".join(json.dumps({"text": "a", "meta": value}) + "\n" for value in values))
    assert repr([row["meta"] for row in read_dataset("a.jsonl")]) == repr(values)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.zip", zipped({"a.csv": "a", "b.csv": "b"}), r"one file, but holds \['a.csv', 'b.csv'\]"),
        ("a.csv.zip", b"text", "can't be read"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "can't be read"),
    ],
    ids=range(3),
)
def test_a_faulty_archive_is_explained(name, content, message):
    with pytest.raises(DataError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"review": "Hi", "tags": [{"name": "a"}]}', r"one row, or .*\['tags'\].*`field`"),
        ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "valid JSON.*line 3"),
        ('[{"a": 1},\n{"a": 2}', "cut short"),
        ('{"a": 1, "a": 2}', "'a' is there twice"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', "`field`"),
        ('{"a": ' + "[" * 100_000, "valid JSON"),
        ('[{"a": ' + "[" * 200 + "]" * 200 + "}]", "limit of 32 levels"),
    ],
    ids=range(7),
)
def test_faulty_json_is_explained(content, message):
    with pytest.raises(DataError, match=message):
        read("a.json", content)


def test_the_settings_that_json_errors_name_settle_them():
    assert read("a.json", '{"train": [{"a": 1}], "test": [{"a": 2}]}', field="test") == [{"a": 2}]
    assert read("a.jsonl", '{"a": 1}\n{"a": "2"}', column_types={"a": "int"}) == [{"a": 1}, {"a": 2}]
    assert read("a.jsonl", '{"a": 1}\n{"a": "NA"}', column_types={"a": "float"}) == [{"a": 1.0}, {"a": None}]


def test_arrays_keep_their_values_whatever_their_layout():
    values = np.arange(24, dtype=">f4").reshape(2, 3, 4)
    np.save("a.npy", np.asfortranarray(values))
    assert read_dataset("a.npy")["features"][:] == values.tolist()
    np.save("b.npy", np.array([{"a": 1}], dtype=object))
    with pytest.raises(DataError, match="Python objects"):
        read_dataset("b.npy")


def test_parquet_and_saved_data_sets_keep_their_features():
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["no", "yes"])})
    original = datasets.Dataset.from_dict({"image": [Image.new("L", (2, 2), 9)], "label": [1]}, features=features)
    original.to_parquet("a.parquet")
    original.save_to_disk("saved")
    for path in ("a.parquet", "saved"):
        dataset = read_dataset(path)
        assert dataset.features == features and dataset[0]["image"].getpixel((0, 0)) == 9
    with pytest.raises(DataError, match=r"b\.parquet can't be read"):
        read("b.parquet", Path("a.parquet").read_bytes()[:-20])


def test_no_name_makes_an_image_or_a_class_a_split(caplog):
    save_images(*(f"flat/{name}.png" for name in [*"abcdefghi", "test_1"]))
    assert len(read_dataset("flat")) == 10
    save_images("set[1]/car/a.png", "set[1]/bus/deep/a.JPG", "set[1]/train/a.png", "set[1]/.cache/a.png")
    Path("set[1]/car/notes.txt").write_text("notes")
    dataset = read_dataset("set[1]")
    assert [dataset.features["label"].names[row["label"]] for row in dataset] == ["bus", "car", "train"]
    assert dataset[1]["image"].size == (16, 16)
    assert "left out 1 files" in caplog.text


def test_a_folder_of_splits_is_not_taken_for_classes():
    save_images("data/train/cat/a.png", "data/test/cat/a.png")
    with pytest.raises(DataError, match="splits"):
        read_dataset("data")


def test_broken_and_huge_images_are_named(monkeypatch):
    save_images("data/good.png", "data/cut.jpg")
    Path("data/cut.jpg").write_bytes(Path("data/cut.jpg").read_bytes()[:-6])
    with pytest.raises(DataError, match=r"(?s)1 of the images.*cut\.jpg"):
        read_dataset("data")
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 255)
    with pytest.raises(DataError, match=r"good\.png: 16×16 is over the limit"):
        read_dataset("data")


def test_a_folders_table_gives_its_images_their_columns(caplog):
    save_images("data/a.png", "data/more/b.png", "data/c.png")
    Path("data/metadata.csv").write_text("File name;Label\nmore\\b.png;dog\na.png;cat\n")
    assert [(row["image"].getpixel((0, 0)), row["label"]) for row in read_dataset("data")] == [(1, "dog"), (0, "cat")]
    assert "left out 1 images" in caplog.text
    Path("data/a.png").unlink()
    with pytest.raises(DataError, match=r"first data.a\.png"):
        read_dataset("data")
