import csv
import json

import pytest

from dibs.cli import main

HEADER = "submit_time,duration,gpus,queue\n"
CLUSTER = """
nodes: [{name: n, count: 2, resources: {nvidia.com/gpu: 2}}]
queues:
  - {name: a, spec: {deserved: {nvidia.com/gpu: 2}}}
  - {name: b, spec: {deserved: {nvidia.com/gpu: 2}}}
"""


class InProcessCli:
    """The real command line, in this process."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys
        monkeypatch.chdir(folder)

    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def dibs(self, *args, code=0):
        self._monkeypatch.setattr("sys.argv", ["dibs", *map(str, args)])
        status = main._run()
        self.out, self.err = self._capsys.readouterr()
        assert status == code, self.err
        return self.out

    def replay(self, trace, *args, cluster=CLUSTER, code=0):
        files = self.write("t.csv", trace), "--cluster", self.write("c.yaml", cluster)
        shown = self.dibs("replay", *files, "--format=json", "--attempts=a.csv", *args, code=code)
        return self.err if code else json.loads(shown)

    def attempts(self):
        with open(self.folder / "a.csv", newline="") as file:
            return list(csv.DictReader(file))

    def story(self):
        return (self.folder / "a.csv").read_text().splitlines()[1:]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    return InProcessCli(tmp_path, monkeypatch, capsys)
