import torch
from accelerate import Accelerator
from torch import nn
from transformers import TrainerState

from trainersmith import StepTerm, Term
from trainersmith.core.objective.coupling import Coupling, Rerun
from trainersmith.core.objective.step import Step
from trainersmith.core.objective.terms import weighted_sum

import tiny
from objectives import Network, rows, whole


def test_a_hand_written_loop_gets_the_gradient_of_one_batch():
    model, step = Network(), Step([])
    for part in rows()[:5], rows()[5:]:
        step.add(whole(part), counts=True)

    def terms(batch):
        outputs = model(batch["x"])
        return {"spread": StepTerm(torch.std, outputs, weight=3.0), "size": Term(outputs.abs())}

    def plainly(model):
        outputs = model(whole(rows())["x"])
        return 3 * outputs.std() + outputs.abs().mean()

    expected = tiny.gradient_of(plainly, model)
    coupling = Coupling(step, Accelerator(cpu=True), seed=(0, 0), joins_processes=True)
    for batch in step.batches:
        coupling.begin_batch()
        weighed = coupling.weigh(terms(batch), batch, True, TrainerState(), Rerun(model, nn.Identity(), dict, terms))
        weighted_sum(weighed.shares, weighed.weights).backward()
    coupling.end_step()

    tiny.assert_same_gradient({name: p.grad for name, p in model.named_parameters()}, expected)
    torch.testing.assert_close(step.terms["spread"], model(whole(rows())["x"]).std())
