"""A small language model has the same loss curve with the built-in kernels as with eager PyTorch."""

import torch
from torch.nn import functional as F

from kernelproof.kernels import nn

VOCABULARY_SIZE, WIDTH, CONTEXT_LENGTH, TOKEN_COUNT, STEP_COUNT = 50, 16, 2, 16, 200


class LanguageModel(torch.nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        self.embedding = torch.nn.Embedding(VOCABULARY_SIZE, WIDTH // CONTEXT_LENGTH)
        self.blocks = torch.nn.ModuleList(nn.SwiGLU(WIDTH, 40) for _ in range(2))
        self.head = torch.nn.Linear(WIDTH, VOCABULARY_SIZE)
        self.loss = nn.LinearCrossEntropyLoss()

    def forward(self, contexts, target):
        x = self.embedding(contexts).flatten(1)
        for block in self.blocks:
            normed = F.rms_norm(x, (WIDTH,))
            x = x + (block(normed) if self.fused else block.w3(F.silu(block.w1(normed)) * block.w2(normed)))
        if self.fused:
            return self.loss(x, self.head.weight, target, self.head.bias)
        return F.cross_entropy(self.head(x), target)


def compute_loss_curve(fused, device):
    torch.manual_seed(0)
    model = LanguageModel(fused).to(device)
    # At 1e-2, training amplifies rounding until eager float32 is itself 0.7% from float64. Here it is 0.002%.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    successors, losses = torch.randperm(VOCABULARY_SIZE), []
    for contexts in torch.randint(VOCABULARY_SIZE, (STEP_COUNT, TOKEN_COUNT, CONTEXT_LENGTH)):
        target = successors[contexts[:, -1]]
        target[::7] = -100  # padding
        loss = model(contexts.to(device), target.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_loss_curves_agree(device):
    fused_losses, eager_losses = compute_loss_curve(True, device), compute_loss_curve(False, device)
    assert fused_losses[-20:].mean() < fused_losses[:5].mean() / 10
    torch.testing.assert_close(fused_losses, eager_losses, rtol=1e-3, atol=0)
