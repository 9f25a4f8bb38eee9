"""TRL's RewardTrainer on our base class and on its own: distilgpt2 in fp32, 48 pairs of docstrings, batch 4 x 2."""

import tempfile
from dataclasses import replace

from dpo import MODEL, pairs
from harness import Measurement, isolated, parser, report, timed


def train(ours: bool, device: str) -> Measurement:
    from datasets import Dataset
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, set_seed
    from trl import RewardConfig, RewardTrainer

    from trainersmith import LossTrainer

    class OnOurBase(RewardTrainer, LossTrainer):
        pass

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, **no_dropout)
    data = {"train_dataset": Dataset.from_list(pairs(tokenizer, 48)), "processing_class": tokenizer}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
        settings |= {"bf16": False, "use_cpu": device == "cpu", "save_strategy": "no", "disable_tqdm": True}
        args = RewardConfig(folder, **settings, activation_checkpointing=False)
        trainer = (OnOurBase if ours else RewardTrainer)(model, args, **data)
        trainer.remove_callback(PrinterCallback)
        measurement = timed(trainer.train, device)
    return replace(measurement, result=measurement.result.training_loss)


if __name__ == "__main__":
    device = parser(__doc__).parse_args().device
    measurements = {"On LossTrainer": isolated(train, True, device), "On Trainer": isolated(train, False, device)}
    report("RewardTrainer", measurements)
    print("\nMean loss:", ", ".join(f"{each.result:.4f}" for each in measurements.values()))
