"""Read a million rows with `read_dataset` and with pandas, from CSV and from JSON Lines."""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from harness import isolated, report, timed

from trainersmith import read_dataset

WORDS = np.array(["the", "film", "was", "good,", "bad", "café", "plain", "slow", "fine", "long"])


def write_files(folder, rows):
    random = np.random.default_rng(0)
    texts = [" ".join(words) for words in WORDS[random.integers(0, len(WORDS), (rows, 8))].tolist()]
    scores = random.normal(size=(rows, 8)).round(4)
    reviews = pd.DataFrame({"id": range(rows), "text": texts, "label": random.integers(0, 5, rows), "x": scores[:, 0]})
    reviews.to_csv(folder / "reviews.csv", index=False)
    reviews.to_json(folder / "reviews.jsonl", orient="records", lines=True, force_ascii=False)
    pd.DataFrame(scores, columns=list("abcdefgx")).to_csv(folder / "numbers.csv", index=False)


def measure(contender, path):
    # The peer is pandas with its default settings.
    with_pandas = pd.read_csv if path.suffix == ".csv" else partial(pd.read_json, lines=True)
    read = read_dataset if contender == "read_dataset" else with_pandas
    tables = []
    measurement = timed(lambda: tables.append(read(path)), "cpu")
    measurement.result = np.asarray(tables[0]["x"][:])
    return measurement


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--rows", type=int, default=1_000_000)
    rows = arguments.parse_args().rows
    titles = {
        "reviews.csv": "CSV with an id, a text, a label and a score",
        "numbers.csv": "CSV with 8 columns of floats",
        "reviews.jsonl": "JSON Lines with an id, a text, a label and a score",
    }
    with TemporaryDirectory() as folder, TemporaryDirectory() as tenth:
        isolated(write_files, Path(folder), rows)
        isolated(write_files, Path(tenth), rows // 10)
        for name, title in titles.items():
            measurements = {each: isolated(measure, each, Path(folder, name)) for each in ("read_dataset", "pandas")}
            np.testing.assert_allclose(*(each.result for each in measurements.values()), rtol=1e-12)
            report(f"{rows:,} rows of {title}", measurements)
            growth = measurements["read_dataset"].seconds / isolated(measure, "read_dataset", Path(tenth, name)).seconds
            print(f"\n`read_dataset` takes {growth:.1f} times as long as for a tenth of the rows.")


if __name__ == "__main__":
    main()
