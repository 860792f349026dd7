"""Activation checkpointing as another library might write it."""

import torch


class WithoutContext(torch.autograd.Function):
    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x = inputs[0], inputs[1].detach().requires_grad_()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.function(ctx.x).backward(gradient)
        return None, ctx.x.grad
