"""What the three workflows compute, and how they keep in step with the test: by files in their folder."""

import os
import time
from pathlib import Path


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.05)


def square(number, folder):
    Path(folder, f"started.{os.environ['JOB_ID']}").touch()
    wait_for(Path(folder, "finish"))
    return number * number
