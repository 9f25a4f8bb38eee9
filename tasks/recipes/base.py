"""The base class of the recipes, each of which builds the data, model and trainer of one task."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from ... import trainers
from ...core.autoencoding.tables import with_marked_index
from ...core.checkpoints.weights import load_weights
from ...errors import CheckpointError, ModelError, SettingError
from ...models.boundary.randomness import seeded
from .. import models
from ..data import as_dataset, ending_of, read_like, text_columns
from ..files.options import ReadOptions
from ..names import require_known
from ..objects import Builder, is_import_path
from ..reading import require_effect
from ..saved_task import DataForm, base_as_it_was, save_id_of, write_task
from ..settings import Config, TaskSettings, build_arguments, field_names

Source = Path | str | None


class Recipe:
    """Makes the parts of a task's trainer. `checkpoint`, a folder or hub id, is where the weights come from."""

    trainer_name: ClassVar[str] = "LossTrainer"
    arguments_name: ClassVar[str] = "LossArguments"
    auto_class: ClassVar[Any] = None
    peft_task: ClassVar[str | None] = None

    takes: ClassVar[tuple[str, ...]] = ("tokenizer", "image_processor", "audio_processor")
    """Those that it applies of the settings that only some tasks do."""

    num_classes: int | None = None
    untrained: str | None = None
    """The part of the model that was built last whose weights are random."""
    remake: Callable[[], Any] | None = None
    """The user's function that made that part, and so may not have left it random."""
    _adapted: Any = None

    def __init__(self, config: Config, settings: TaskSettings) -> None:
        self.config, self.settings = config, settings
        # The data sets are left out, because their rows aren't settings.
        given = {key: value for key, value in (config.values | vars(settings)).items() if not key.endswith("_dataset")}
        self.builder = Builder(given, config.folder)
        self._base: dict[str, Any] = {}
        self._own_form, self._form_of_run = DataForm(), cast(DataForm | None, None)

    def classes(self) -> tuple[Any, Any]:
        """The trainer whose keywords the task takes, and the class of its arguments."""
        return getattr(trainers, self.trainer_name), getattr(trainers, self.arguments_name)

    @cached_property
    def arguments(self) -> Any:
        # Made on first use, because making arguments resets accelerate's state, which an existing trainer still needs.
        return build_arguments(self.classes()[1], self.config)

    def parts(self, checkpoint: Source, for_training: bool) -> dict[str, Any]:
        """The trainer's keywords that the task decides."""
        model = self.model(checkpoint, for_training)
        return {"model": model, "processing_class": self.processor(checkpoint, model)}

    def build(self, keywords: dict[str, Any]) -> Any:
        return self.trainer_class(self.classes()[0])(**keywords)

    def trainer_class(self, default: Any) -> Any:
        own = self.settings.trainer
        return default if own is None else self.builder.imported(own) if isinstance(own, str) else own

    def save(self, folder: Path, **values: Any) -> None:
        """Save whatever is needed, besides the trainer's own files, to use the model in `folder` later."""
        source = {"trained_from": self.origin, **self._base}
        write_task(folder, self.config.task.recipe, source | asdict(self.own_form) | values)

    def restore(self, trainer: Any, checkpoint: Path) -> None:
        """Give a trainer whose model has the weights of `checkpoint` whatever else that holds."""

    # ---- Data ----

    @cached_property
    def train_dataset(self) -> Any:
        if type(sources := self.settings.train_dataset) is not dict:
            return self._training_set(sources)
        # The first is read last, so that the run remembers its form.
        sets = {name: self._training_set(source) for name, source in reversed(sources.items())}
        return dict(reversed(sets.items()))

    def _training_set(self, given: Any) -> Any:
        settings, ending, readings = self.settings, None, dict[str, str]()
        options = ReadOptions(**settings.read_options)
        if isinstance(source := self._called(given), str | os.PathLike):
            require_effect(source, options, settings.read_options if settings.eval_dataset is None else ())
            ending, (source, readings) = ending_of(source), read_like(source, settings.read_options, DataForm())
        readings |= dict.fromkeys(text_columns(source := with_marked_index(source)), "text")
        stated = {} if source is None else options.model_dump(mode="json", exclude_defaults=True)
        self._own_form = DataForm(settings.columns, settings.max_length, stated, ending, readings)
        if source is None:
            return None
        return self.prepared(as_dataset(source, settings, DataForm(), may_be_endless=self.arguments.max_steps > 0))

    @property
    def own_form(self) -> DataForm:
        _ = self.train_dataset  # Reading it shows its form.
        return self._own_form

    @property
    def form(self) -> DataForm:
        """How to read all but the training data."""
        return self._form_of_run or self.own_form

    def read_as(self, form: DataForm | None) -> None:
        """From now on, read data in the `form` of a saved run, or with None in that of the training data."""
        if form != self._form_of_run and isinstance(self.settings.eval_dataset, str | os.PathLike | Mapping):
            vars(self).pop("eval_dataset", None)
        self._form_of_run = form

    @property
    def max_length(self) -> int | None:
        return self.settings.max_length or self.form.max_length

    @cached_property
    def eval_dataset(self) -> Any:
        return self.eval_datasets(self.settings.eval_dataset)

    def eval_datasets(self, source: Any) -> Any:
        if isinstance(source, Mapping):
            return {name: self.dataset(each) for name, each in source.items()}
        return self.dataset(source)

    def dataset(self, source: Any) -> Any:
        source = self.read(source) if isinstance(source := self._called(source), str | os.PathLike) else source
        return None if source is None else self.prepared(as_dataset(source, self.settings, self.form))

    def read(self, path: str | os.PathLike[str]) -> Any:
        given, form = self.settings.read_options, self.form
        inherited = form.read_options.get("format") if ending_of(path) == form.ending else None
        options = ReadOptions(**{"format": inherited, **given})
        # A setting that the training file needed may have no bearing on a file of another format.
        stated = options.model_dump(mode="json", exclude_defaults=True)
        require_effect(path, options, [name for name in stated if stated[name] != form.read_options.get(name)])
        return read_like(path, given, form)[0]

    def _called(self, source: Any) -> Any:
        if not is_import_path(source):
            return source
        source = Builder(source, self.config.folder).imported(source)
        return source() if callable(source) else source

    def prepared(self, dataset: Any) -> Any:
        return dataset

    def for_model(self, dataset: Any, model: Any) -> Any:
        """The last step of preparing a data set, for whatever depends on the model that was loaded."""
        return dataset

    def each_for_model(self, data: Any, model: Any) -> Any:
        if isinstance(data, dict):
            return {name: self.for_model(each, model) for name, each in data.items()}
        return self.for_model(data, model)

    def known_sets(self) -> list[Any]:
        """The training sets, or without any the evaluation sets."""
        data = self.eval_dataset if self.train_dataset is None else self.train_dataset
        return [each for each in (data.values() if isinstance(data, dict) else [data]) if each is not None]

    def known_data(self) -> Any:
        """A data set that shows the rows' shape, if there is any."""
        return next(iter(self.known_sets()), None)

    # ---- The model ----

    @property
    def origin(self) -> str | None:
        """The model that the settings name, in a form that doesn't depend on the working folder."""
        if not isinstance(spec := self.settings.model, str):
            return None
        return os.path.abspath(spec) if os.path.isdir(spec) else spec.rpartition(":")[2]

    def random_part(self) -> str | None:
        """What has random weights in the model that was built last. A function of the user's may have loaded them."""
        if self.remake is None or self.untrained is None:
            return self.untrained
        draws = []
        for seed in (0, 1):
            with seeded(seed, torch.device("cpu")):
                draws.append(models.fingerprint(self.remake()))
        return None if draws[0] == draws[1] else self.untrained

    def model(self, checkpoint: Source, for_training: bool) -> nn.Module:
        spec = self.settings.model
        users_own = not isinstance(spec, str | None) or (is_import_path(spec) and "trainersmith." not in str(spec))
        if checkpoint is None and models.has_file(spec, models.ADAPTER_CONFIG):
            checkpoint, spec = spec, None
        adapter = Path(str(checkpoint)) if models.has_file(checkpoint, models.ADAPTER_CONFIG) else None
        base = None
        if adapter and not users_own and not self.settings.reset_model:
            base = models.adapter_base(adapter, required=self.config.model_is_default or spec is None)

        weights = None if adapter else checkpoint
        if adapter and base is not None:
            model: nn.Module = self.pretrained(base_as_it_was(adapter, base))
        elif weights and not users_own and (isinstance(weights, str) or models.has_file(weights, "config.json")):
            model = self.pretrained(weights, must_be_whole=not for_training)
        else:
            model = self._unadapted(spec)
            if weights:
                self.load_weights(model, weights)
                self.untrained = None
        return self._with_adapter(model, adapter, for_training)

    def pretrained(self, name: str | Path, fresh: bool = False, must_be_whole: bool = False) -> Any:
        name = os.path.abspath(name) if os.path.isdir(name) else name  # an adapter saves this path
        self._base = {"base_save_id": save_id_of(Path(name))}
        config = models.load_config(name, self.settings)
        new_head = self.configure(config) or bool({"num_labels", "id2label"} & self.settings.model_config.keys())
        cls = self.auto_class or models.saved_class(config)
        # Half precision is slow on most CPUs, and saves little in training. `bf16: true` gives mixed precision.
        keywords = {"dtype": torch.float32, **self.settings.model_kwargs, **models.hub_keywords(self.settings)}
        with models.loading(name, **models.hub_keywords(self.settings)):
            if fresh:
                own = {key: keywords[key] for key in ("dtype", "attn_implementation") if key in keywords}
                model = models.untrained(cls, config, self.settings.trust_remote_code, **own)
                self.untrained = type(model).__name__
            else:
                model, report = cls.from_pretrained(
                    name, config=config, ignore_mismatched_sizes=new_head, output_loading_info=True, **keywords
                )
                if new := sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]):
                    self.untrained = f"{type(model).__name__}.{new[0]}"
                if must_be_whole and report["missing_keys"]:
                    raise CheckpointError(
                        f"{name} lacks {sorted(report['missing_keys'])[:4]} of {type(model).__name__}. Was it trained "
                        f"for the task {self.config.task.name!r}?"
                    )
        return model

    def configure(self, config: PreTrainedConfig) -> bool:
        """Fit a pretrained model's config to the data, and say whether that takes a new head."""
        return False

    def model_config(self, config_class: Any) -> dict[str, Any]:
        """The settings of a model that is built from its class."""
        return self.settings.model_config

    def adapter_defaults(self, model: nn.Module) -> dict[str, Any]:
        return {}

    def load_weights(self, model: Any, checkpoint: Path | str) -> None:
        if isinstance(checkpoint, Path):
            load_weights(model, checkpoint)
        elif isinstance(model, PreTrainedModel):
            with models.loading(checkpoint, **models.hub_keywords(self.settings)):
                keywords = models.hub_keywords(self.settings)
                model.load_state_dict(
                    type(model).from_pretrained(checkpoint, config=model.config, **keywords).state_dict()
                )
        else:
            raise CheckpointError(f"There is no folder {checkpoint!r}, and a {type(model).__name__} isn't on the hub.")

    def _unadapted(self, spec: Any) -> Any:
        if spec is None:
            raise SettingError(f"The task {self.config.task.name!r} has no model of its own. Set `model`.")
        if isinstance(spec, str) and not is_import_path(spec):
            return self.pretrained(spec, fresh=self.settings.reset_model)
        model = self.builder.imported(spec) if isinstance(spec, str) else spec
        if isinstance(model, type) and issubclass(model, PreTrainedModel):
            config_class: Any = model.config_class
            require_known(self.settings.model_config, field_names(config_class), "`model_config`")
            model = model(config_class(**self.model_config(config_class)))
            self.untrained = type(model).__name__
        elif callable(model) and not isinstance(model, nn.Module):
            self.remake = partial(self.builder.call, model, self.settings.model_config)
            self.untrained = type(model := self.remake()).__name__
        elif hasattr(self._adapted, "unload"):
            self._adapted.unload()  # building the last trainer added LoRA layers to the user's instance
            self._adapted = None
        if not isinstance(model, nn.Module):
            raise ModelError(f"`model` is {model!r:.60}, but must be an nn.Module, a name or a folder.")
        return model

    def _with_adapter(self, model: nn.Module, saved: Path | None, for_training: bool) -> nn.Module:
        if saved:
            self.untrained = None  # An adapter holds any new head.
        if saved and hasattr(model, "peft_config"):
            load_weights(model, saved)
            return model
        if saved:
            self._adapted = models.with_saved_adapter(model, saved)
        elif self.settings.pet_method and for_training:
            self._adapted = models.with_adapter(model, self.settings, self.peft_task, self.adapter_defaults(model))
            if self.settings.pet_method != "lora":  # LoRA starts as no change at all.
                self.untrained, self.remake = f"the adapter for {self.settings.pet_method}", None
        else:
            return model
        adapted: nn.Module = self._adapted
        return adapted

    # ---- Its processor ----

    def processor(self, checkpoint: Source, model: Any) -> Any:
        settings = self.settings
        if settings.audio_processor is not None:
            return self.loaded(transformers.AutoFeatureExtractor, settings.audio_processor)
        if settings.image_processor is not None:
            return self.image_processor(settings.image_processor)
        return self.loaded(AutoTokenizer, settings.tokenizer)

    def image_processor(self, source: Any) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self.loaded(AutoImageProcessor, source, backend="pil")

    def tokenizer(self, checkpoint: Source, model: nn.Module) -> Any:
        return self.loaded(
            AutoTokenizer, self.processor_source("tokenizer", "tokenizer_config.json", checkpoint, model)
        )

    def processor_source(self, setting: str, file: str, checkpoint: Source, model: nn.Module) -> Any:
        """What `setting` names, or else the first place that the model came from and that has `file`."""
        if (given := getattr(self.settings, setting)) is not None:
            return given
        spec = None if self.config.model_is_default else self.settings.model
        for source in checkpoint, spec, getattr(getattr(model, "config", None), "name_or_path", None):
            on_hub = isinstance(source, str) and source and not os.path.isdir(source) and not is_import_path(source)
            if on_hub or models.has_file(source, file):
                return source
        raise SettingError(f"No {setting} was saved with this {type(model).__name__}. Set `{setting}`.")

    def loaded(self, auto_class: Any, source: Any, **keywords: Any) -> Any:
        if not isinstance(source, str | os.PathLike):
            return source
        if is_import_path(source):
            made = self.builder.imported(str(source))
            return made() if isinstance(made, type) or hasattr(made, "__code__") else made
        name = self.config.task.models.get(str(source), {}).get("model", source)
        with models.loading(name, **models.hub_keywords(self.settings)):
            return auto_class.from_pretrained(name, **models.hub_keywords(self.settings), **keywords)

    # ---- Prediction ----

    def is_path(self, input_data: Any) -> bool:
        return isinstance(input_data, str | os.PathLike)

    def rows(self, input_data: Any, trainer: Any) -> Any:
        """`input_data`, which is no path, as a data set."""
        if isinstance(input_data, list | tuple) and all(isinstance(each, int | float) for each in input_data):
            input_data = np.array(input_data)
        if isinstance(input_data, np.ndarray | torch.Tensor):
            return list(input_data[None] if self.is_one_example(input_data, trainer) else input_data)
        if isinstance(input_data, Image.Image):
            return [input_data]
        if isinstance(input_data, list | tuple):
            return list(input_data)
        return self.prepared(as_dataset(input_data, self.settings, self.form, has_targets=False))

    def is_one_example(self, array: Any, trainer: Any) -> bool:
        return bool(array.ndim <= 1)

    def predict(self, trainer: Any, rows: Any, **keywords: Any) -> dict[str, Any]:
        return {"predictions": self.outputs(trainer, rows, keywords)}

    def outputs(self, trainer: Any, rows: Any, keywords: Mapping[str, Any]) -> Any:
        require_known(keywords, ["ignore_keys"], f"`predict` in the task {self.config.task.name!r}")
        return trainer.predict(rows, **keywords).predictions
