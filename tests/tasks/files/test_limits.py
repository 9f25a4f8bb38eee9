"""Files that would cost far more than their size."""

import gzip
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trainersmith import read_dataset
from trainersmith.errors import DataError
from trainersmith.tasks.files import limits

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
from trainersmith import errors, read_dataset
from trainersmith.tasks.files import limits
limits.IN_MEMORY["bytes"] //= 16  # Counting up to the whole limit takes seconds.
for name in sys.argv[1:]:
    try:
        print(len(read_dataset(name)[0]["tags"]))
    except errors.DataError as error:
        print(error)
with open("/proc/self/status") as status:
    print(next(line.split()[1] for line in status if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
def test_a_small_file_never_takes_much_memory():
    book = openpyxl.Workbook()
    for number in range(100):
        book.active.append([f"row {number}", number])
    book.active["CA1048576"] = "stray"
    book.save("stray.xlsx")
    Path("huge.txt.gz").write_bytes(gzip.compress(b"a" * 2**24) * 660)  # 11 GB
    Path("nested.jsonl").write_text(json.dumps({"tags": [{f"k{n}": n} for n in range(30_000)]}))
    Path("keys.jsonl").write_text("".join(f'{{"k{n}": 1}}\n' for n in range(20_000)))
    Path("short.csv").write_text(",".join(f"c{n}" for n in range(10_000)) + "\nx" * 40_000)
    repeated = pa.DictionaryArray.from_arrays(np.zeros(10**6, np.int8), ["a" * 500_000])
    pq.write_table(pa.table({"text": repeated}), "same.parquet", store_schema=False, write_statistics=False)
    names = ["stray.xlsx", "huge.txt.gz", "nested.jsonl", "keys.jsonl", "short.csv", "same.parquet"]
    *lines, peak_kib = subprocess.check_output([sys.executable, "-c", CAPPED, *names], text=True).splitlines()
    expected = ["CA1048576, is over the limit", "limit of 134,217,728 bytes", "30000", *["absent cells"] * 2]
    for line, part in zip(lines, [*expected, "limit of 274,877,906,944 bytes"], strict=True):
        assert part in line
    assert int(peak_kib) < 2**20


@pytest.fixture
def files():
    """The same 3 columns and 20 rows in every format."""
    frame = pd.DataFrame({name: [1.5] * 20 for name in "abc"})
    frame.to_csv("t.csv", index=False)
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_excel("t.xlsx", index=False)
    frame.to_parquet("t.parquet")
    np.save("t.npy", frame.to_numpy())
    Path("t.txt").write_text("word\n" * 60)
    with zipfile.ZipFile("t.txt.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("t.txt")


@pytest.mark.parametrize(
    ("unit", "limit", "endings"),
    [
        ("bytes", 200, ["csv", "jsonl", "xlsx", "parquet", "npy", "txt", "txt.zip"]),
        ("cells", 59, ["csv", "jsonl", "xlsx", "parquet", "npy", "txt"]),
        ("columns", 2, ["csv", "jsonl", "xlsx", "parquet"]),
    ],
)
def test_every_format_keeps_to_each_limit(files, monkeypatch, unit, limit, endings):
    for each in (limits.IN_MEMORY, limits.SHEETS, limits.STREAMED):
        monkeypatch.setitem(each, unit, limit)
    for ending in endings:
        with pytest.raises(DataError, match=f"limit of {limit} {unit}"):
            read_dataset(f"t.{ending}")


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_values_may_be_nested_32_levels_deep_and_no_more(ending):
    def read(levels):
        row = {"a": json.loads('[{"k":' * 16 + ("1" if levels == 32 else "[1]") + "}]" * 16)}
        Path("t.jsonl").write_text(json.dumps(row))
        pq.write_table(pa.Table.from_pylist([row]), "t.parquet")
        assert read_dataset(f"t.{ending}").to_list() == [row]

    read(32)
    with pytest.raises(DataError, match="limit of 32 levels"):
        read(33)
