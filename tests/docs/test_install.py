"""A new user's first minutes on GPUs. CI also runs this on the wheel, installed with no pins."""

import re

import pytest
from harness import until
from training import MODEL, assert_trains

pytestmark = pytest.mark.gpu(needs=4)


def test_four_gpus_train_recover_and_are_shown(place):
    nb = place.kernel()
    nb.ok("%hpc_ddp start --gpus 4")
    assert [nb.status()[key] for key in ("state", "backend", "world_size", "off")] == ["ready", "nccl", 4, []]
    nb.ok(MODEL)
    assert_trains(nb)
    before = nb.each("weights()")
    assert "AssertionError" in nb.fails("%%ddp\nassert rank != 2\nstep().item()", kind="exception")
    assert not re.search(r"frame #|\.cpp:\d+\] (?!memory)|Exception in thread", nb.result.text)
    assert (nb.result.culprits, nb.status()["state"]) == ([2], "ready")
    assert nb.each("weights()") == before
    assert_trains(nb)
    nb.send(
        "%%ddp\nx.zero_()\nwhile not x.item(): keep_gpu_busy(0.3); dist.all_reduce(x.fill_(os.path.exists('seen')))"
    )

    def all_at_work():
        status = place.status()
        busy = {rank["gpu"]["uuid"] for rank in status["ranks"] if rank["active"] and rank["gpu"]["utilization"]}
        return len(busy) == 4 and status["level"] == "good" and status["verdict"]

    verdict = until(all_at_work)
    nb.wait(lambda result: any(verdict in view["text/html"] for view in result.views("monitor")))
    (place.folder / "seen").touch()
    assert nb.wait().status == "ok"
