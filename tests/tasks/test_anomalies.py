"""Anomaly detection from the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_iris
from transformers import AutoModelForCausalLM

from trainersmith import AutoencoderTrainer, TaskTrainer, models, register_task
from trainersmith.tasks.cli import main

import tiny

FRAME = pd.DataFrame(
    {"id": list("abcdef"), "x10": [1500, 2250, 1234.5, np.nan, 3000, 1000], "x2": [2.5, -3, 1, 0, 4, 2]}
)
QUICK = "--max_steps 2 --use_cpu --disable_tqdm --output_dir run"


def run(capsys, line):
    code = main(line.split())
    out, err = capsys.readouterr()
    return [json.loads(row) for row in out.splitlines()] if code == 0 else (code, err)


def test_a_run_scores_any_spelling_of_its_table_without_being_told_its_task(capsys):
    FRAME.assign(Class=[0, 0, 0, 0, 1, 1]).to_csv("pandas.csv", na_rep="NA")
    FRAME[["x2", "id", "x10"]].to_excel("book.xlsx", index=False)
    lines = ["id,x10,x2", 'a,"1,500",2.5', 'b,"2,250",−3', 'c,"1,234.5",1', "d,NaN,0", 'e,"3,000",4', 'f,"1,000",2']
    Path("spelt.csv").write_text("\n".join(lines), encoding="utf-8")
    lines = ["id x10 x2", "a 1.500 2,5", "b 2.250 -3", "c 1.234,5 1", "d NA 0", "e 3.000 4", "f 1.000 2"]
    Path("european.tsv").write_text("\n".join(lines).replace(" ", "\t"))
    FRAME.rename(columns={"x2": "y"}).to_csv("renamed.csv")
    data = "--train_dataset pandas.csv --eval_dataset pandas.csv --columns.label Class --anomaly_score error"
    run(capsys, f"train --task autoencoder {data} --model_config.members 1 {QUICK}")

    numbers = FRAME[["x2", "x10"]]
    inputs = torch.tensor(((numbers - numbers[:4].mean()) / numbers[:4].std(ddof=0)).to_numpy(), dtype=torch.float32)
    errors = (models.Autoencoder.from_pretrained("run")(inputs.nan_to_num()).logits - inputs).square().detach()
    scores = errors.nanmean(1)
    typed = "spelt.csv --read_options.column_types.x10 float"
    for file in ("pandas.csv", "book.xlsx", "spelt.csv", typed, "european.tsv"):
        rows = run(capsys, f"predict run --input_data {file}")
        assert [row["id"] for row in rows] == list("abcdef")
        assert [row["score"] for row in rows] == pytest.approx(scores.tolist(), rel=1e-4)
    assert [row["is_anomaly"] for row in rows] == (scores > scores[:4].max()).tolist()
    assert list(rows[0]["shares"].values()) == pytest.approx((errors[0] / errors[0].sum()).tolist(), rel=1e-3)

    shutil.move("run/checkpoint-2", "moved")
    (metrics,) = run(capsys, "evaluate moved --input_data pandas.csv")
    assert metrics["eval_roc_auc"] == pytest.approx((scores[4:, None] > scores[:4]).float().mean().item())
    code, message = run(capsys, "predict run --input_data renamed.csv")
    assert code == 2 and "lack the columns ['x2']" in message


def test_a_folder_of_images_keeps_its_size_and_its_file_names(capsys, pictures):
    run(capsys, f"train --task autoencoder --train_dataset pictures --image_size 16 {QUICK}")
    rows = run(capsys, "predict --predict_checkpoint run --input_data pictures/red")
    assert [Path(row["id"]).name for row in rows] == [f"{number}.png" for number in range(4)]
    assert np.shape(rows[0]["prediction"]) == (3, 16, 16)


def test_a_classifier_needs_no_task_either_and_keeps_the_ids(capsys, saved, reviews):
    run(capsys, f"train --task text_classification --model_name {saved['bert']} --train_dataset {reviews} {QUICK}")
    for file in (path for path in Path("run").iterdir() if path.is_file()):
        file.unlink()  # As if the run had been killed after its last checkpoint.
    assert [row["id"] for row in run(capsys, f"predict run --input_data {reviews}")] == list(range(16))


def test_a_run_can_name_only_a_built_in_task(capsys):
    Path("run").mkdir()
    Path("preset.yaml").write_text("base: autoencoder")
    Path("run/task.json").write_text('{"format_version": 1, "task": "preset.yaml"}')
    code, message = run(capsys, "predict run --input_data a.csv")
    assert code == 2 and "task.json names a task" in message


def test_a_folder_that_names_no_task_gets_an_error_and_no_traceback(capsys, saved, texts):
    code, message = run(capsys, f"predict {saved['lm']} --input_data {texts}")
    assert code == 2 and "--task" in message


@pytest.mark.parametrize("heading", ["", "Unnamed: 0"])
@pytest.mark.parametrize("width", [2, 3])
def test_a_run_without_a_description_reads_its_columns_unscaled_and_sorted(capsys, heading, width):
    model = models.Autoencoder(models.AutoencoderConfig(input_shape=(width,)))
    AutoencoderTrainer(model, tiny.arguments()).save_model("old")
    Path("old/autoencoder.json").unlink()
    Path("a.csv").write_text(f"{heading},x10,x2,note\n7,100,0.5,hi\n")
    (row,) = run(capsys, "predict old --input_data a.csv")
    # The wider model was trained with pandas' index as a feature.
    expected = model(torch.tensor([[7, 0.5, 100][-width:]])).logits[0].tolist()
    assert list(row["prediction"].values()) == pytest.approx(expected, abs=1e-5)


def test_a_model_of_the_users_own_gets_the_runs_scaling(quick):
    first = TaskTrainer(quick, "autoencoder", torch.nn.Linear(2, 2), train_dataset=FRAME)
    first.train()
    again = TaskTrainer(quick, "autoencoder", torch.nn.Linear(2, 2)).predict("run", input_data=FRAME)
    assert again == first.predict(input_data=FRAME)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    TaskTrainer(quick, "autoencoder", model, train_dataset=FRAME, output_dir="base").train()
    expected = TaskTrainer(quick, "autoencoder", model).predict("base", input_data=FRAME)["scores"]
    settings = {"train_dataset": FRAME.assign(x2=FRAME.x2 * 9), "learning_rate": 0.0, "output_dir": "tuned"}
    (tuned := TaskTrainer(quick, "autoencoder", model, pet_method="lora", **settings)).finetune("base")
    assert tuned.predict(input_data=FRAME)["scores"] == pytest.approx(expected)


def test_signals_get_a_one_dimensional_body(quick):
    signals = [np.ones((2, length), np.float32) for length in (9, 20)]
    task = TaskTrainer(quick, "autoencoder", model_name="vae", train_dataset=signals)
    task.train()
    assert [each.shape for each in task.predict(input_data=signals)["predictions"]] == [(2, 9), (2, 20)]


def test_a_class_between_two_others_is_found_beside_a_few_unlabelled_anomalies():
    features, classes = load_iris(return_X_y=True, as_frame=True)
    train = pd.concat([features[classes != 1].sample(60, random_state=0), features[classes == 1][:2]])
    (task := TaskTrainer({"output_dir": "run", "patience_steps": 20}, "autoencoder", train_dataset=train)).train()
    test = features.drop(train.index).assign(label=classes == 1)
    assert task.evaluate(test)["eval_roc_auc"] > 0.85 and 20 < task.trainer.state.global_step < 3000


def test_a_setting_of_the_user_or_of_their_preset_wins_over_a_tables_defaults(monkeypatch):
    def built(rows=60, task="autoencoder", **settings):
        frame = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 2)))
        trainer = TaskTrainer({"output_dir": "run"}, task, train_dataset=frame, **settings).trainer
        return trainer.args, trainer.model.config

    args, config = built()
    assert (args.max_steps, args.patience_steps, args.noise, config.members) == (3000, 200, "gaussian", 5)
    assert built(5000)[1].members == 1
    args, config = built(num_train_epochs=10, learning_rate=1e-3, noise_level=0.0, model_config={"members": 2})
    assert (args.max_steps, args.patience_steps, args.learning_rate) == (-1, None, 1e-3)
    assert (config.members, config.latent_size) == (2, 1)  # With no noise, only a narrow model can't copy.
    assert built(noise=None)[1].latent_size == 1
    monkeypatch.setattr("trainersmith.tasks.registry._registered", {})
    register_task("patient", {"base": "autoencoder", "patience_steps": 9, "model_name": "vae"})
    args, config = built(task="patient")
    assert (args.patience_steps, args.noise, args.anomaly_score, config.members) == (9, None, "combined", 1)


def test_a_dataframes_named_index_does_not_widen_the_model(quick):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["a", "b"]).rename_axis("row")
    (task := TaskTrainer(quick, "autoencoder", train_dataset=frame)).train()
    assert list(task.predict(input_data=frame)["shares"][0]) == ["a", "b"]


def test_a_time_series_goes_from_a_config_to_scores_and_a_picture_and_its_saved_config_repeats_it(capsys):
    times = pd.date_range("2024-01-01", periods=300, freq="h").strftime("%d/%m/%Y %H:%M")
    values = np.sin(np.arange(300) / 3) + np.random.default_rng(0).normal(0, 0.1, 300)
    frame = pd.DataFrame({"when": times, "unit": r"$\\pump$", "flow": values})
    frame.to_csv("healthy.csv", index=False)
    frame.assign(flow=frame.flow.mask(frame.index // 30 == 4, 0.0))[::-1].to_csv("stuck.csv", index=False)
    settings = "window: 16\ntime_column: when\nseries_column: unit\ntrain_dataset: healthy.csv\nsave_config: true"
    Path("series.yaml").write_text(f"task: autoencoder\n{settings}")
    run(capsys, f"train series.yaml {QUICK}")
    rows = run(capsys, "predict run --input_data stuck.csv")[::-1]
    assert (
        all(row["is_anomaly"] for row in rows[120:150])
        and sum(row["is_anomaly"] for row in rows[:104] + rows[166:]) < 10
    )
    assert Image.open("run/scores.png").width == 1100
    run(capsys, "train run/task_config.yaml --output_dir again")
    pd.concat([frame[:1].assign(unit="new"), pd.read_csv("stuck.csv")]).to_csv("more.csv", index=False)
    new, *others = run(capsys, "predict again --input_data more.csv")
    assert new["is_anomaly"] is None and "shorter than the window" in new["reason"]
    assert [row["score"] for row in others[::-1]] == pytest.approx([row["score"] for row in rows], rel=1e-5)
    assert [row["is_anomaly"] for row in others[::-1]] == [row["is_anomaly"] for row in rows]


def test_a_language_models_features_are_trained_evaluated_and_read_from_a_file_of_texts(capsys, saved):
    Path("texts.txt").write_text("a cat sat\nthe dog ran off\nbirds fly\n")
    source = f"--activations.model {saved['lm']} --activations.layer 1"
    (result,) = run(capsys, f"train --task autoencoder --train_dataset texts.txt {source} --model_config.k 3 {QUICK}")
    assert result["global_step"] == 2
    model, lm = models.SparseAutoencoder.from_pretrained("run"), AutoModelForCausalLM.from_pretrained(saved["lm"])
    assert (model.config.latent_size, model.config.k) == (128, 3)
    assert "eval_loss_recovered" in run(capsys, "evaluate run --input_data texts.txt")[0]

    (row,) = run(capsys, "predict run --input_data fly")
    states = lm(torch.tensor(tiny.tokenizer()(["fly"])["input_ids"]), output_hidden_states=True).hidden_states[1]
    values, latents = model.encode(states[0, 1:]).topk(3)
    assert [(each["token"], each["latents"]) for each in row["prediction"]] == [
        *zip("ly", latents.tolist(), strict=True)
    ]
    assert row["prediction"][1]["activations"] == pytest.approx(values[1].tolist(), rel=1e-4)
    code, message = run(capsys, f"train --task autoencoder --train_dataset texts.txt --activations.level 1 {QUICK}")
    assert code == 2 and "layer: Field required" in message
