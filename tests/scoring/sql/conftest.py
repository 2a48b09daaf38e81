import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from helpers import require


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    require(shutil.which("java") or os.environ.get("JAVA_HOME"), "Java is absent, so Spark was not run")
    from pyspark.sql import SparkSession

    settings = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        # On so few rows, compiling a query takes far longer than running it.
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        "spark.sql.adaptive.enabled": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    session = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
    yield session
    session.stop()


@pytest.fixture(scope="module")
def postgres():
    """A server of its own, on a socket in a temporary folder, with a collation that is not bytewise."""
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
        call(
            "pg_ctl", "start", "--wait", "-o", f"-k {folder} -c listen_addresses= -c jit=off -c timezone=UTC"
        )
        try:
            with psycopg.connect(
                host=folder, user="tester", dbname="postgres", autocommit=True
            ) as connection:
                yield connection
        finally:
            call("pg_ctl", "stop", "--mode=immediate")
