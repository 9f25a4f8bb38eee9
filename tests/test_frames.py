import numpy as np
import pandas as pd
import pytest

from trainersmith.core.loading.frames import as_rows
from trainersmith.errors import DataError

import tiny
from swaps import JOBS


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_a_data_frame_trains_and_evaluates_like_its_rows(job):
    frame = pd.DataFrame(job.rows, index=range(100, 100 - len(job.rows), -1))
    trainer = job.trainer(train_dataset=frame, eval_dataset={"held": frame[:5]})
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), job.gradient())
    assert np.isfinite([trainer.evaluate()["eval_held_loss"], trainer.evaluate(frame[:2])["eval_loss"]]).all()


def test_cells_keep_their_values_and_a_named_index_becomes_a_column():
    columns = {0: [1.5, np.nan], "kind": pd.Categorical(["a", None]), "note": pd.array([np.nan, "x"], dtype=object)}
    frame = pd.DataFrame(columns | {"n": pd.array([None, 2], dtype="Int64")}).rename_axis("key")
    assert list(as_rows(frame)) == [
        {"key": 0, "0": 1.5, "kind": "a", "note": None, "n": None},
        {"key": 1, "0": None, "kind": None, "note": "x", "n": 2},
    ]


@pytest.mark.parametrize(
    ("frame", "message"),
    [(pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"), (pd.DataFrame({"b": [1, "x"]}), "'b'")],
)
def test_a_frame_that_is_no_table_is_refused_with_the_column_named(frame, message):
    with pytest.raises(DataError, match=message):
        as_rows(frame)
