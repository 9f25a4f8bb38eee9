"""The command line. It imports torch only once a command needs it, so that help and mistakes answer at once."""

import io
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ..errors import NonFiniteError, SettingError, TrainersmithError
from .names import suggestion

USAGE = """\
usage: trainersmith train|finetune|evaluate|predict [config.yaml] [--key value ...]
       trainersmith evaluate|predict RUN --input_data PATH [--key value ...]
       trainersmith tasks

commands:
  train      train a model, and print its metrics as JSON
  finetune   the same, starting from the weights in --finetune_checkpoint
  evaluate   print the metrics on --eval_dataset as JSON
  predict    print a JSON line for each row of --input_data
  tasks      print a JSON line for each task, with its models

Any key of the config may be given as --key value, which wins over the file. The usual ones:
  --task NAME                     see `trainersmith tasks`
  --model_name NAME               a preset's name, a hub id or a folder
  --train_dataset PATH            CSV, TSV, .xlsx, JSON, JSON Lines, text, Parquet, .npy or a folder of images
  --eval_dataset PATH             the same; --do_eval evaluates during training
  --output_dir PATH               for checkpoints, the final model and the plot of the losses
  --learning_rate 1e-4            and every other field of the trainer's arguments
  --columns.text NAME             a dot sets one key of a mapping
  --pet_method lora               or prompt_tuning, prefix_tuning, p_tuning
  --save_config                   write the YAML that repeats the run
  --resume_from_checkpoint [PATH] go on exactly where a run stopped; with no path, from the newest checkpoint
  --eval_checkpoint [PATH]        the weights to evaluate
  --predict_checkpoint [PATH]     the weights to predict with
  --input_data TEXT|PATH ...      what to predict on; --batch_size and --max_new_tokens apply

example:
  trainersmith train --task text_classification --train_dataset reviews.csv --output_dir run
  trainersmith predict run --input_data "A fine film"
"""

