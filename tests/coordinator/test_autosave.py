"""An end that the user didn't ask for costs one command, and no save is ever the cause of a loss."""

import json
import os
import subprocess

import pytest
from harness import lab, needs_fsdp2, until
from saved_training import ENDLESS, SET_UP, manifests, save, trail
from training import PATIENT_STOP, repeats_gloo, repeats_nccl

NOTEBOOK = {"JPY_SESSION_NAME": "train.ipynb"}
START = "%hpc_ddp start --cpu-ranks 2"
SMALL = """%%ddp
model = DDP(torch.nn.Linear(64, 64)); optimizer = torch.optim.Adam(model.parameters())
def train():
    optimizer.zero_grad(); model(torch.randn(2, 64)).sum().backward(); optimizer.step()
train()
"""
BIAS = "model.module.bias.tolist()"


def latest(place):
    return list(manifests(place).items())[-1]


@pytest.mark.both(needs=2)
@repeats_nccl
def test_after_an_idle_timeout_a_new_kernel_is_told_and_goes_on_bit_for_bit(place, backend):
    nb = place.kernel(**NOTEBOOK)
    nb.ok(f"{backend.start(3)} --env SECRET=hunter2")
    nb.ok(f"{SET_UP}\ntrain(3)")
    expected = nb.each("everything()")
    nb.ok(f"{SET_UP}\ntrain(1)")
    nb.ok("%hpc_ddp set --idle-timeout 1s")
    assert place.end_kind() == "idle"
    place.assert_nothing_left()
    folder, _ = latest(place)
    assert str(folder) in nb.fails("%%ddp\n1", kind="ended")
    assert not any(b"hunter2" in path.read_bytes() for path in folder.iterdir())
    nb.kill()

    assert "restore" not in place.kernel(JPY_SESSION_NAME="other.ipynb").result.text
    assert place.kernels[-1].fails("%hpc_ddp restore", kind="no_save")
    nb = place.kernel(**NOTEBOOK)
    for said in (nb.result.text, nb.fails("%%ddp\n1", kind="no_session")):
        assert str(folder) in said and "`%hpc_ddp restore`" in said
    nb.ok("%hpc_ddp restore")
    nb.ok("%%ddp\ntrain(2); assert __import__('os').environ['SECRET'] == 'hunter2'")
    assert nb.each("everything()") == expected
    nb.ok("%hpc_ddp stop")
    assert list(manifests(place)) == [folder]  # a typed stop saves nothing


def test_a_loop_is_saved_as_it_runs_and_at_the_time_limit(place):
    nb = place.kernel()
    nb.ok(f"{START} --autosave 1s --time 2h --end-margin 1h")
    assert 3500 < nb.status()["seconds_left"] <= 3600
    nb.ok(f"{SET_UP}\n{PATIENT_STOP}")
    nb.ok(ENDLESS.replace("%%ddp", "%%ddp --background"))
    seen = set()
    until(lambda: seen.update(manifests(place)) or len(seen) > 3)
    # All but a few seconds of the rest. A slow machine may have used those up meanwhile.
    until(lambda: nb.run(f"%hpc_ddp set --end-margin {3596 + nb.status()['seconds_left']}s").status == "ok")
    step = nb.run("%hpc_ddp wait").remarks["stopped_on_step"]["step"]
    assert place.end_kind() == "time_limit"
    place.assert_nothing_left()
    assert latest(place)[1]["step"] == step and len(manifests(place)) == 2
    nb.ok(START)
    for folder, manifest in manifests(place).items():
        nb.ok(f"%hpc_ddp restore {folder.name}")
        assert nb.each("step, weights()") == [[manifest["step"], trail(place.folder)[manifest["step"]]]] * 2


def test_ranks_save_by_themselves_when_the_coordinator_is_killed(place):
    nb = place.kernel()
    nb.ok(START)
    nb.ok(SET_UP)
    nb.ok(ENDLESS.replace("%%ddp", "%%ddp --background"))
    until(lambda: (place.folder / "trail.txt").exists() and len(trail(place.folder)) > 3)
    os.kill(place.records()[0]["process"]["pid"], 9)
    place.assert_nothing_left(90)
    nb.ok("%hpc_ddp restore")
    step = latest(place)[1]["step"]
    known = trail(place.folder)
    assert step >= max(known) and len(set(weights := nb.each("weights()"))) == 1
    assert weights[0] == known.get(step, weights[0]) != known[step - 1]


