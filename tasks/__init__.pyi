from .reading import read_dataset as read_dataset
from .registry import register_task as register_task
from .trainer import TaskTrainer as TaskTrainer
