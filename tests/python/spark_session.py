"""A real Spark on this machine, for the tests and the benchmarks."""

import os
import sys
from pathlib import Path

from pyspark.sql import SparkSession

import pennon.spark  # Before any connection is made, so that Java can be started beside one.


def start(scratch: Path, **settings: str) -> SparkSession:
    """Two cores, and three attempts at a task."""
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    os.environ["PYSPARK_PYTHON"] = sys.executable
    own = {
        "spark.executorEnv.PYTHONPATH": str(Path(pennon.__file__).parents[1]),
        "spark.local.dir": str(scratch),
        "spark.sql.warehouse.dir": str(scratch / "warehouse"),
        "spark.sql.shuffle.partitions": "2",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return SparkSession.builder.master("local[2,3]").config(map=own | settings).getOrCreate()
