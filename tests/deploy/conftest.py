import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.services import program

ROOT = Path(__file__).parents[2]


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def deploy(tmp_path_factory):
    """A copy of deploy/, with secrets."""
    folder = tmp_path_factory.mktemp("checkout") / "deploy"
    shutil.copytree(ROOT / "deploy", folder, ignore=shutil.ignore_patterns("secrets"))
    output_of(folder / "make-secrets.sh")
    return folder


@pytest.fixture(scope="session")
def compose(deploy):
    """The stack as Compose understands it. It refuses a file that is not valid."""
    command = program("docker-compose"), "-f", deploy / "compose.yaml", "config", "--format=json"
    return json.loads(output_of(*command))


@pytest.fixture(scope="session")
def manifests(deploy):
    return list(yaml.safe_load_all(output_of(program("kustomize"), "build", deploy)))
