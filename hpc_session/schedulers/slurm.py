"""Slurm. States and reasons follow squeue(1), "JOB STATE CODES" and "JOB REASON CODES"."""

import re
import shlex
from itertools import product

from hpc_session.schedulers import base
from hpc_session.schedulers.base import Allocation, Inside, JobStatus, Scheduler
from hpc_session.schedulers.runner import Reply
from hpc_session.settings.options import Request
from hpc_session.units import format_clock

_QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_RUNNING = ("RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
_ENDED = {
    "TIMEOUT": base.TIME_LIMIT,
    "DEADLINE": base.TIME_LIMIT,
    "CANCELLED": base.CANCELLED,
    "PREEMPTED": base.PREEMPTED,
    "NODE_FAIL": base.NODE_LOST,
    "BOOT_FAIL": base.NODE_LOST,
    "OUT_OF_MEMORY": base.OUT_OF_MEMORY,
    "COMPLETED": "the job ended",
    "FAILED": "the job failed",
}
_NEVER = {
    r"PartitionNodeLimit": "the partition has too few usable nodes for it; ask for fewer, or another --partition",
    r"PartitionTimeLimit|.*MaxWall.*PerJob.*": "--time is above the limit; ask for less, or another --partition",
    r"PartitionConfig|BadConstraints": "its size or time does not fit; see `sinfo -o '%P %D %l %G %c %m'`",
    r"InvalidAccount|AccountNotAllowed": "the account is not allowed here; pass another --account",
    r"InvalidQOS|QOSNotAllowed": "the QOS is not allowed here; pass another --qos",
    r"(QOS|Assoc)Max.*Per(Job|Node)(Limit)?|QOSMin.*": "it is outside your limits for one job; change its size",
    r"DependencyNeverSatisfied": "a job that it depends on has failed",
}
_WAITS = {"Resources": "waiting for free nodes", "Priority": "other jobs are ahead"}
_STEP = "--ntasks-per-node=1 --whole --cpu-bind=none --export=ALL --kill-on-bad-exit=1 --mpi=none"


def expand_hosts(text: str) -> list[str]:
    """The names in a list such as `a1g[0010,0011],rack[1-2]n[1-4]`."""
    hosts: list[str] = []
    for item in re.findall(r"(?:[^,\[\]\s]|\[[\d,-]*\])+", text):
        parts = re.split(r"\[([\d,-]*)\]", item)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        hosts += map("".join, product(*choices))
    return hosts


def _numbers(text: str) -> list[str]:
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [str(number).zfill(len(low)) for low, high in runs for number in range(int(low), int(high or low) + 1)]


class Slurm(Scheduler):
    name = "slurm"
    title = "Slurm"
    prefix = "#SBATCH"
    job_variable = "SLURM_JOB_ID"
    probes = ((("scontrol", "ping"), r"\bUP\b"),)

    def directives(self, request: Request, job_name: str, log: str) -> list[list[str]]:
        sizes = base.layout(request)
        kind = f"{request.gpu_type}:" if request.gpu_type else ""
        values: dict[str, object] = {"job-name": job_name, "output": log, "nodes": sizes and len(sizes)}
        if request.cpu_ranks and sizes:
            values |= {"ntasks-per-node": 1, "cpus-per-task": sizes[0] * base.cpus_per_rank(request)}
        else:
            even = sizes and len(set(sizes)) == 1
            values |= {"gres": f"gpu:{kind}{sizes[0]}"} if sizes and even else {"gpus": f"{kind}{request.gpus}"}
            values["cpus-per-gpu"] = base.cpus_per_rank(request)
        values |= {"time": request.time and format_clock(request.time), "mem": request.mem and f"{request.mem}M"}
        values |= {key: getattr(request, key) for key in ("partition", "account", "qos", "reservation", "constraint")}
        # A requeued job would hold GPUs for a session that has ended.
        return [[f"--{key}={value}"] for key, value in values.items() if value] + [["--no-requeue"]]

    def submit(self, request: Request, job_name: str, log: str, script: str) -> list[str]:
        # SBATCH_* variables outrank directives, but not the command line.
        overridden = [f"--{key}={value}" for key in ("partition", "account", "qos") if (value := getattr(request, key))]
        return ["sbatch", "--parsable", f"--job-name={job_name}", *overridden, *base.extra_arguments(request), script]

    def job_id(self, reply: Reply) -> str | None:
        found = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", reply.out, re.MULTILINE)
        return found[-1] if found else None

    def status(self, job_id: str) -> list[str]:
        return ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%S|%L|%N|%r"]

    def parse_status(self, reply: Reply) -> JobStatus:
        if "Invalid job id" in reply.err or (reply.code == 0 and not reply.out.strip()):
            return JobStatus("ended", base.VANISHED)
        match = re.search(r"^([A-Z_]+)\|(.*?)\|(.*?)\|(.*?)\|(.*)$", reply.out, re.MULTILINE)
        if reply.code or not match:
            return JobStatus("unknown", str(reply))
        state, start, left, hosts, reason = (part.strip() for part in match.groups())
        if state in _QUEUED:
            return _pending(reason, start)
        if state in _RUNNING:
            return JobStatus("running", "", base.clock_seconds(left), tuple(expand_hosts(hosts)))
        if state in ("COMPLETING", "STAGE_OUT"):
            return JobStatus("ending", base.TIME_LIMIT if reason == "TimeLimit" else "")
        if state == "FAILED" and _pending(reason, start).state == "never":
            return _pending(reason, start)
        return JobStatus("ended", _ENDED[state]) if state in _ENDED else JobStatus("unknown", str(reply))

    def cancel(self, job_id: str, job_name: str) -> list[str]:
        return ["scancel", f"--name={job_name}", job_id]  # ids are reused; the name proves that it is still ours

    def describe(self, job_id: str) -> list[str]:
        return ["scontrol", "--details", "show", "job", job_id]

    def allocation(self, reply: Reply, inside: Inside, request: Request) -> Allocation | None:
        found = Allocation(inside.env[self.job_variable], {})
        for hosts, gres in re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.*?GRES=(\S*)", reply.out, re.MULTILINE):
            kinds = re.findall(r"(?:^|,)(?:gres[:/])?gpu(?::([^:(,]+))?:(\d+)", gres)
            found.gpus.update(dict.fromkeys(expand_hosts(hosts), sum(int(number) for _, number in kinds)))
            found.types.update(kind for kind, _ in kinds if kind)
        return found if found.gpus and "JobState=RUNNING" in reply.out else None

    def list_hosts(self, request: Request) -> str:
        return 'scontrol show hostnames "$SLURM_JOB_NODELIST"'

    def launcher(self, request: Request) -> str:
        return request.launch or f"srun --nodes={{nodes}} --ntasks={{nodes}} {_STEP}"

    def launch(self, request: Request, command: str, allocation: Allocation | None = None) -> str:
        if allocation is None or request.launch:
            return super().launch(request, command, allocation)
        # One step for each node: a step across nodes can get a single GPU on one of them, and no error.
        step = f"srun --jobid={shlex.quote(allocation.job_id)} --overlap --mem=0 --nodes=1 --ntasks=1 {_STEP}"
        lines = [
            f"{step} --nodelist={shlex.quote(host)} {f'--gpus={gpus} ' if gpus else ''}{command} &\n"
            for host, gpus in allocation.gpus.items()
        ]
        return "".join(lines) + "for _ in $(jobs -p); do wait -n || exit; done\n"


def _pending(reason: str, start: str) -> JobStatus:
    for pattern, advice in _NEVER.items():
        if re.fullmatch(pattern, reason):
            return JobStatus("never", f"{reason}: {advice}")
    text = "" if reason == "None" else f"{reason}, {_WAITS[reason]}" if reason in _WAITS else reason
    estimate = f"estimated start {start.replace('T', ' ')}" if start[:1].isdigit() else ""
    return JobStatus("queued", "; ".join(filter(None, (text, estimate))))
