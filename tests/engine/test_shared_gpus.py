"""--ranks-per-gpu, against torchrun with a GPU for each rank."""

import json
import subprocess

import pytest
from harness import until
from simulation import Simulation
from training import MODEL, assert_trains, recovers

from hpc_session.protocol.request import Request


def test_the_words_of_a_start_say_that_sharing_is_not_for_speed():
    def is_said(ranks):
        simulation = Simulation(1, 1, Request(ranks_per_gpu=ranks), cpus=2, versions={"NCCL": "2.30.0"}).register()
        return any("not for speed" in note for note in simulation.run(1).notes)

    assert (is_said(1), is_said(2)) == (False, True)


@pytest.mark.gpu
@pytest.mark.timeout(300)
def test_ranks_share_a_gpu_and_train_recover_and_export_as_others_do(place):
    nb = place.kernel()
    nb.ok("%hpc_ddp start --scheduler local --gpus 1 --ranks-per-gpu 2")
    assert nb.each("[rank, world_size, str(device), dist.get_backend()]") == [[n, 2, "cuda:0", "nccl"] for n in (0, 1)]
    nb.ok(MODEL)
    nb.ok("%%ddp\nimport json; json.dump(weights(), open(f'weights{rank}', 'w'))\n%hpc_ddp export shared.py")
    expected = nb.each("weights()")
    recovers(nb, "%%ddp\nassert rank != 1\nstep().item()", "exception")
    assert nb.result.culprits == [1]
    assert_trains(nb)
    until(lambda: all(rank["gpu"] for rank in nb.status()["ranks"]))
    status = nb.status()
    assert (status["unit"], len({rank["gpu"]["uuid"] for rank in status["ranks"]})) == ("rank", 1)
    nb.ok("%hpc_ddp check")
    assert not {"stranger", "stray"} & {finding["kind"] for finding in nb.status()["findings"]}
    nb.ok("%hpc_ddp stop")
    for path in place.folder.glob("weights*"):
        path.unlink()
    subprocess.run(["bash", "shared.sh"], cwd=place.folder, env=place.env, check=True, timeout=120)
    assert [json.loads((place.folder / f"weights{rank}").read_text()) for rank in (0, 1)] == expected


@pytest.mark.gpu(needs=3)  # two GPUs, and not two ranks on one
@pytest.mark.timeout(300)
@pytest.mark.repeats("nccl")
@pytest.mark.packages("lightning")
def test_a_framework_finds_each_ranks_gpu_and_its_part_of_the_data(place):
    nb = place.kernel()
    nb.ok("%hpc_ddp start --scheduler local --gpus 2 --ranks-per-gpu 2")
    nb.ok(
        """%%ddp
import lightning as L
seen = []
class Net(L.LightningModule):
    def __init__(self): super().__init__(); self.layer = torch.nn.Linear(1, 1)
    def training_step(self, x, _): seen.append([x.device.index, x.item()]); return self.layer(x).sum()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1)))""",
        280,
    )
    seen = nb.each("seen")
    assert [{index for index, _ in each} for each in seen] == [{0}, {1}, {0}, {1}]
    assert sorted(value for each in seen for _, value in each) == list(range(8))