_CONVERSION: dict[str, Any] = {"auto_trans_ckpt": bool, "src_strategy": str, "transform_process_num": int}
# The options that are arguments of the method, with their types. All others are settings.
_METHOD_OPTIONS: dict[str, dict[str, Any]] = {
    "train": _CONVERSION,
    "finetune": _CONVERSION,
    "evaluate": {**_CONVERSION, "eval_checkpoint": str | bool},
    "predict": {**_CONVERSION, "predict_checkpoint": str | bool, "batch_size": int, "input_data": Any},
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit code is 2 for a mistake in what was asked, and 1 for a run that failed."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] == "help" or {"-h", "--help"} & set(words):
        print(USAGE, end="", file=sys.stdout if words else sys.stderr)
        return 0 if words else 2
    try:
        # `Trainer` prints its progress, and so may the user's own code.
        with redirect_stdout(sys.stderr):
            results = _run(words[0], words[1:])
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        for result in results if int(os.environ.get("RANK", 0)) == 0 else []:
            print(_as_text(json.dumps(_jsonable(result), ensure_ascii=False, default=str)), flush=True)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (TrainersmithError, OSError) as error:
        print(f"trainersmith: {_as_text(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, NonFiniteError) else 2
    except KeyboardInterrupt:
        return 130
    return 0


def parse_options(words: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The config's path and the options. A value stays text until its setting's type is known."""
    from .config_file import parse_yaml

    groups: dict[str, list[str]] = {"": []}
    key = ""
    for word in words:
        if match := re.fullmatch(r"--([A-Za-z_][\w.:-]*)(?:=(.*))?", word, re.DOTALL):
            key = match[1].replace("-", "_")
            groups[key] = groups.get(key, []) if key == "input_data" else []
            groups[key] += [] if match[2] is None else [match[2]]
        else:
            groups[key].append(word)
    paths = groups.pop("")
    if len(paths) > 1 or (paths and paths[0].startswith("-")):
        raise SettingError(f"{paths[-1]!r} is neither the config nor an option. Write options as --key value.")

    options: dict[str, Any] = {}
    for key, texts in groups.items():
        *parents, name = key.split(".")
        target = options
        for parent in parents:
            if not isinstance(target := target.setdefault(parent, {}), dict):
                raise SettingError(f"--{key} can't be combined with --{parent}.")
        is_yaml = key != "input_data" and (bool(parents) or any(text.startswith(("[", "{")) for text in texts))
        values = [
            parse_yaml(text, f"--{key}") if is_yaml and len(text) > 1 else _digit(text, is_yaml) for text in texts
        ]
        target[name] = True if not values else values[0] if len(values) == 1 else values
    return (paths[0] if paths else None), options


def _digit(text: str, is_yaml: bool) -> str | int:
    # Any other single character is itself: a delimiter such as `,` or `|` isn't valid YAML.
    return int(text) if is_yaml and text.isdecimal() else text


def _run(command: str, words: Sequence[str]) -> list[Any]:
    from .registry import find_task, known_tasks

    if command == "tasks":
        return [
            {"task": name, "description": task.description, "model_name": task.settings.get("model_name")}
            | {"models": list(task.models)}
            for name, task in known_tasks().items()
        ]
    if command not in _METHOD_OPTIONS:
        raise SettingError(f"There is no command {command!r}. {suggestion(command, [*_METHOD_OPTIONS, 'tasks'])}")

    from .config_file import read_config
    from .saved_task import task_of
    from .values import converted

    path, options = parse_options(words)
    checkpoint_option = {"evaluate": "eval_checkpoint", "predict": "predict_checkpoint"}.get(command, "")
    if path and checkpoint_option and os.path.isdir(path):
        path, options = None, {checkpoint_option: path} | options
    if command == "evaluate" and "input_data" in options:
        options["eval_dataset"] = options.pop("input_data")
    if not path and "task" not in options and os.path.isdir(run := str(options.get(checkpoint_option, ""))):
        options = task_of(Path(run)) | options
    in_file = read_config(Path(path)) if path else {}
    find_task(options.get("task") or in_file.get("task") or "general")
    kinds = _METHOD_OPTIONS[command]
    arguments = {name: converted(name, options.pop(name), kinds[name]) for name in kinds if name in options}
    if command == "predict" and arguments.get("input_data", True) is True:
        raise SettingError("There is nothing to predict on. Give --input_data a text or a path.")
    return _call(command, path, options, arguments)


def _call(command: str, path: str | None, options: dict[str, Any], arguments: dict[str, Any]) -> list[Any]:
    import torch.distributed
    from transformers import GenerationConfig

    from .config_file import parse_yaml
    from .trainer import TaskTrainer

    if command == "predict":
        for name in [name for name in options if name in vars(GenerationConfig()) and name != "max_length"]:
            value = options.pop(name)
            arguments[name] = parse_yaml(value, f"--{name}") if isinstance(value, str) else value
    if command in ("evaluate", "predict") and any(name.endswith("_checkpoint") for name in arguments):
        options["train_dataset"] = None  # the checkpoint knows its shape and classes
    if command == "predict":
        options |= {"eval_dataset": None, "eval_strategy": "no", "load_best_model_at_end": False}
    task_trainer = TaskTrainer._from_options(path, options)
    result = getattr(task_trainer, command)(**arguments)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    if command == "predict":
        return list(_by_row(result))
    if command == "evaluate":
        return [result]
    return [{**task_trainer._last_evaluation(), **result.metrics, "global_step": result.global_step}]


def _by_row(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`{"predictions": [...], "scores": [...]}` as rows of `{"prediction": ..., "score": ...}`."""
    columns = [zip(*values, strict=True) if isinstance(values, tuple) else values for values in result.values()]
    for row in zip(*columns, strict=True):
        yield {
            name if name == "shares" else name.removesuffix("s"): value for name, value in zip(result, row, strict=True)
        }


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _jsonable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN
    return value


def _as_text(text: str) -> str:
    """A terminal would act on the control characters in a user's text. The escapes are JSON's too."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
