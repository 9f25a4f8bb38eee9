"""The settings that several trainers add to upstream's."""

from dataclasses import dataclass

from transformers import GenerationConfig, TrainingArguments

from ..core.settings import SafetySettings, fused_kernels_setting, setting


@dataclass
class LossArguments(SafetySettings, TrainingArguments):
    """`TrainingArguments` with the settings of `LossTrainer`."""

    loss_learning_rate: float | None = setting(
        None, "The peak learning rate of the loss's own parameters. By default, the model's.", kw_only=True
    )
    ema_decay: float | None = setting(
        None, "Keep a moving average of the weights, `trainer.ema_model`, with this decay a step.", kw_only=True
    )
    loss_reduction: str | None = setting(
        None,
        "The model's own loss is a mean by 'token', 'next_token', 'example' or a column, or a 'sum'.",
        kw_only=True,
    )
    dataset_batch_sizes: dict[str, int] | None = setting(
        None, "With several training sets, the batch size of those that are to differ.", kw_only=True
    )
    fast_path: bool = setting(True, "Skip padding and chunk the head, where that gives the same result.", kw_only=True)
    fused_kernels: bool = fused_kernels_setting()
    eval_with_ema: bool = setting(True, "With ema_decay, evaluate and predict with the average.", kw_only=True)


@dataclass
class LanguageArguments(LossArguments):
    """The settings of every language-model trainer. Those for generation are named as in `Seq2SeqTrainingArguments`."""

    max_length: int | None = setting(None, "Cut longer rows to this many tokens. By default, the model's context.")
    predict_with_generate: bool = setting(False, "Give the metrics generated tokens instead of logits.")
    generation_max_length: int | None = setting(None, "The most new tokens to generate. By default, 64.")
    generation_num_beams: int | None = setting(None, "The number of beams. By default, decoding is greedy.")
    generation_config: str | GenerationConfig | None = setting(None, "A GenerationConfig, or its folder or name.")
