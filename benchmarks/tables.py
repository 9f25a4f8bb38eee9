"""Anomaly detection on three public tables: the task `autoencoder` beside IsolationForest and PCA.

Each method trains on normal rows only, with its defaults, and then ranks rows that it has never seen.
"""

import argparse
import contextlib
import io
import logging
import tempfile

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

from trainersmith import TaskTrainer

# Each table's anomalies are its class 0: malignant tumours, the first cultivar, and the digit zero.
TABLES = {"Breast cancer": load_breast_cancer, "Wine": load_wine, "Digits": load_digits}
TRAINING_SHARE = 0.6


def split(load, seed):
    """Normal rows to train on, the other rows, and which of those are anomalies."""
    features, classes = load(return_X_y=True, as_frame=True)
    train = features[classes != 0].sample(frac=TRAINING_SHARE, random_state=seed)
    test = features.drop(train.index)
    return train, test, (classes[test.index] == 0).to_numpy()


def autoencoder(train, test, seed):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = {"output_dir": folder, "seed": seed, "save_strategy": "no", "disable_tqdm": True}
        trainer = TaskTrainer(settings, "autoencoder", train_dataset=train).trainer
        trainer.train()
        found = trainer.detect_anomalies(test)
    return found.score.to_numpy(), found.is_anomaly.to_numpy()


def isolation_forest(train, test, seed):
    return -IsolationForest(random_state=seed).fit(train).score_samples(test), None


def pca(train, test, seed):
    """The error after projecting standardised rows on the components that hold 90% of the variance."""
    scaler = StandardScaler().fit(train)
    model, rows = PCA(0.9).fit(scaler.transform(train)), scaler.transform(test)
    return np.square(model.inverse_transform(model.transform(rows)) - rows).mean(1), None


def figures(method, load, seed):
    train, test, is_anomaly = split(load, seed)
    scores, flags = method(train, test, seed)
    ranking = {"ROC AUC": roc_auc_score(is_anomaly, scores), "AP": average_precision_score(is_anomaly, scores)}
    return ranking | ({} if flags is None else {"Found": flags[is_anomaly].mean(), "False": flags[~is_anomaly].mean()})


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--splits", type=int, default=5)
    seeds = range(arguments.parse_args().splits)
    logging.getLogger("trainersmith").setLevel(logging.ERROR)
    print("| Table | Method | ROC AUC | Average precision | Anomalies flagged | Normal rows flagged |")
    print("|---|---|---|---|---|---|")
    for table, load in TABLES.items():
        for name, method in {"Autoencoder": autoencoder, "IsolationForest": isolation_forest, "PCA": pca}.items():
            runs = pd.DataFrame([figures(method, load, seed) for seed in seeds])
            cells = [f"{runs[key].mean():.3f} ± {runs[key].std():.3f}" for key in ("ROC AUC", "AP")]
            cells += [f"{runs[key].mean():.1%}" if key in runs else "–" for key in ("Found", "False")]
            print(f"| {table} | {name} | {' | '.join(cells)} |", flush=True)
