"""`predict` with `output`, and a table's ordinary faults, from files to files."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

from trainersmith import TaskTrainer
from trainersmith.errors import DataError, SettingError
from trainersmith.tasks.cli import main

NOTES = ["=1+1", "@SUM(A1)", "-2+3", "#N/A", "a\x1b[31m _x0041_ é", '"two"\nlines', "-3"]
NEW = pd.DataFrame(
    {
        "order_id": [f"00{n}" for n in range(7)],
        "score": [0, 10_000, 0, 1, 0, -1, None],
        "=note": NOTES,
        "site": [*"xxzyxyx"],
    }
)


@pytest.fixture
def trained(quick):
    """A run on 300 rows, with one `?`, and a tenth of faults that have a site of their own."""
    frame = pd.DataFrame({"score": np.random.default_rng(0).normal(size=300).astype(str), "site": [*"xy"] * 150})
    frame["label"], frame.loc[40, "score"] = "normal", "?"
    frame.loc[:29] = ["10000", "z", "fault"]
    frame.to_csv("train.csv", index=False)
    NEW.to_csv("new.csv", index=False)
    TaskTrainer(quick, "autoencoder", train_dataset="train.csv").train()


def read_sheet(path):
    """With the reader that undoes Excel's escapes. pandas would call it in a way that it has deprecated."""
    header, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
    return pd.DataFrame([[None if cell == "" else cell for cell in row] for row in rows], columns=header)


@pytest.mark.parametrize("ending", ["csv", "xlsx", "parquet"])
def test_the_input_rows_are_written_with_their_results_and_their_text_stays_text(trained, capsys, ending):
    capsys.readouterr()
    assert main(["predict", "run", "--input_data", "new.csv"]) == 0
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert main(["predict", "run", "--input_data", "new.csv", "--output", f"out/scores.{ending}"]) == 0
    assert json.loads(capsys.readouterr().out) == {"output": f"out/scores.{ending}", "rows": 7}

    texts = {"dtype": {"order_id": str}, "keep_default_na": False, "na_values": [""]}
    if ending == "csv":
        written = pd.read_csv("out/scores.csv", encoding="utf-8-sig", **texts)
        assert written.pop("'=note").tolist() == ["'=1+1", "'@SUM(A1)", "'-2+3", *NOTES[3:]]
    else:
        is_sheet = ending == "xlsx"
        written = read_sheet("out/scores.xlsx") if is_sheet else pd.read_parquet("out")
        assert written.pop("=note").tolist() == NOTES
        assert not is_sheet or {cell.data_type for cell in openpyxl.load_workbook("out/scores.xlsx").active["C"]} == {
            "s"
        }
    pd.testing.assert_frame_equal(written.iloc[:, :3], NEW.drop(columns="=note"), check_dtype=False)
    assert written.is_anomaly.tolist() == [False, True, True, False, False, False, True]
    assert written.reason[2].endswith("site") and written.score_share[1] > 0.9
    np.testing.assert_allclose(written.predicted_score, [float(row["score"]) for row in printed])
    np.testing.assert_allclose(written.score_prediction, [row["prediction"]["score"] for row in printed])


def test_an_output_never_costs_a_file(trained):
    task = TaskTrainer(task="autoencoder", output_dir="run")
    with pytest.raises(SettingError, match="holds the data"):
        task.predict(input_data="new.csv", output="./new.csv")
    Path("scores.xlsx").write_text("earlier")
    with pytest.raises(DataError, match=r"40,000 characters.*\.parquet"):
        task.predict(input_data=NEW.assign(long="a" * 40_000), output="scores.xlsx")
    assert Path("scores.xlsx").read_text() == "earlier" and not list(Path().glob(".writing-*"))


def test_texts_and_pictures_are_named_beside_their_results(saved, quick, pictures):
    task = TaskTrainer(quick, "text_generation", saved["lm"])
    result = task.predict(input_data=["ab", "c"], max_new_tokens=1, output="texts.parquet")
    assert pd.read_parquet("texts.parquet").to_dict("list") == {
        "input": ["ab", "c"],
        "prediction": result["predictions"],
    }
    TaskTrainer(quick, "image_classification", saved["resnet"]).predict(input_data=pictures, output="pictures.csv")
    written = pd.read_csv("pictures.csv")
    assert list(written) == ["image", "label", "prediction", "score"]
    assert [Path(path).parent.name for path in written.image] == written.label.tolist()


@pytest.mark.parametrize("task", ["autoencoder", "text_classification"])
def test_unused_metadata_of_mixed_types_does_not_stop_a_task(saved, quick, task):
    metadata = [1, "x", {"k": [1, "a"]}, "y", None, 2.5]
    rows = [
        {"text": "ab"[n % 2], "label": n % 2, "x": n, "meta": value, "sizes": [n] if n < 4 else n}
        for n, value in enumerate(metadata)
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model = None if task == "autoencoder" else saved["bert"]
    (trainer := TaskTrainer(quick, task, model, train_dataset="rows.jsonl", per_device_eval_batch_size=4)).train()
    trainer.predict(input_data="rows.jsonl", output="out.csv")
    assert [json.loads(cell) for cell in pd.read_csv("out.csv").meta.fillna("null")] == metadata
