"""Trains distilgpt2 with accelerate and with Trainer. Every rank of a job of 2 runs this."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import eagermesh.torch  # noqa: F401
from eagermesh import monitoring

NAME, RATE = "distilbert/distilgpt2", 0.01
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

with pytest.raises(ValueError, match="backend eagermesh is not available"):
    Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="eagermesh")])
AcceleratorState._reset_state(reset_partial_state=True)

dist.init_process_group("eagermesh")
tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(["The cat sat down.", "A dog ran off."])["input_ids"])
data = [{"input_ids": row, "labels": row} for row in tokens]


def load():
    return AutoModelForCausalLM.from_pretrained(NAME, **NO_DROPOUT).train()


def sample(model):
    return torch.cat([parameter.detach().ravel()[:1000] for parameter in model.parameters()])


def alone():
    model = load()
    before = sample(model)
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return before, sample(model) - before


def with_accelerate(model):
    accelerator = Accelerator(cpu=True)
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=RATE), torch.utils.data.DataLoader(data)
    model, optimizer, [batch] = accelerator.prepare(model, optimizer, loader)
    accelerator.backward(model(**batch).loss)
    optimizer.step()


def with_trainer(model):
    options = {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments("out", use_cpu=True, max_steps=1, per_device_train_batch_size=1, **options)
    Trainer(model, arguments, train_dataset=data).train()


start, expected = alone()
counter = monitoring.CellReader("eagermesh_sent_bytes_total")
for train in (with_accelerate, with_trainer):
    model = load()
    train(model)
    # Each rank saw one text, so it can have the step for both only from the other's gradients.
    step = sample(model) - start
    scale = (step.norm() / expected.norm()).item()  # Trainer also counts each text's first token, which has no loss
    assert 0.75 < scale < 1.01
    torch.testing.assert_close(step / scale, expected, rtol=1e-2, atol=1e-3 * expected.abs().max().item())
    sent = sum(counter.delta(link=link, purpose="collectives") for link in ("shm", "tcp"))
    # DDP first broadcasts the weights, which rank 1 only receives. What that rank sent can only be gradients.
    assert sent >= sum(parameter.nbytes for parameter in model.parameters()) // 2, sent
    print("passed", train.__name__, flush=True)
dist.destroy_process_group()
