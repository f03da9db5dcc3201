from tests.sim import __main__ as command
from tests.sim.fakes.world import World
from tests.sim.run import Outcome


def test_a_long_run_goes_on_where_it_stopped_and_remembers_failures(tmp_path, monkeypatch, capsys):
    ran = []

    def simulate(scenario, seed, **tracing):
        ran.append((scenario, seed))
        failure = "lost" if (scenario, seed) == ("queues", 5) else None
        return Outcome(scenario, seed, failure, World(seed).reached, 0, 0.5)

    monkeypatch.setattr(command, "simulate", simulate)
    arguments = ["--scenario=queues", "--scenario=groups", "--first=5", "--seeds=2"]
    arguments.append(f"--record={tmp_path / 'seeds'}")
    assert command.main([*arguments, "--seconds=0"]) == 1
    assert "in all: 0 of 1 seeds passed, 0.50 s of CPU each, 3 still" in capsys.readouterr().out
    assert command.main(arguments) == 1
    assert ran == [("queues", 5), ("groups", 5), ("queues", 6), ("groups", 6)]
    assert capsys.readouterr().out.splitlines() == [
        "queues: 1 of 2 seeds passed, 0.50 s of CPU each; failed: [5]",
        "groups: 2 of 2 seeds passed, 0.50 s of CPU each",
        "in all: 3 of 4 seeds passed, 0.50 s of CPU each",
    ]
