"""What programs rely on. public_api.txt pins it, and tests/released holds what it must still include."""

import dataclasses
import inspect
from pathlib import Path

import pytest
from transformers import HfArgumentParser, Trainer
from trl import GRPOTrainer

import trainersmith
from trainersmith import errors, losses, models

from swaps import JOBS

PINNED = Path(__file__).with_name("public_api.txt")


def parameters(function):
    return list(inspect.signature(function).parameters.values())


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_a_constructor_takes_its_parents_arguments_and_adds_only_optional_keywords(job):
    parent = GRPOTrainer if job.is_grpo else Trainer
    ours, theirs = parameters(job.trainer_class), parameters(parent)

    assert issubclass(job.trainer_class, parent)
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]
    assert all(p.kind is p.KEYWORD_ONLY and p.default is None for p in ours[len(theirs) :])


@pytest.mark.parametrize("name", [name for name in trainersmith.__all__ if name.endswith(("Arguments", "Config"))])
def test_the_argument_parser_reads_our_settings(name):
    words = ["--output_dir", "out", "--max_skipped_steps", "3", "--run_checks", "false"]
    (args,) = HfArgumentParser(getattr(trainersmith, name)).parse_args_into_dataclasses(words)
    assert (args.max_skipped_steps, args.run_checks) == (3, False)


def describe(function, inherited=()):
    """The signature without annotations, and without what upstream decides."""
    own = [p.replace(annotation=p.empty) for p in parameters(function) if p.name not in {"self", *inherited}]
    return str(inspect.Signature(own))


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("trainersmith")


def lines_for(name, thing):
    if not inspect.isclass(thing):
        yield name + describe(thing)
        return
    upstream = next(base for base in thing.__mro__ if not is_ours(base))
    if issubclass(thing, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    elif dataclasses.is_dataclass(upstream):
        known = {field.name for field in dataclasses.fields(upstream)}
        yield name
        yield from (f"{name}.{f.name} = {f.default!r}" for f in dataclasses.fields(thing) if f.name not in known)
    else:
        inherited = [p.name for p in parameters(upstream)] if upstream in (Trainer, GRPOTrainer) else ()
        yield name + describe(thing.__init__, inherited)
    for member, value in inspect.getmembers(thing, is_ours):
        if not member.startswith("_") and inspect.isroutine(value) and not hasattr(upstream, member):
            yield f"{name}.{member}{describe(value)}"


def public_api():
    names = {
        module: getattr(module, "__all__", None) or dir(module) for module in (trainersmith, losses, models, errors)
    }
    things = {f"{module.__name__}.{name}": getattr(module, name) for module in names for name in names[module]}
    return [line for name, thing in sorted(things.items()) if is_ours(thing) for line in lines_for(name, thing)]


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
