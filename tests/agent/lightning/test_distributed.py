"""Two gloo processes on loopback, launched as two nodes."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.agent.tiny import REGIME, RESUMES_WITHOUT_ITS_CALLBACK, small_agent
from tests.trainers import quiet_trainer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    script = ["-m", "tests.agent.lightning.two_processes", str(folder)]
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={rank}", *script], cwd=Path(__file__).parents[3])
        for rank in range(2)
    ]
    try:
        assert [node.wait(timeout=600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("run", ["fused", "plain", "pole"])
def test_processes_collect_their_own_experience_and_agree_on_all_they_learn(ranks, run):
    first, second = (rank[run] for rank in ranks)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.equal(first["sample"], second["sample"])


def test_processes_that_learn_from_one_table_agree(ranks):
    torch.testing.assert_close(ranks[0]["shop"], ranks[1]["shop"], rtol=0, atol=0)
    assert ranks[0]["shop"]["weights"]["_learner.policy.network.placement.last"].any()


def test_processes_share_the_epoch_and_the_replay(ranks):
    assert (ranks[1]["fused"]["env_steps"], ranks[1]["fused"]["capacity"]) == (4 * 80, 1_000)


@pytest.mark.parametrize("run", ["fused", "plain"])
def test_resuming_restores_every_process_exactly(ranks, run):
    for rank in ranks:
        torch.testing.assert_close(rank[f"{run}, resumed"], rank[run], rtol=0, atol=0)


def test_two_processes_learn_to_balance_the_pole(ranks):
    assert ranks[0]["pole"]["return"] > 130


@RESUMES_WITHOUT_ITS_CALLBACK
def test_a_run_goes_on_in_another_number_of_processes_with_a_warning(folder):
    agent = small_agent(REGIME)
    with pytest.warns(UserWarning, match="trained in 2 processes, and resumes in 1"):
        quiet_trainer(max_epochs=3).fit(agent, ckpt_path=folder / "fused" / "epoch=1.ckpt")
    assert agent.env_steps == 3 * 80
