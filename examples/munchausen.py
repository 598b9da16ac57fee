"""Munchausen targets (Vieillard et al. 2020), by overriding `compute_loss`."""

import torch
from pytorch_lightning import Trainer

from fox_agent import C51


class Munchausen(C51):
    """Adds the scaled log-probability of each action to its reward, and bootstraps softly."""

    alpha, temperature = 0.9, 0.03  # in the head's units, so they suit rewards of any size

    def compute_loss(self, batch):
        head, discount = self.head, batch.discount.view(-1, 1, 1)
        with torch.no_grad():
            now, following = self(batch.obs, target=True), self(batch.next_obs, target=True)
            log_policy, next_log_policy = (
                (head.values(outputs) / self.temperature).log_softmax(-1).unsqueeze(-1)
                for outputs in (now, following)
            )
            bonus = (self.temperature * head.select(log_policy, batch.action)).clamp(min=-1)
            entropy = -(next_log_policy.exp() * next_log_policy).sum(2)
            reward = batch.reward.view(-1, 1, 1) + self.alpha * bonus
            reward = reward + discount * self.temperature * entropy
            mixture = (next_log_policy + following.log_softmax(-1)).logsumexp(2)
        return head.loss(head.select(self(batch.obs), batch.action), mixture, reward, discount)


def main(epochs=15, path="munchausen.ckpt", **settings):
    agent = Munchausen("CartPole-v1", seed=0, n_steps=1, **settings)
    Trainer(max_epochs=epochs, accelerator="cpu").fit(agent)
    agent.save(path)
    return agent, Munchausen.load_from_checkpoint(path)


if __name__ == "__main__":
    print("Mean return of the reloaded agent:", main()[1].evaluate().mean())
