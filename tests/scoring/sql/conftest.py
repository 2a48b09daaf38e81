import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from helpers import require


@pytest.fixture(scope="session")
def postgres_folder():
    """Starts a server on a socket in a temporary folder, with a collation that is not bytewise."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)  # noqa: PTH207
    require(found, "PostgreSQL is not installed, so the Postgres query was not run")
    # The server refuses to run as root.
    user = {"user": "nobody"} if hasattr(os, "geteuid") and os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, "nobody")

        def call(program, *words):
            line = [Path(found).resolve().with_name(program), "-D", f"{folder}/data", *words]
            subprocess.run(line, check=True, stdout=subprocess.DEVNULL, cwd=folder, **user)

        icu = ("--locale-provider=icu", "--icu-locale=en", "--locale=C", "--encoding=UTF8")
        call("initdb", "--auth=trust", "--username=tester", "--no-sync", *icu)
        options = f"-k {folder} -c listen_addresses= -c jit=off -c fsync=off -c timezone=UTC"
        call("pg_ctl", "start", "--wait", "-o", options)
        try:
            yield folder
        finally:
            call("pg_ctl", "stop", "--mode=immediate")


@pytest.fixture(scope="module")
def postgres(postgres_folder):
    with psycopg.connect(host=postgres_folder, user="tester", dbname="postgres", autocommit=True) as client:
        yield client
