"""GPU identity and readings, through the real NVML bindings and a stand-in library."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys

import pytest
from fake_gpus import NO_PERMISSION
from harness import TESTS, until

from hpc_session.util.devices import Gpu, visible

START = "%hpc_ddp start --device cpu"
ENV = "__import__('os').environ"
INSTALLED = [Gpu(str(index), f"GPU-{index}{index}aa") for index in range(4)]


def loads(status):
    return [rank["gpu"]["utilization"] for rank in status["ranks"]]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("-1", []),
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0,7,1", [0]),
        ("0,0", []),
        ("NoDevFiles", []),
        ("1gpu2,2ampere", [1, 2]),
        ("0,GPU-11", [0]),
        ("GPU-33, GPU-00aa", [3, 0]),
        ("GPU-", []),
    ],
)
def test_visibility_is_read_as_cuda_reads_it(value, expected):
    env = {} if value is None else {"CUDA_VISIBLE_DEVICES": value}
    assert [gpu.uuid for gpu in visible(env, INSTALLED)] == [INSTALLED[index].uuid for index in expected]


def test_hip_picks_from_what_rocr_leaves():
    env = {"ROCR_VISIBLE_DEVICES": "3,1,2", "HIP_VISIBLE_DEVICES": "2,0"}
    assert [(gpu.token, gpu.uuid) for gpu in visible(env, INSTALLED, amd=True)] == [
        ("2", "GPU-22aa"),
        ("0", "GPU-33aa"),
    ]


@pytest.mark.parametrize("value", ["2,0", "{2},{0}", "GPU-2222,GPU-0000"], ids=["indices", "uuids", "prefixes"])
def test_a_node_lists_the_gpus_that_are_visible(place, gpus, value):
    gpus.set(0, 0, 0)
    found = listed(place, CUDA_VISIBLE_DEVICES=value.format(*map(gpus.uuid, range(3))))
    assert [gpu["uuid"] for gpu in found] == [gpus.uuid(2), gpus.uuid(0)]


def test_a_one_task_job_gets_a_rank_for_each_gpu_and_each_shows_its_own(place, gpus):
    gpus.set(10, 20, 30)
    job = "SLURM_JOB_ID=1 SLURM_NTASKS=1 SLURM_NTASKS_PER_NODE=2 SLURM_GPUS=rtx_3090:2 SLURM_JOB_GPUS=2,3"
    nb = place.kernel(**dict(pair.split("=") for pair in job.split()), CUDA_VISIBLE_DEVICES="2,0")
    nb.ok(START)
    names = ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "CUDA_VISIBLE_DEVICES"]
    assert nb.each(f"[{ENV}[name] for name in {names}]") == [["0", "0", "2", "2,0"], ["1", "1", "2", "2,0"]]
    first = until(lambda: loads(status := nb.status()) == [30, 10] and status)["ranks"][0]["gpu"]
    assert (first["uuid"], first["memory_used"], first["power_watts"]) == (gpus.uuid(2), 102 << 20, 70)


def test_a_pod_with_stray_variables_gets_a_rank_for_each_gpu_and_a_truthful_monitor(place, gpus):
    gpus.set(*[90] * 4)
    stray = {"KUBERNETES_PORT": "tcp://127.0.0.1:443", "RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.9"}
    nb = place.kernel(**stray, PMI_RANK="0", PYTORCH_VERSION="2", LOCAL_RANK="0", TORCH_NCCL_ASYNC_ERROR_HANDLING="1")
    nb.ok("import torch; torch.cuda.is_available()")
    nb.ok(f"{START} --gpus 4")
    assert nb.status()["scheduler"] == "local"
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "PMI_RANK", "TORCH_NCCL_ASYNC_ERROR_HANDLING"]
    expected = [[str(rank), str(rank), "4", "127.0.0.1", None, "0"] for rank in range(4)]
    assert nb.each(f"[{ENV}.get(name) for name in {names}]") == expected

    def active_become(*numbers):
        def active(status):
            return tuple(rank["rank"] for rank in status["ranks"] if rank["active"]) == numbers and status

        return until(lambda: active(nb.status()), what=nb.status)

    active_become(0, 1, 2, 3)
    nb.send("""%%ddp
