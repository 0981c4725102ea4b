"""The pure function from agents' reports to ranks, and the choice of network."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpc_session.coordinator.core.membership import layout
from hpc_session.errors import HpcSessionError
from hpc_session.protocol.agent_link import Interface, NodeReport
from hpc_session.protocol.request import Request
from hpc_session.schedulers import job_variables, placement
from hpc_session.transport import addresses
from hpc_session.util.devices import Gpu


def node(host, gpus, **more):
    return NodeReport(host=host, gpus=[Gpu(str(n), f"GPU-{host}-{n}") for n in range(gpus)], **more)


def sizes(counts, **request):
    placements = placement.assign([node(f"n{n}", gpus) for n, gpus in enumerate(counts)], Request(**request))
    return [place.size for place in placements]


@given(st.lists(st.integers(0, 8), min_size=1, max_size=20).filter(any), st.randoms(), st.data())
def test_one_rank_for_each_gpu_contiguous_by_node_whatever_the_arrival_order(counts, shuffler, data):
    reports = [node(f"gpu{index}", gpus) for index, gpus in enumerate(counts)]
    request = Request(gpus=data.draw(st.none() | st.integers(1, sum(counts))))
    placements = placement.assign(reports, request)
    assert [rank for place in placements for rank in place.ranks] == list(range(request.gpus or sum(counts)))
    assert len({gpu.uuid for place in placements for gpu in place.gpus}) == (request.gpus or sum(counts))
    assert all(set(place.gpus) <= set(place.node.gpus) and len(place.gpus) == place.size for place in placements)
    assert [place.node for place in placements] == [report for report in reports if report.gpus][: len(placements)]
    assert placement.assign(shuffler.sample(reports, len(reports)), request) == placements


def test_4608_nodes_of_six():
    reports = [node(f"h{index}", 6) for index in range(4608)]
    random.Random(0).shuffle(reports)
    last = placement.assign(reports, Request())[-1]
    assert (last.node.host, last.node_rank, last.ranks) == ("h4607", 4607, range(27642, 27648))


def test_shapes():
    assert sizes([4, 2], gpus=6) == [4, 2]
    assert sizes([4, 4], gpus=5, nodes=2) == [3, 2]
    assert sizes([1, 4], gpus=5, nodes=2) == [1, 4]
    assert sizes([1, 4, 4], gpus=4, nodes=2, gpus_per_node=2) == [2, 2]
    assert sizes([0, 0], cpu_ranks=5, nodes=2) == [3, 2]
    with pytest.raises(HpcSessionError) as uneven:
        sizes([1, 4], gpus=4, nodes=2, gpus_per_node=2)
    with pytest.raises(HpcSessionError) as crowded:
        sizes([0], cpu_ranks=1000)
    assert (uneven.value.kind, crowded.value.kind) == ("devices", "limit")


def test_two_agents_on_one_gpu_are_refused():
    with pytest.raises(HpcSessionError, match="GPU-a-0") as refused:
        placement.assign([node("a", 1), node("a", 1, alias="b")], Request())
    assert refused.value.kind == "devices"


def test_exactly_one_global_rank_0_whatever_each_node_inherited():
    placements = placement.assign([node("a", 2), node("b", 1)], Request())
    inherited = {"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "RANK": "0", "PMIX_RANK": "0", "NCCL_DEBUG": "INFO"}
    environments = [
        job_variables.for_rank(inherited, placement.variables(place, rank, placements, ("a", 1)))
        for place in placements
        for rank in place.ranks
    ]
    names = ("RANK", "SLURM_PROCID", "LOCAL_RANK", "SLURM_LOCALID", "LOCAL_WORLD_SIZE", "SLURM_NTASKS")
    assert ["".join(env[name] for name in names) for env in environments] == ["000023", "111123", "220013"]
    assert all("PMIX_RANK" not in env and env["NCCL_DEBUG"] == "INFO" for env in environments)


def test_ranks_share_the_network_that_remote_nodes_proved():
    def interfaces(number):
        return [
            Interface("eth0", f"10.0.0.{number}", "10.0.0.0/24"),
            Interface("ib0", f"10.1.0.{number}", "10.1.0.0/24"),
        ]

    nodes = [
        node("a", 1, interfaces=interfaces(1), via="10.0.0.1", beside_coordinator=True),
        node("b", 1, interfaces=interfaces(2), via="10.1.0.2"),
    ]
    assert [item.address for item in layout.choose(nodes, None)] == ["10.1.0.1", "10.1.0.2"]
    assert [item.name for item in layout.choose(nodes, "eth0")] == ["eth0", "eth0"]
    assert layout.choose(nodes[:1], None)[0].address == "127.0.0.1"


def test_a_reserved_port_is_kept_from_everyone_else():
    with addresses.reserve("127.0.0.1", None) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(HpcSessionError, match="port_range"):
            addresses.reserve("127.0.0.1", (port, port))


def test_a_second_session_gets_the_gpus_that_the_first_has_left():
    reports, taken = [node("a", 2), node("b", 2)], dict.fromkeys(("GPU-a-0", "GPU-b-1"), "first")
    placements = placement.assign(reports, Request(), taken=taken)
    assert [gpu.uuid for place in placements for gpu in place.gpus] == ["GPU-a-1", "GPU-b-0"]
    with pytest.raises(HpcSessionError, match="first"):
        placement.assign(reports, Request(gpus=3), taken=taken)
