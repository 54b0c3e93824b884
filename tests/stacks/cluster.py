"""Starts a cluster with no tracing, and then runs each scenario as a traced driver, in a folder of its name."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.stacks import require_offline

require_offline()
ADDRESS = "127.0.0.1:6390"
options = ["--head", "--block", "--port=6390", "--node-ip-address=127.0.0.1", "--num-cpus=4", "--num-gpus=0"]
options += ['--resources={"TPU":0}', "--object-store-memory=200000000", "--include-dashboard=false"]
head = subprocess.Popen([Path(sys.executable).with_name("ray"), "start", *options, "--disable-usage-stats"])
while not Path.home().joinpath("ray/ray_current_cluster").exists():
    assert head.poll() is None
    time.sleep(0.2)

for scenario in sys.argv[1:]:
    Path(scenario).mkdir()
    settings = {"OTEL_TRAIN": "1", "OTEL_EXPORTER_OTLP_HEADERS": "authorization=swordfish"}
    with open(f"{scenario}/log.txt", "w") as log:
        driver = [sys.executable, "-m", "tests.stacks.on_ray", ADDRESS, scenario]
        subprocess.run(driver, cwd=scenario, env=os.environ | settings, stdout=log, stderr=log)
