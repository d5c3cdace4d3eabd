"""Gives each test a branch of one seeded database."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def database(*command: str) -> Iterator[dict[str, str]]:
    # The expiry deletes it even if the tests are killed.
    made = json.loads(subprocess.check_output(["mayfly", "--json", "db", *command, "--expires", "1h", "--no-backups"]))
    try:
        yield made
    finally:
        subprocess.run(["mayfly", "db", "rm", "--yes", made["id"]], check=True)


@pytest.fixture(scope="session")
def seeded_database() -> Iterator[str]:
    with database("create", "--seed", str(Path(__file__).with_name("seed.sql"))) as seeded:
        yield seeded["id"]


@pytest.fixture
def database_url(seeded_database: str) -> Iterator[str]:
    with database("branch", seeded_database) as branch:
        yield branch["connection_url"]
