"""Waveforms, and what an audio feature extractor makes of them."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import DataError
from .columns import as_tensor


def is_audio(value: Any) -> bool:
    """Whether `value` is a waveform with its rate, as an audio column of `datasets` gives it."""
    if isinstance(value, Mapping):
        return {"array", "sampling_rate"} <= value.keys()
    return hasattr(value, "get_all_samples")


def read_waveform(value: Any, extractor: Any, rate: Any = None) -> Tensor:
    """One channel of samples, from an audio column or from an array that was sampled at `rate`."""
    if is_audio(value):
        value, rate = value["array"], value["sampling_rate"]
    _require_rate(extractor, rate)
    if (waveform := as_tensor(value)) is None or not waveform.ndim or not waveform.numel():
        raise DataError(f"it is {value!r:.60}. Give an array of samples, or cast the column to datasets.Audio")
    if waveform.numel() != max(waveform.shape):
        raise DataError(f"it has shape {tuple(waveform.shape)}, but the extractor takes one channel. Mix them down")
    if not waveform.is_floating_point():
        raise DataError("its samples are integers. Scale them to floats in [-1, 1]")
    return waveform.detach().flatten().float().cpu()


def extract(extractor: Any, waveform: Tensor, rate: Any = None) -> tuple[Tensor, Tensor | None]:
    """One waveform's features, and the mask of any padding that the extractor adds."""
    _require_rate(extractor, rate)
    takes_flag = "return_attention_mask" in inspect.signature(extractor.__call__).parameters
    options = {"return_attention_mask": True} if takes_flag else {}
    result = extractor(waveform.numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt", **options)
    features, mask = result[extractor.model_input_names[0]], result.get("attention_mask")
    if len(features) != 1:
        raise DataError(f"it has {len(features)} channels, but the extractor takes one. Mix them down")
    return features[0], None if mask is None else mask[0]


def has_time_last(extractor: Any) -> bool:
    """Whether the extractor gives `(channels, time)`. Nothing declares that, so it is shown two lengths of silence."""
    short, long = (extract(extractor, torch.zeros(extractor.sampling_rate // part))[0] for part in (2, 1))
    # Some pad everything to one length, and then only the number of features tells the axes apart.
    return short.ndim == 2 and len(short) == len(long) == extractor.feature_size


def _require_rate(extractor: Any, rate: Any) -> None:
    if rate is not None and rate != extractor.sampling_rate:
        raise DataError(f"it is sampled at {rate} Hz, but the extractor needs {extractor.sampling_rate}. Resample it")