def test_run_all_refuses_while_a_cell_runs_and_saves_before_it_replaces_ranks(place):
    nb = place.kernel()
    nb.ok(START)
    nb.ok(SMALL)
    bias = nb.each(BIAS)
    nb.ok("%%ddp --before-end\nopen(f'ran{rank}', 'w').close()")
    nb.send("%%ddp\nimport os, time\nprint('begun')\nwhile not os.path.exists('enough'): time.sleep(0.05)")
    nb.wait(lambda result: "begun" in result.text)
    nb.restart()
    nb.fails(START, kind="busy")
    (place.folder / "enough").touch()
    until(lambda: place.status()["state"] == "ready")
    nb.ok(START)
    assert nb.each("'model' in globals()") == [False] * 2 and len(list(place.folder.glob("ran?"))) == 2
    nb.ok("%hpc_ddp restore")
    assert nb.each(BIAS) == bias


@needs_fsdp2
def test_state_that_is_known_to_be_wrong_displaces_nothing(place):
    nb = place.kernel()
    nb.ok(START)
    nb.ok("""%%ddp
from torch.distributed.fsdp import fully_shard
model = fully_shard(torch.nn.Linear(4, 4), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(steps, fails=False):
    for _ in range(steps):
        optimizer.zero_grad(); model(torch.randn(2, 4)).square().mean().backward()
        assert not (fails and rank)
        optimizer.step()
train(5); good = {name: each.clone() for name, each in model.state_dict().items()}""")
    nb.ok("%%ddp --before-end\nopen(f'ran{rank}', 'w').close()")
    save(nb, "good")
    remedies = {"%%ddp\nmodel.load_state_dict(good); train(1)": True, "%hpc_ddp restore good": True}
    for remedy, helps in (remedies | {"%%ddp\ntrain(1)": False}).items():
        nb.fails("%%ddp\ntrain(1, fails=True)")
        assert {"steps_differ", "state_in_doubt"} <= nb.result.remarks.keys()
        nb.fails("%hpc_ddp save good", kind="save_failed")
        nb.ok(remedy)
        assert bool(save(nb, "later")["doubt"]) != helps
        nb.ok("%hpc_ddp saves --delete later")
    nb.ok("%%ddp\nunsaved = True")
    nb.ok("%hpc_ddp set --idle-timeout 1s")
    assert place.end_kind() == "idle"
    assert latest(place)[1]["doubt"] and not list(place.folder.glob("ran?"))
    nb.ok("%hpc_ddp restore")
    assert nb.each("torch.equal(model.bias.to_local(), good['bias'].to_local())") == [True] * 2


@pytest.mark.repeats("gloo")
def test_a_stop_saves_if_the_before_end_cell_misses_a_rank(place):
    nb = place.kernel()
    nb.ok(START)
    nb.ok(SMALL)
    bias = nb.each(BIAS)
    nb.ok("%%ddp --before-end\nif rank == 0: torch.save(model.module.state_dict(), 'last.pt')")
    nb.fails("%%ddp\nif rank == 0: __import__('os').kill(__import__('os').getpid(), 9)\ntrain()", kind="died")
    nb.fails("%hpc_ddp stop")
    assert str(latest(place)[0]) in nb.result.text
    nb.ok("%hpc_ddp restore")
    assert nb.each(BIAS) == bias


