"""A site's limits and variables, and torch.compile, as the ranks meet them."""

import os
import resource

import pytest
from harness import until

pytestmark = pytest.mark.both(needs=2)
BOUND = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"}
needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


@pytest.fixture(scope="module")
def shared_ranks(shared_place, backend):
    kernel = shared_place.kernel(inside=["prlimit", "--memlock=4096:"], **BOUND)
    kernel.ok(backend.start(2))
    return kernel


@needs_two_cpus
@pytest.mark.repeats("nccl")
def test_a_sites_binding_and_soft_limit_dont_reach_the_ranks(nb):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    assert nb.each("len(__import__('os').sched_getaffinity(0))") == [len(os.sched_getaffinity(0))] * 2
    assert nb.each(f"__import__('resource').getrlimit({resource.RLIMIT_MEMLOCK})") == [[hard, hard]] * 2


@needs_two_cpus
@pytest.mark.repeats("nccl")
def test_a_chosen_binding_is_named(place, backend):
    chosen = " ".join(f"--env {name}={value}" for name, value in BOUND.items())
    assert "OMP_PROC_BIND" in place.kernel().ok(f"{backend.start(2)} {chosen}").text


@pytest.mark.repeats("nccl")
def test_a_variable_that_comes_too_late_is_named_at_once(nb, shared_place):
    late = "import os\nos.environ.setdefault('PYTORCH_CUDA_ALLOC_CONF', 'expandable_segments:True')\n"
    (shared_place.folder / "late.py").write_text(late + "os.environ.update(TORCH_HOME='.', PYTHONHASHSEED='0')")
    (line,) = nb.ok("%hpc_ddp run late.py").lines
    assert "--env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in line
    assert "--env TORCH_LOGS=dynamo" in nb.ok("%%ddp\n%env TORCH_LOGS=dynamo").text
    assert nb.ok("%%ddp\nimport os; del os.environ['TORCH_LOGS']; os.environ.update(os.environ)").text == ""


def test_inductors_launcher_is_the_one_that_gives_up_pythons_lock(nb):
    nb.ok("%%ddp\nfrom torch._inductor import config")
    assert not any(nb.each("getattr(config, 'use_static_cuda_launcher', False)"))


@pytest.mark.repeats("nccl")
@pytest.mark.torch("2.8", "the pool has other arguments")
def test_the_stop_button_spares_the_compilers_pool_while_it_starts(nb):
    nb.stop("""%%ddp --ranks 0
import time
from torch._inductor.compile_worker.subproc_pool import SubprocPool
pool = SubprocPool(1); print('begun'); time.sleep(600)""")
    assert nb.ok("%%ddp --ranks 0\nprint(pool.submit(abs, -3).result(100)); pool.shutdown()").lines == ["[0] 3"]


@pytest.mark.repeats("nccl")
def test_a_rank_that_compiles_is_seen_to(nb, shared_place):
    nb.ok("""%%ddp --background
import os, time
def slow(graph, _):
    while rank == 1 and not os.path.exists('compiled'): time.sleep(0.1)
    return graph
dist.all_reduce(y := torch.compile(lambda x: x + 1, backend=slow)(torch.ones(1, device=device))); y.item();""")

    def findings():
        return [(each["kind"], each["ranks"], each["command"]) for each in nb.status()["findings"]]

    try:
        # Any other wait would come with the advice to look at the stacks.
        until(lambda: ("waiting", [0], "") in findings(), 120, findings)
    finally:
        (shared_place.folder / "compiled").touch()
    nb.ok("%hpc_ddp wait")


@pytest.mark.repeats("gloo")
def test_an_optimizer_of_ones_own_compiles_into_one_graph_and_gives_the_eager_weights(nb):
    nb.ok("""%%ddp
class Descent(torch.optim.Optimizer):
    def __init__(self, parameters): super().__init__(parameters, {})
    def step(self):
        for p in self.param_groups[0]['params']: p.data.sub_(p.grad, alpha=0.5)
def train(wrap):
    torch.manual_seed(0)
    model = DDP(torch.nn.Linear(2, 1).to(device)); optimizer = Descent(model.parameters())
    step = wrap(lambda: optimizer.step())
    for _ in range(3):
        optimizer.zero_grad(); model(torch.ones(2, device=device) * rank).square().backward(); step()
    return model.module.weight.tolist()
compiled = train(lambda step: torch.compile(step, backend='aot_eager', fullgraph=True))""")
    assert nb.each("compiled") == nb.each("train(lambda step: step)")
    nb.ok("%hpc_ddp restart")  # its steps stay unseen


@pytest.mark.gpu(needs=2)
def test_the_compilers_own_group_has_one_kind_of_device(nb):
    nb.ok("""%%ddp
with torch._dynamo.config.patch(enable_compiler_collectives=True):
    y = torch.compile(lambda x: x * 2, backend='eager')(torch.ones(2, device=device))""")
    assert nb.each("y.tolist()")[0] == [2, 2]
    nb.ok("%hpc_ddp restart")  # the compiler keeps its group