if rank == 3: __import__('ctypes').PyDLL(None).system(b'touch held; until [ -e done ]; do sleep 0.1; done')""")
    until((place.folder / "held").exists)
    gpus.set(90, 0, 90, 77)  # the last is that of the rank that holds the GIL
    nb.wait(lambda result: any("77%" in view["text/html"] for view in result.views("monitor")))
    (place.folder / "done").touch()
    nb.wait()
    assert active_become(0, 2, 3)["level"] == "neutral"

    def findings_become(expected):
        return until(
            lambda: {each["kind"]: each["ranks"] for each in nb.status()["findings"]} == expected, what=nb.status
        )

    pids = [rank["pid"] for rank in nb.status()["ranks"]]
    gpus.set({"pids": pids[:2], "load": -3, "watts": -3}, {"pids": [1]}, {"used": 81000}, -15)
    findings_become({"stray": [1], "stranger": [1], "memory": [2], "lost": [3]})
    unknown = nb.status()["ranks"][0]["gpu"]
    assert (unknown["utilization"], unknown["power_watts"], unknown["memory_used"]) == (None, None, 100 << 20)
    assert "unavailable" in place.shell("status")

    gpus.set(0, 100, 100, 100)
    nb.ok("%%ddp --background\nif rank == 0: __import__('time').sleep(600)\ndist.barrier()")
    until(lambda: [rank["activity"] for rank in nb.status()["ranks"]] == ["running", *["waiting"] * 3])
    until(lambda: loads(nb.status()) == [0, 100, 100, 100])
    assert not any(rank["active"] for rank in nb.status()["ranks"][1:])


def test_free_gpus_are_taken_first_and_check_follows_each_load(place, gpus):
    busy = {"load": 99, "pids": [1]}
    gpus.set(busy, 0, 0)
    nb = place.kernel()
    nb.ok(f"{START} --gpus 2")
    assert nb.each(f"{ENV}['CUDA_VISIBLE_DEVICES']") == ["1,2"] * 2  # libraries read them as numbers
    # Each load lasts until the check has looked at it. Only rank 0's reading rises.
    nb.ok("""%%ddp
import os, time
from hpc_session.engine.shell import measure
def load(group, _, real=measure.load):
    open(f'loading{rank}', 'w')
    while not os.path.exists(f'seen{rank}'): time.sleep(0.05)
    return real(group, 0.05)
measure.load = load""")
    nb.ok("""import os
from hpc_session.client.commands import check
class Watching(check.Link):
    def snapshot(self):
        if (snapshot := super().snapshot()).ranks[0].load == 95: open('seen0', 'w')
        if os.path.exists('loading1'): open('seen1', 'w')
        return snapshot
