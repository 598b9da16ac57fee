from pathlib import Path

from fox_agent.experiment.store.folder import RunFolder
from tests.cli.checkpoints import same, weights


def test_a_run_is_repeated_from_its_own_config_and_evaluated_again(fox, cartpole):
    first = fox("evaluate run --json").json
    again = fox("train --config run/config.yaml --json").json
    assert Path(again["folder"]).parent == Path("runs")
    assert again["seeds"] == first["seeds"]
    assert same(weights("run"), weights(again["folder"]))

    other = fox("evaluate run --episodes 5 --seed 1 --json").json
    assert len(other["seeds"][0]["returns"]) == 5
    assert Path(other["folder"]).parent == Path("run/evaluations")
    assert "other spaces" in fox("evaluate run Acrobot-v1").error
    assert "needs a run on prices" in fox("predict run latest.csv").error


def test_a_run_is_replaced_only_when_asked_and_users_files_stay(fox, cartpole):
    Path("run/notes.txt").write_text("mine")
    before = weights("run")
    assert "already holds a run" in fox(cartpole, "--seed 1").error
    assert "ontinuous" in fox("train Pendulum-v1 --out run --overwrite").error
    assert same(before, weights("run"))
    assert fox(cartpole, "--seed 1 --overwrite").status == 0
    assert [path.name for path in Path("run").glob("seed-*")] == ["seed-1"]
    assert Path("run/notes.txt").read_text() == "mine"


def test_a_folder_that_is_not_a_run_is_never_overwritten(fox):
    Path("config.yaml").write_text("mine: true")
    assert "is not a run" in fox("train --demo --out . --overwrite").error
    assert Path("config.yaml").read_text() == "mine: true"


def test_resuming_keeps_the_settings_and_may_add_to_the_budget(fox, cartpole):
    assert "started with gamma" in fox("train --resume run --gamma 0.5").error
    assert "not fewer" in fox("train --resume run --epochs 1").error
    with RunFolder.open(Path("run")).locked():
        assert "another fox-agent" in fox("train --resume run").error
    before = weights("run")
    assert fox(cartpole, "--resume").status == 0
    assert same(before, weights("run"))
    assert fox("train --resume run --epochs 3 --seeds 2").status == 0
    run = RunFolder.open(Path("run"))
    curves = [[point["steps"] for point in run.training(job)["curve"]] for job in run.jobs]
    assert curves == [[160, 320, 480]] * 2


def test_a_budget_too_small_to_learn_in_is_pointed_out(fox, tiny):
    outcome = fox("train CartPole-v1 --steps 64 --episodes 1 --eval-episodes 0 --quiet", tiny)
    assert "will learn nothing in 64 steps" in outcome.err


def test_a_path_inside_or_above_a_run_is_pointed_to_the_run(fox, cartpole):
    for path in (".", "run/seed-0", "run/seed-0/best.ckpt"):
        assert "Did you mean run?" in fox("evaluate", path).error