@pytest.fixture
def small_disk(place):
    (disk := place.folder / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.repeats("gloo")
def test_on_a_full_disk_models_go_first_and_earlier_saves_stay(place, small_disk):
    nb = place.kernel()
    nb.ok(f"{START} --save-dir disk")
    notices = nb.ok(f"{SMALL}\ndata = torch.randn(10**6); train()").notices
    until(lambda: "save_may_not_fit" in notices + nb.ok("pass").notices)
    bias = nb.each(BIAS)
    assert [(each["name"], each["cause"]) for each in save(nb, "disk/mine")["left_out"]] == [("data", "no_space")]
    files = {path: path.read_bytes() for path in (small_disk / "mine").iterdir()}
    nb.ok("%%ddp\ntrain()")
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler"], capture_output=True)
    nb.fails("%hpc_ddp save disk/mine", kind="save_failed")
    nb.fails("%hpc_ddp restart --keep", kind="save_failed")
    assert nb.each(BIAS) != bias  # the ranks are still there
    nb.ok("%hpc_ddp set --idle-timeout 1s")
    assert place.end_kind() == "idle" and place.records()[0]["epilogue"]
    place.assert_nothing_left()
    assert {path: path.read_bytes() for path in small_disk.glob("*/*")} == files
    (small_disk / "filler").unlink()
    nb.ok("%hpc_ddp restore")
    assert nb.each(BIAS) == bias


@pytest.mark.repeats("gloo")
def test_a_quota_or_a_kill_in_the_middle_of_a_save_leaves_the_earlier_one(place):
    nb = place.kernel()
    nb.ok(START)
    nb.ok(SMALL)
    bias = nb.each(BIAS)
    save(nb, "mine")
    files = sorted((place.folder / "mine").iterdir())
    nb.ok("""%%ddp
import resource, signal
train(); data = torch.randn(10**6)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, -1))""")
    nb.fails("%hpc_ddp save mine", kind="save_failed")
    until(lambda: sorted((place.folder / "mine").iterdir()) == files)
    nb.ok("""%%ddp
class Kills:
    def __reduce__(self): __import__('os').kill(__import__('os').getpid(), 9)
kills = Kills()""")
    nb.fails("%hpc_ddp save mine", kind="save_failed")
    nb.ok("%hpc_ddp restart\n%hpc_ddp restore mine")
    assert nb.each(BIAS) == bias

    # What one survivor could save would lack the dead rank's own variables.
    nb.ok("%%ddp\ntrain()\nclass Kills:\n def __reduce__(self): __import__('os').abort()\nif rank: kills = Kills()")
    nb.fails("%hpc_ddp save mine", kind="save_failed")
    nb.ok("%hpc_ddp restart\n%hpc_ddp restore mine")
    assert nb.each(BIAS) == bias

    # A job that is killed after the first round has its models.
    nb.ok("%%ddp\ntrain(); data = [1]\nclass Kills:\n def __reduce__(self): __import__('os').abort()\nkills = Kills()")
    bias = nb.each(BIAS)
    nb.ok("%hpc_ddp set --idle-timeout 1s")
    assert place.end_kind() == "idle"
    assert "not_restored" in nb.ok("%hpc_ddp restore").remarks
    assert nb.each(BIAS) == bias


def test_a_damaged_newer_or_foreign_save_changes_nothing(place):
    nb = place.kernel()
    nb.ok(START)
    nb.ok(SMALL)
    save(nb, "mine")
    nb.ok("%%ddp\ntrain()")
    bias, folder = nb.each(BIAS), place.folder / "mine"
    data, manifest = max(folder.glob("*.safetensors"), key=lambda path: path.stat().st_size), folder / "manifest.json"
    newer = json.dumps(json.loads(manifest.read_text()) | {"format": 2}).encode()
    flipped = bytearray(data.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    contents = next(folder.glob("*-2.json"))
    for path, damage, kind in (
        (data, flipped, "damaged_save"),
        (data, flipped[:-1], "damaged_save"),
        (contents, contents.read_bytes().replace(b"model", b"modem"), "damaged_save"),
        (manifest, b"{", "damaged_save"),
        (manifest, newer, "other_version"),
    ):
        sound = path.read_bytes()
        path.write_bytes(damage)
        nb.fails("%hpc_ddp restore mine", kind=kind)
        nb.fails("__import__('hpc_session').load('mine')", kind=kind)
        path.write_bytes(sound)
    nb.fails("%hpc_ddp restore nothing", kind="no_save")
    nb.fails("%hpc_ddp save .", kind="file")
    nb.fails("%hpc_ddp saves --delete .", kind="no_save")
    if os.geteuid() == 0:
        os.chown(data, 1234, -1)
        nb.fails("%hpc_ddp restore mine", kind="untrusted")
    assert nb.each(BIAS) == bias
    nb.ok("%hpc_ddp restore mine --trust")
    assert nb.each(BIAS) != bias
    assert str(folder) in place.shell("saves")
    place.shell("saves", "--delete", "mine")
    assert not folder.exists()


@pytest.mark.cluster
@pytest.mark.both
@pytest.mark.parametrize(
    "end",
    [pytest.param("time_limit", marks=[repeats_gloo, repeats_nccl]), pytest.param("cancelled", marks=repeats_nccl)],
)
def test_a_job_without_checkpoint_code_goes_on_after_its_end_on_slurm(place, backend, end):
    nb = place.kernel("login")
    nb.ok(f"{backend.start_on_cluster} --gpus 2 --nodes 2 --time 90m")
    nb.ok(f"{SET_UP}\n{PATIENT_STOP}")
    nb.ok(ENDLESS.replace("%%ddp", "%%ddp --background"))
    until(lambda: (place.folder / "trail.txt").exists() and len(trail(place.folder)) > 3)
    job = nb.status()["job_id"]
    lab("scancel", job) if end == "cancelled" else lab("scontrol", "update", f"JobId={job}", "EndTime=now+200")
    step = nb.run("%hpc_ddp wait").remarks["stopped_on_step"]["step"]
    assert place.end_kind() == end
    place.assert_nothing_left()
    nb.ok("%hpc_ddp restore")
    assert nb.status()["job_id"] != job
    assert nb.each("step, weights()") == [[step, trail(place.folder)[step]]] * 2
    nb.ok("%%ddp\ntrain(1)")
    assert len(set(nb.each("weights()"))) == 1
