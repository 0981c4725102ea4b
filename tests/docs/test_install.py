"""A new user's first minutes on GPUs. CI also runs this on the wheel, installed with no pins."""

import pytest
from harness import until
from training import MODEL, assert_trains, recovers

pytestmark = pytest.mark.gpu(needs=4)


def test_four_gpus_train_recover_and_are_shown(place):
    nb = place.kernel()
    assert "verified over nccl" in nb.ok("%hpc_ddp start --gpus 4").text
    assert nb.status()["off"] == []
    nb.ok(MODEL)
    assert_trains(nb)
    before = nb.each("weights()")
    assert "rank 2: AssertionError" in recovers(nb, "%%ddp\nassert rank != 2\nstep().item()")
    assert nb.each("weights()") == before
    assert_trains(nb)
    nb.send(
        "%%ddp\nx.zero_()\nwhile not x.item(): keep_gpu_busy(0.3); dist.all_reduce(x.fill_(os.path.exists('seen')))"
    )
    nb.wait(lambda result: any("All 4 GPUs active" in view["text/html"] for view in result.views("monitor")))
    until(lambda: len({rank["gpu"]["uuid"] for rank in place.status()["ranks"] if rank["gpu"]["utilization"]}) == 4)
    (place.folder / "seen").touch()
    assert nb.wait().status == "ok"
