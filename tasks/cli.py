"""The command line. It imports torch only once a command needs it, so that help and mistakes answer at once."""

import io
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ..errors import NonFiniteError, SettingError, TrainersmithError
from .names import suggestion

USAGE = """\
usage: trainersmith train|finetune|evaluate|predict [config.yaml] [--key value ...]
       trainersmith evaluate|predict RUN --input_data PATH [--output FILE] [--key value ...]
       trainersmith tasks

commands:
  train      train a model, and print its metrics as JSON
  finetune   the same, starting from the weights in --finetune_checkpoint
  evaluate   print the metrics on --eval_dataset as JSON
  predict    print a JSON line for each row of --input_data
  tasks      print a JSON line for each task, with its models

evaluate and predict use the model that was trained in RUN, or in the config's output_dir.
A key of the config that the command uses may be given as --key value, which wins over the file. The usual ones:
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
  --eval_checkpoint [PATH]        other weights to evaluate
  --predict_checkpoint [PATH]     other weights to predict with
  --input_data TEXT|PATH ...      what to predict on; --batch_size and --max_new_tokens apply
  --output FILE                   write the input rows with their results to .csv, .xlsx or .parquet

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
    "predict": {**_CONVERSION, "predict_checkpoint": str | bool, "batch_size": int, "input_data": Any, "output": str},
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

    if command == "tasks" and words:
        raise SettingError(f"`tasks` takes no options, but got {words[0]!r}.")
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
        if checkpoint_option in options:
            raise SettingError(f"{path} and --{checkpoint_option} both name the weights. Give one of them.")
        path, options = None, {checkpoint_option: path} | options
    if command == "evaluate" and "input_data" in options:
        if "eval_dataset" in options:
            raise SettingError("--input_data and --eval_dataset both name the rows to evaluate. Give one of them.")
        options["eval_dataset"] = options.pop("input_data")
    run = str(options.get(checkpoint_option, options.get("output_dir", "")) if checkpoint_option else "")
    if not path and "task" not in options and os.path.isdir(run) and (task := task_of(Path(run))):
        options["task"] = task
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

    from .command_options import require_effect
    from .config_file import parse_yaml
    from .results import by_row
    from .trainer import TaskTrainer

    unneeded = {}
    if command == "predict":
        for name in [name for name in options if name in vars(GenerationConfig()) and name != "max_length"]:
            value = options.pop(name)
            arguments[name] = parse_yaml(value, f"--{name}") if isinstance(value, str) else value
        unneeded = {"eval_dataset": None, "eval_strategy": "no", "load_best_model_at_end": False}
    task_trainer = TaskTrainer._from_options(path, options | unneeded)
    require_effect(command, options, task_trainer._config.values)
    if command in ("evaluate", "predict"):
        _prepare_to_infer(task_trainer, options, arguments)
    result = getattr(task_trainer, command)(**arguments)
    if command == "predict":
        rows = list(by_row(result))
        results = [{"output": arguments["output"], "rows": len(rows)}] if "output" in arguments else rows
    elif command == "evaluate":
        results = [result]
    else:
        logs = task_trainer.trainer.state.log_history
        metrics = {key: value for entry in logs for key, value in entry.items() if key.startswith("eval_")}
        metrics = metrics or (task_trainer.evaluate() if "eval_dataset" in options else {})
        results = [{**metrics, **result.metrics, "global_step": result.global_step}]
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    return results


def _prepare_to_infer(task_trainer: Any, options: dict[str, Any], arguments: dict[str, Any]) -> None:
    from .data import names_a_file
    from .default_weights import other_origin
    from .files.formats import format_of
    from .recipes.language import TextRecipe

    recipe, inputs = task_trainer._recipe, arguments.get("input_data")
    source = task_trainer._weights_for(arguments.get("eval_checkpoint") or arguments.get("predict_checkpoint"))
    if source is not None:
        recipe.train_dataset = None  # The checkpoint knows its shape and classes.
    describes_itself = isinstance(source, Path) and (source / "config.json").is_file()
    if describes_itself and {"model", "model_name"} & options.keys() and (other := other_origin(source, recipe)):
        raise SettingError(f"{source} holds its own model, trained from {other!r}. Leave out --model_name.")
    # Several pictures are a list of rows, but several data files would be taken for rows too.
    files = [each for each in inputs if names_a_file(each)] if isinstance(inputs, list) else []
    if files and (isinstance(recipe, TextRecipe) or any(format_of(Path(each)) != "image" for each in files)):
        raise SettingError(f"--input_data takes one file or several texts, but {files[0]!r} is a file among others.")


def _jsonable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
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
