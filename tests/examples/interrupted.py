"""examples/train.py, with a warning signal that reaches only the last rank, after its fourth step."""

import signal

import train

train_step = train.Trainer.train_step


def step_then_signal(trainer, batch):
    loss = train_step(trainer, batch)
    if trainer.step == 4 and trainer.world.rank == trainer.world.size - 1:
        signal.raise_signal(signal.SIGUSR1)
    return loss


train.Trainer.train_step = step_then_signal
train.main()
