"""A module's tests share one small session, whose merging of output doesn't depend on how busy the machine is."""

import pytest

HOLD = (
    "vars(__import__('importlib').import_module('hpc_session.client.output.merge')).update(HOLD={0}, HOLD_COMMON={0})"
)
PATIENT = HOLD.format(60)  # so what only some ranks print appears at the cell's end


@pytest.fixture(scope="module")
def shared_place(shared_place):
    startup = shared_place.folder / "ipython/profile_default/startup"
    startup.mkdir(parents=True)
    (startup / "hold.py").write_text(PATIENT)
    return shared_place


@pytest.fixture(scope="module")
def shared_kernel(shared_place):
    return shared_place.kernel()


@pytest.fixture
def nb(shared_kernel, backend, request):
    """It has two ranks, or the module's RANKS. A test may end the session, and the next then gets a new one."""
    state = shared_kernel.value("[each.status()['state'] for each in [__import__('hpc_session').current()] if each]")
    if state != ["ready"]:
        shared_kernel.ok("%hpc_ddp restart" if state else backend.start(getattr(request.module, "RANKS", 2)))
    return shared_kernel


@pytest.fixture
def impatient(nb):
    """Output is shown without the ranks that are late."""
    nb.ok(HOLD.format(0.1))
    yield
    nb.ok(PATIENT)
