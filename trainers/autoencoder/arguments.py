"""The settings of `AutoencoderTrainer`."""

from dataclasses import dataclass

from ..arguments import LossArguments, setting


@dataclass
class AutoencoderArguments(LossArguments):
    """`TrainingArguments` with the settings of `AutoencoderTrainer`."""

    input_column: str | None = setting(None, "The column that holds the input, where several could.")
    target_column: str | None = setting(None, "The column to reconstruct, if that isn't the input.")
    input_argument: str | None = setting(None, "The argument of `forward` that takes the input, where several could.")
    input_type: str | None = setting(None, "'image', 'features' or 'sequence'. By default it is told from the data.")
    image_size: list[int] | None = setting(None, "Resize every image to this side, or height and width.")
    num_channels: int | None = setting(None, "Convert images to grey (1) or colour (3). By default, the model's.")
    pixel_range: list[float] | None = setting(None, "The values of black and white. By default 0 and 1.")
    decoded_cache_mb: float = setting(1024.0, "Memory for decoded training rows, in MiB. 0 turns the cache off.")
    noise: str | None = setting(None, "Corrupt the input, but not the target: 'gaussian', 'dropout' or 'patches'.")
    noise_level: float = setting(0.25, "The Gaussian's standard deviation, or the share that is dropped.")
    noise_patch_size: int = setting(4, "The side of a dropped patch, or the length of a dropped span.")
    output_activation: str | None = setting(None, "'sigmoid' or 'tanh': what takes the output to the data's scale.")
    nll_samples: int = setting(0, "Draws for each example in the importance-sampled `eval_nll`. 0 leaves it out.")
    num_pictured: int = setting(12, "Examples in the picture that each evaluation of images saves. 0 saves none.")
