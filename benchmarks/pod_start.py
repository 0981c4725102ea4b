"""How much longer a start takes in new pods than in the notebook's own. It needs the Kubernetes lab."""

import tempfile
from pathlib import Path
from statistics import median

import pods
from backend import Backend

from benchmarks.measure import head, row, seconds

RUNS = 5
PLACES = {
    "the notebook's own pod": "",
    "one new pod": "--scheduler kubernetes",
    "two new pods": "--scheduler kubernetes --nodes 2",
}


def main():
    if not pods.is_up():
        return print("Skipped: as root, run `tests/lab/k8s-lab up` first.")
    namespace, times = pods.Namespace(), {title: [] for title in PLACES}
    with tempfile.TemporaryDirectory() as top:
        place = pods.PodPlace(Path(top), namespace, Backend(None))
        try:
            kernel = place.kernel()
            for _ in range(RUNS):
                for title, options in PLACES.items():
                    times[title].append(seconds(kernel.ok, f"%hpc_ddp start --cpu-ranks 2 {options}"))
                    kernel.ok("%hpc_ddp stop")
                    place.assert_nothing_left()
        finally:
            place.close()
            namespace.close()
    head("2 ranks in", "seconds for `start`")
    for title, found in times.items():
        row(title, f"{median(found):.1f}")
