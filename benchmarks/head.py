"""The compiled head beside the eager one and whole logits: a focal loss with an entropy bonus, forward and backward."""

from dataclasses import replace

import torch
from harness import isolated, parser, report, timed

from trainersmith.core.fast.deferred.head import EagerKernels, LinearHead, plain_statistics
from trainersmith.core.fast.fused.compiled_head import CompiledKernels

WIDTH, VOCABULARY = 1024, 151_936  # Qwen3-0.6B's
PASSES = 3


def measure(name, positions, dtype, device):
    hidden = torch.randn(positions, WIDTH, dtype=dtype, device=device).requires_grad_()
    weight = torch.empty(VOCABULARY, WIDTH, dtype=dtype, device=device).normal_(std=0.02).requires_grad_()
    labels = torch.randint(VOCABULARY, [positions], device=device)
    head = LinearHead(weight, None, dtype, kernels=CompiledKernels if name == "Compiled" else EagerKernels)

    def run(passes):
        for _ in range(passes):
            if name == "Whole logits":
                values = plain_statistics(head(hidden), labels, ["entropy"])
            else:
                values = head.statistics(hidden, labels, ["entropy"])
            focal = -((1 - values["log_probs"].exp()) ** 2) * values["log_probs"]
            torch.autograd.grad((focal - 0.01 * values["entropy"]).mean(), [hidden, weight])

    first = timed(lambda: run(1), device)
    return replace(timed(lambda: run(PASSES), device), warm_up_seconds=first.seconds)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--positions", type=int, help="2,048 on a CPU and 8,192 on a GPU by default")
    arguments.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    options = arguments.parse_args()
    positions = options.positions or (8192 if options.device == "cuda" else 2048)
    job = positions, getattr(torch, options.dtype), options.device
    report(
        f"{positions:,} positions of width {WIDTH:,} onto {VOCABULARY:,} tokens in {options.dtype}, {PASSES} passes",
        {name: isolated(measure, name, *job) for name in ("Compiled", "Eager", "Whole logits")},
    )
