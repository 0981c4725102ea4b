"""The coordinator's pure core, driven by simulated agents and a simulated clock."""

from hpc_session.coordinator.monitor.view import View
from hpc_session.coordinator.state import Release, Send, State
from hpc_session.devices import Gpu
from hpc_session.protocol import messages
from hpc_session.schedulers.plan import Plan
from hpc_session.settings.request import Request
from hpc_session.snapshot import GpuStatus


def report(host, gpus, **more):
    return messages.NodeReport(
        **{
            "host": host,
            "gpus": [Gpu(str(n), f"GPU-{host}-{n}") for n in range(gpus)],
            "cpus": gpus,
            "interfaces": [messages.Interface("ib0", "10.1.0.1", "10.1.0.0/24")],
            "via": "10.1.0.1",
            "gpu_build": True,
        }
        | more
    )


class Simulation:
    def __init__(self, nodes, gpus, request=None, **reported):
        self.hosts, self.now = [f"gpu{n + 1:02}" for n in range(nodes)], 0.0
        plan = Plan(request=request or Request(), scheduler="slurm", choice="", cwd="/", agent="", hosts=self.hosts)
        self.state = State(plan, "secret", self.now)
        self.view = View("simulated", self.state)
        self.state.owner, self.state.lifetime.alone_since = b"notebook", None
        for host in reversed(self.hosts):
            self.state.on_agent(host.encode(), messages.Hello(host), self.now)
            self.state.on_agent(host.encode(), report(host, gpus, **reported), self.now)
        self.state.on_controller({"interface": ""}, self.now)
        self.state.on_agent(b"gpu01", messages.StoreOpen(1), self.now)

    def tell(self, number, event):
        self.state.on_agent(
            self.state.ranks[number].agent, messages.Events(self.state.epoch, [(number, event)]), self.now
        )

    def register(self, but=()):
        for rank in self.state.ranks:
            self.tell(rank.rank, messages.Progress("store" if rank.rank in but else "ready"))
        self.run(0.5)
        return self

    def begin(self):
        return self.state.begin_cell(list(range(len(self.state.ranks))), self.now)

    def run(self, seconds, load=lambda rank: 90, trace=None, cpu=50):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            for rank in self.state.ranks:
                gpu = GpuStatus(uuid=rank.uuid, name="NVIDIA A100", utilization=load(rank.rank), memory_used=30 << 30)
                gpu.memory_total, gpu.power_watts, gpu.temperature = 80 << 30, 300, 60
                readings = [messages.Reading(rank.rank, cpu, gpu)] if self.now % 0.5 == 0 else []
                self.state.on_agent(rank.agent, messages.Readings(readings), self.now)
                if trace:
                    self.tell(rank.rank, messages.Traced(trace(rank.rank)))
            self.state.step(self.now)
            self.view.observe(self.now, self.now)
        return self.view.snapshot(self.now)

    def sent(self, kind):
        messages = [effect.message for effect in self.state.effects if isinstance(effect, Send)]
        return [message for message in messages if isinstance(message, kind)]

    def releases(self):
        return [effect.reason for effect in self.state.effects if isinstance(effect, Release)]
