"""The errors that trainersmith raises. Each message names the cause and the fix."""


class TrainersmithError(Exception):
    """Base of every error here. The command line prints these without a traceback."""


class DataError(TrainersmithError, ValueError):
    """A row, column, data set or file can't be used as it is."""


class ModelError(TrainersmithError, ValueError):
    """The model lacks something, or would not train as written."""


class LossError(TrainersmithError, ValueError):
    """A loss or reward returned something that can't be optimised."""


class SettingError(TrainersmithError, ValueError):
    """A setting is invalid, or can't be combined with another."""


class CheckpointError(TrainersmithError, ValueError):
    """A checkpoint or saved model is incomplete, or doesn't fit the model."""


class NonFiniteError(TrainersmithError, FloatingPointError):
    """Too many steps in a row gave NaN or infinity."""


class UnknownNameError(TrainersmithError, KeyError):
    """No task or model has this name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put quotes around the message