check.Link = Watching""")
    until(lambda: loads(nb.status()) == [0, 0])
    nb.send("%hpc_ddp check")
    until((place.folder / "loading0").exists)
    gpus.set(busy, 95, 0)
    result = nb.wait()
    assert (result.kind, re.findall(r"ranks? \d", result.error)) == ("devices", ["rank 1"])
    assert re.search(r"rank 0 .*0% -> 95%", result.text)


@pytest.mark.repeats("gloo")
def test_one_mig_slice_works_and_several_are_explained(place, gpus):
    gpus.set({"uuid": "MIG-1111", "load": -3, "used": 500}, {"uuid": "MIG-2222", "load": -3})
    nb = place.kernel(CUDA_VISIBLE_DEVICES="MIG-1111,MIG-2222")
    assert "MIG" in nb.fails("%hpc_ddp start", kind="start_failed")
    nb.ok(f"{START} --gpus 1")
    until(lambda: nb.status()["ranks"][0]["gpu"]["memory_used"] == 500 << 20)
    assert loads(nb.status()) == [None]


def test_a_torch_without_cuda_is_refused_rather_than_used_on_the_cpu(place, gpus):
    if "+cpu" not in importlib.metadata.version("torch"):
        pytest.skip("this torch may have CUDA")
    gpus.set(0, 0)
    assert "--device cpu" in place.kernel().fails("%hpc_ddp start --gpus 2", kind="start_failed")


def test_amd_readings_come_from_amdsmi(place):
    nb = place.kernel(PYTHONPATH=str(TESTS / "lab" / "amd"), ROCR_VISIBLE_DEVICES="2,0,1", LD_LIBRARY_PATH="")
    nb.ok(f"{START} --gpus 2")
    until(lambda: loads(nb.status()) == [30, 10])
    gpu = nb.status()["ranks"][0]["gpu"]
    assert (gpu["memory_used"], gpu["power_watts"], gpu["name"]) == (512 << 20, 90, "Stand-in MI250")
    assert nb.each(f"{ENV}['HIP_VISIBLE_DEVICES']") == ["0,1"] * 2


def test_apptainer_gets_the_image_and_mounts_and_another_python_version_is_named(place):
    tools = place.folder / "bin"
    tools.mkdir()
    (tools / "apptainer").write_text(
        f'#!/bin/bash\nprintf "%s\\n" "$@" >{place.folder}/argv\n'
        'while [ "$1" != "$PWD/my image.sif" ]; do shift; done\n'
        f'shift; PYTHONPATH={tools} exec "$@"\n'
    )
    (tools / "apptainer").chmod(0o755)
    (tools / "sitecustomize.py").write_text("import sys; sys.version = '3.99.0 ' + sys.version.partition(' ')[2]")
    nb = place.kernel(PATH=f"{tools}:{place.env['PATH']}", CUDA_VISIBLE_DEVICES="0")
    (image := place.folder / "my image.sif").touch()
    assert "3.99" in nb.ok(f"{START} --container 'my image.sif' --mount /data:/in").text
    argv = (place.folder / "argv").read_text().splitlines()
    assert argv[:8] == ["exec", "--nv", "--bind", str(place.folder), "--bind", "/data:/in", str(image), "python3"]


def listed(place, **env):
    argv = [sys.executable, "-m", "hpc_session.node.gpus"]
    return json.loads(subprocess.run(argv, env=place.env | env, capture_output=True, check=True, timeout=60).stdout)


def test_gpus_of_other_jobs_have_no_number(place, gpus):
    gpus.set(NO_PERMISSION, NO_PERMISSION, 0, 0)
    assert [gpu["uuid"] for gpu in listed(place, CUDA_VISIBLE_DEVICES="1,0")] == [gpus.uuid(3), gpus.uuid(2)]


def test_the_mps_server_and_the_hosts_cached_pages_dont_make_a_gpu_busy(place, gpus):
    server = shutil.copy(shutil.which("cat"), place.folder / "nvidia-cuda-mps-server")
    with subprocess.Popen([server], stdin=subprocess.PIPE) as mps:
        gpus.set({"pids": [mps.pid]}, {"used": 9000, "numa_node": 1}, {"used": 9000}, {"used": 900}, {"pids": [1]})
        assert [gpu.get("busy", False) for gpu in listed(place)] == [False, False, True, False, True]


def test_an_old_pynvml_package_hides_no_gpu(place, gpus):
    """It takes the place of nvidia-ml-py's module, lacks newer names, and answers in bytes."""
    (place.folder / "sitecustomize.py").write_text("""import pynvml
pynvml.nvmlDeviceGetUUID = lambda handle, get=pynvml.nvmlDeviceGetUUID: get(handle).encode()
del pynvml.nvmlMemory_v2, pynvml.nvmlDeviceGetNumaNodeId""")
    gpus.set({"used": 9000}, 0)
    found = listed(place, PYTHONPATH=str(place.folder))
    assert [(gpu["uuid"], gpu.get("busy", False)) for gpu in found] == [(gpus.uuid(0), True), (gpus.uuid(1), False)]


def test_no_driver_and_no_variable_means_no_gpu(place):
    assert listed(place, CUDA_VISIBLE_DEVICES="") == []
