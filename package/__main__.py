"""`python -m trainersmith` and `torchrun -m trainersmith`."""

from .tasks.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
