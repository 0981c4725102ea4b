"""Flux. A batch job is a Flux instance of its own, so commands about jobs go to the parent, if there is one."""

import json
import re
from collections.abc import Mapping
from typing import ClassVar

from hpc_session.protocol.request import Request
from hpc_session.schedulers.batch import adapter, user_options
from hpc_session.schedulers.batch.adapter import BatchScheduler
from hpc_session.schedulers.batch.hostlist import expand_hosts
from hpc_session.schedulers.site import Site
from hpc_session.schedulers.status import VANISHED, EnclosingJob, JobContext, JobEnd, JobStatus, NodeSurvey
from hpc_session.util.commands import Reply

_FLUX = ("flux", "--parent")
_COLUMNS = "{state}|{status}|{nodelist}|{t_remaining}|{contextual_info}|{exception.type}|{exception.note}"
_CAUSES = {"timeout": JobEnd.TIME_LIMIT, "cancel": JobEnd.CANCELLED, "node-failure": JobEnd.NODE_LOST}


class Flux(BatchScheduler):
    name = "flux"
    title = "Flux"
    grace = 5  # exec.kill-timeout
    submit_command = "flux batch"
    prefix = "# flux:"
    job_id_variable = "FLUX_ENCLOSING_ID"
    job_variables = r"FLUX_(URI|ENCLOSING_ID|KVS_NAMESPACE|(JOB|TASK|PMI)_.*)"
    site_variables = r"FLUX_URI"
    task_variables = r"FLUX_(TASK_.*|JOB_SIZE)"
    advice: ClassVar[Mapping[str, str]] = {r"unsatisfiable": "`flux resource list` shows what there is."}
    probes = ((("flux", "resource", "info"), r"^\d+ Nodes?, "),)

    def nearness(self, env: Mapping[str, str]) -> int:
        return 2 * ("FLUX_URI" in env)  # it may run inside another scheduler's job

    def own_job(self, site: Site) -> str | None:
        return _plain(site.ask_if_installed(["flux", "getattr", "jobid"]).strip()) if "FLUX_URI" in site.env else None

    def directives(self, request: Request, site: Site, job_name: str, log: str) -> list[list[str]]:
        self.refuse(request, "mem", "qos", "reservation")
        sizes = adapter.layout(request)
        values: dict[str, object] = {"job-name": job_name, "output": log, "nodes": sizes and len(sizes)}
        if not request.whole_nodes:  # which is what nodes without slots mean
            is_even = sizes and len(set(sizes)) == 1
            slots, each = (len(sizes), sizes[0]) if sizes and is_even else (request.devices, 1)
            values |= {"nslots": slots, "cores-per-slot": each * adapter.cpus_per_rank(request)}
            values["gpus-per-slot"] = 0 if request.cpu_ranks else each
        values |= {"time-limit": request.time and f"{request.time}s", "queue": request.partition}
        values |= {"bank": request.account, "env": "" if request.inherit_variables else "-*"}
        lines = [[f"--{key}={value}"] for key, value in values.items() if value]
        return lines + [[f"--requires={text}"] for text in (request.gpu_type, request.constraint) if text]

    def keeps_shape(self, request: Request, site: Site) -> bool:
        """Slots are spread evenly over nodes."""
        return not request.gpus_per_node or len(set(adapter.layout(request) or [])) == 1

    def submit(self, request: Request, directives: list[list[str]], job_name: str, script: str) -> list[str]:
        return [*_FLUX, "batch", *user_options.extra_arguments(request), script]

    def job_id(self, reply: Reply) -> str | None:
        found = re.findall(r"^[ƒf][1-9A-Za-z]+$", "" if reply.code else reply.out, re.MULTILINE)
        return _plain(found[-1]) if found else None

    def find(self, job_name: str, user: str, request: Request) -> list[str]:
        return [*_FLUX, "jobs", "--no-header", f"--user={user}", f"--name={job_name}", "--format={id.dec}"]

    def status(self, job_id: str) -> list[str]:
        return [*_FLUX, "jobs", "--no-header", f"--format={_COLUMNS}", job_id]

    def parse_status(self, reply: Reply) -> JobStatus:
        if re.search(r"JobID \S+ unknown", reply.err + reply.out):
            return VANISHED
        match = re.search(r"^([A-Z]+)\|([A-Z]*)\|(.*?)\|(\d+)[\d.]*\|(.*?)\|(.*?)\|(.*)$", reply.out, re.MULTILINE)
        if reply.code or not match:
            return JobStatus("unknown", str(reply))
        state, status, hosts, left, info, exception, note = match.groups()
        if state in ("NEW", "DEPEND", "PRIORITY", "SCHED"):
            return JobStatus("queued", info)
        if state == "RUN":  # no limit is shown as no time left
            return JobStatus("running", "", int(left) or None, tuple(expand_hosts(hosts)))
        if state == "CLEANUP":
            return JobStatus("ending", cause=_CAUSES.get(exception))
        if state != "INACTIVE":
            return JobStatus("unknown", str(reply))
        if exception == "alloc":
            return JobStatus("never", f"{note}. Compare the request with `flux resource list`")
        cause = _CAUSES.get(exception)
        return JobStatus("ended", "" if cause else f"the job ended ({note or status})", cause=cause)

    def cancel(self, job_id: str, job_name: str) -> list[str]:
        return [*_FLUX, "cancel", job_id]

    def describe(self, job_id: str) -> list[str]:
        return [*_FLUX, "job", "info", job_id, "R"]

    def allocation(self, reply: Reply, inside: JobContext, request: Request, nodes: NodeSurvey) -> EnclosingJob | None:
        """The grant is in the form of Flux's RFC 20, whose hosts are in the order of their ranks."""
        try:
            granted = json.loads(reply.out)["execution"]
            hosts = [host for text in granted["nodelist"] for host in expand_hosts(text)]
            gpus = {
                rank: len(_ids(part["children"].get("gpu", "")))
                for part in granted["R_lite"]
                for rank in _ids(part["rank"])
            }
            return EnclosingJob(
                inside.job_id, {host: gpus[rank] for host, rank in zip(hosts, sorted(gpus), strict=True)}
            )
        except (ValueError, LookupError, TypeError):  # as for a job that doesn't run
            return None

    def list_hosts(self, request: Request) -> str:
        return "flux hostlist -ed '\\n' instance"

    def launcher(self, request: Request) -> str:
        # --exclusive is all that the job holds on a node; without it a task gets no GPU.
        options = "--exclusive -o cpu-affinity=off -o pmi=off -o exit-timeout=none"
        return request.launch or f"flux run -N{{nodes}} -n{{nodes}} {options}"

    def launch(self, request: Request, command: str, allocation: EnclosingJob | None = None) -> str:
        return "trap '' ALRM  # the time limit's signal\n" + super().launch(request, command, allocation)


def _plain(job_id: str) -> str:
    """Flux accepts this spelling too."""
    return job_id.replace("ƒ", "f")


def _ids(text: str) -> list[int]:
    return [int(number) for number in expand_hosts(f"[{text}]")]
