"""The seeds that have been run, kept in a file so that a long run can stop and go on."""

from collections import defaultdict

from msgspec import Struct, json


class Line(Struct, omit_defaults=True):
    scenario: str
    seed: int
    cpu_s: float
    failure: str | None = None
    brief: bool = False


class Record:
    """One JSON line a run. A seed counts once, by its last run. Brief runs count apart."""

    def __init__(self, path=None, brief=False):
        self._path = path
        self._lines = defaultdict(dict)
        if path is not None and path.exists():
            for line in json.Decoder(Line).decode_lines(path.read_bytes()):
                if line.brief == brief:
                    self._lines[line.scenario][line.seed] = line

    def has(self, scenario, seed):
        return seed in self._lines[scenario]

    def add(self, outcome):
        cpu_s = round(outcome.cpu_s, 3)
        line = Line(outcome.scenario, outcome.seed, cpu_s, outcome.failure, outcome.brief)
        self._lines[line.scenario][line.seed] = line
        if self._path is not None:
            with self._path.open("ab", buffering=0) as file:
                file.write(json.encode(line) + b"\n")

    def lines(self, scenarios, seeds):
        return [
            line for name in scenarios for line in self._lines[name].values() if line.seed in seeds
        ]

    def tally(self, title, scenarios, seeds):
        lines = self.lines(scenarios, seeds)
        failed = [line.seed for line in lines if line.failure]
        text = f"{title}: {len(lines) - len(failed)} of {len(lines)} seeds passed"
        if lines:
            text += f", {sum(line.cpu_s for line in lines) / len(lines):.2f} s of CPU each"
        if left := len(scenarios) * len(seeds) - len(lines):
            text += f", {left} still to run"
        return text + (f"; failed: {failed}" if failed and len(scenarios) == 1 else "")
