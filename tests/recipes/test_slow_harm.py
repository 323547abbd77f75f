"""The recipes for jobs whose first call looks healthy. Each test shows the harm and the cure."""

import math

import torch
from torch import nn

import amp_fx
from tests.support import BF16, FP32, matrix_dtypes


def test_a_pinn_stalls_in_16_bits_and_converges_when_it_is_finished_in_float32(recipe, options):
    options.update(inner="aot_eager", cost_model=False, check=True)
    net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    x = torch.linspace(0, 1, 64)[:, None]
    made = recipe(
        "A physics-informed network",
        net=net,
        x=x,
        u=lambda x: x * (1 - x) * net(x),
        source=lambda x: math.pi**2 * torch.sin(math.pi * x),
    )
    with amp_fx.collect(min_coverage=0.9):
        made["fast"](x)
    cured = made["loss"](x).item()
    for layer in net[::2]:
        layer.reset_parameters()
    for _ in range(2):
        made["fit"](made["fast"])
    assert cured < 3e-5 and made["loss"](x).item() > 10 * cured


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8))
        self.critic = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 1))
        self.log_std = nn.Parameter(torch.full((8,), -3.5))

    def forward(self, observations, actions):
        distance = (actions - self.actor(observations)) / self.log_std.exp()
        return (-distance.square() / 2 - self.log_std).sum(-1), self.critic(observations)


def test_ppo_ratios_are_off_before_any_update_unless_the_actor_is_float32(recipe, options):
    options.update(cost_model=False, check=True)
    agent, observations = Agent(), torch.randn(256, 32)
    with torch.no_grad():
        actions = agent.actor(observations) + agent.log_std.exp() * torch.randn(256, 8)
        rollout, _ = agent(observations, actions)
    lowered, _ = torch.compile(agent, backend="amp_fx")(observations, actions)
    assert (lowered - rollout).expm1().abs().max() > 0.1
    made = recipe(
        "PPO", agent=agent, observations=observations, actions=actions, rollout_log_prob=rollout
    )
    assert (made["ratio"] - 1).abs().max() < 1e-4
    assert matrix_dtypes(made["fast"], observations, actions)[:3] == [FP32, FP32, BF16]
