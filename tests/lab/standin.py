"""Stand-ins for the commands of OpenPBS, Torque, LSF and Flux, with the quirks of their manuals and real replies.

    standin.py install DIR DIALECT GPUS HOST...    writes the commands into DIR/bin; DIALECT is one of `COMMANDS`
    DIR/bin/interactive SUBMIT-OPTION... -- CMD    runs CMD here as a job's first task, like `qsub -I` or `bsub -Is`

Tasks really run on the hosts, over ssh. A job starts at once: queues and failures are in the replies of
`tests/schedulers/test_job_ends.py`. As by default, OpenPBS hides no GPUs, and keeps no history of jobs. A task's
processes are those of its Unix session. A cancelled job gets SIGTERM, and SIGKILL as soon as its script has ended.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

COMMANDS = {
    "pbs": ["qsub", "qstat", "qdel", "qsig", "pbsdsh", "pbs_tmrsh", "pbsnodes"],
    "torque": ["qsub", "qstat", "qdel", "pbsdsh"],
    "lsf": ["bsub", "bjobs", "bkill", "blaunch", "lsid"],
    "csm": ["bsub", "bjobs", "bkill", "jsrun", "lsid"],
    "flux": ["flux"],
}
KILL_DELAY = 60  # seconds; longer than any scheduler's, so that it only ends a hang
FLAGS = ("-V", "-rn", "-u")


def install(folder, dialect, gpus, *hosts):
    folder = Path(folder)
    (folder / "bin").mkdir(parents=True)
    (folder / "site.json").write_text(json.dumps({"dialect": dialect, "gpus": int(gpus), "hosts": hosts}))
    for name in [*COMMANDS[dialect], "interactive"]:
        command = shlex.join([sys.executable, "-S", os.path.abspath(__file__), name, str(folder)])
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / "bin" / name).chmod(0o755)


def fail(message, status=1):
    print(message, file=sys.stderr)
    sys.exit(status)


def options(words):
    """The options before the command, each with all of its values, and the command."""
    found, words = {}, list(words)
    while words and words[0].startswith("-"):
        name = words.pop(0)
        if name == "--":
            break
        found.setdefault(name, []).append("" if name in FLAGS else words.pop(0))
    return found, words


class Site:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.dialect, self.gpus, self.hosts = json.loads((self.folder / "site.json").read_text()).values()
        self.is_pbs = self.dialect in ("pbs", "torque")

    # Jobs

    def path(self, job_id, suffix="json"):
        return self.folder / f"{job_id.partition('.')[0]}.{suffix}"

    def load(self, job_id=None):
        path = self.path(job_id or os.environ["PBS_JOBID" if self.is_pbs else "LSB_JOBID"])
        return json.loads(path.read_text()) if path.exists() else None

    def save(self, job, **changes):
        job.update(changes)
        draft = self.path(job["id"], f"{os.getpid()}")
        draft.write_text(json.dumps(job))
        draft.replace(self.path(job["id"]))

    def place(self, chunks, scatter):
        """Each chunk's host, slots and GPUs, or None if they can never fit."""
        used, placed = Counter(), []
        for slots, gpus in chunks:
            fits = [h for h in self.hosts if used[h] + gpus <= self.gpus and not (scatter and h in used)]
            if not fits:
                return None
            used[fits[0]] += gpus
            placed.append((fits[0], slots, gpus))
        return placed

    def pbs_chunks(self, given):
        resources = dict(item.split("=", 1) for item in reversed(given.get("-l", [])))  # the first wins
        key, slots, gpus = ("select", "mpiprocs", "ngpus") if self.dialect == "pbs" else ("nodes", "ppn", "gpus")
        if key not in resources:
            fail("qsub: Unknown resource type")
        chunks = []
        for part in resources[key].split("+"):
            number, *terms = part.split(":")
            values = dict(term.split("=") for term in terms if "=" in term)
            chunks += [(int(values.get(slots, 1)), int(values.get(gpus, 0)))] * int(number)
        return self.place(chunks, resources.get("place") == "scatter"), resources.get("walltime", "01:00:00")

    def lsf_chunks(self, given):
        limit = given.get("-W", ["1:00"])[0] + ":00"
        if self.dialect == "csm":
            return self.place([(64, self.gpus)] * int(given["-nnodes"][0]), True), limit
        slots, tile = int(given["-n"][0]), re.search(r"ptile=(\d+)", "".join(given.get("-R", [])))
        gpus, per_task = re.match(r"num=(\d+)(/task)?", given.get("-gpu", ["num=0"])[0]).groups()
        sizes = [min(int(tile[1]), slots - first) for first in range(0, slots, int(tile[1]))] if tile else [1] * slots
        return self.place([(size, int(gpus) * (size if per_task else 1)) for size in sizes], bool(tile)), limit

    def create(self, given, command):
        chunks, limit = self.pbs_chunks(given) if self.is_pbs else self.lsf_chunks(given)
        if chunks is None:
            fail("Job exceeds queue resource limits" if self.is_pbs else "Too many tasks requested. Job not submitted.")
        number = str(101 + len(list(self.folder.glob("*.json"))))
        job = {"id": f"{number}.login" if self.is_pbs else number, "state": "running", "exit": None}
        log = os.path.abspath(given.get("-o", ["/dev/null"])[0])
        passed = dict(os.environ) if "-V" in given or not self.is_pbs else {"PATH": os.environ["PATH"]}
        self.save(job, chunks=chunks, limit=limit, command=command, log=log, cwd=os.getcwd(), env=passed)
        slots = [host for host, number, _ in chunks for _ in range(number)]
        self.path(number, "hosts").write_text("".join(f"{host}\n" for host in self.launch_node() + slots))
        return job

    def launch_node(self):
        return ["login"] if self.dialect == "csm" else []

    def variables(self, job, host):
        gpus = sum(gpus for name, _, gpus in job["chunks"] if name == host)
        env = {} if self.dialect == "pbs" else {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
        hosts_file = str(self.path(job["id"], "hosts"))
        if self.is_pbs:
            return env | {"PBS_JOBID": job["id"], "PBS_NODEFILE": hosts_file, "PBS_O_WORKDIR": job["cwd"]}
        slots = Path(hosts_file).read_text().split()
        env |= {"LSB_JOBID": job["id"], "LSB_DJOB_RANKFILE": hosts_file}
        env["LSB_MCPU_HOSTS"] = "".join(f"{name} {number} " for name, number in Counter(slots).items())
        return env | ({"LSB_HOSTS": " ".join(slots)} if len(" ".join(slots)) <= 4096 else {})

    def task(self, job, host, command, env=None, cwd="/", **changes):
        env = (job["env"] if env is None else env) | self.variables(job, host) | changes
        env.pop("HOSTNAME", None)
        run = shlex.join(["env", "-i", "-C", cwd, *(f"{name}={value}" for name, value in env.items()), *command])
        remote = f"echo {host} $$ >>{self.path(job['id'], 'tasks')}; exec {run}"  # sshd makes it a session's leader
        return subprocess.Popen(["ssh", host, remote], stdin=subprocess.DEVNULL, start_new_session=True)

    def tasks(self, job):
        """Each one's host and session."""
        path = self.path(job["id"], "tasks")
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def send(self, job, name):
        kills = [["ssh", host, f"kill -{name} $(pgrep -s {session}) 2>/dev/null"] for host, session in self.tasks(job)]
        for process in [subprocess.Popen(argv, stdin=subprocess.DEVNULL) for argv in kills]:
            process.wait()

    def supervise(self, job):
        sys.stdout.flush()
        if os.fork():
            return
        os.setsid()
        log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        first = [*self.launch_node(), job["chunks"][0][0]][0]
        script = self.task(job, first, job["command"], cwd="/" if self.is_pbs else job["cwd"])
        while script.poll() is None and time.time() < self.load(job["id"]).get("kill_at", float("inf")):
            time.sleep(0.1)
        if (job := self.load(job["id"]))["state"] == "running":
            self.save(job, state="ended", exit=script.returncode)
        self.send(job, "KILL")

    def cancel(self, job_id, unknown):
        if not (job := self.load(job_id)) or job["state"] == "ended":
            fail(unknown, 153)
        self.save(job, state="ended", exit=271, kill_at=time.time() + KILL_DELAY)
        self.send(job, "TERM")

    def interactive(self, *words):
        given, command = options(words)
        job = self.create(given | {"-V": []}, command)
        os.execvpe(command[0], command, os.environ | self.variables(job, os.uname().nodename))

    # PBS and Torque

    def qsub(self, *words):
        given, (script,) = options(words)
        directives = []
        for line in Path(script).read_text().splitlines():
            if line.strip() and not line.startswith("#"):
                break  # later directives are comments
            directives += shlex.split(line[4:]) if line.startswith("#PBS") else []
        job = self.create(options(directives)[0] | given, ["/bin/bash", os.path.abspath(script)])
        print(job["id"])
        self.supervise(job)

    def qstat(self, *words):
        if words == ("--version",):
            return print("pbs_version = 23.06.06") if self.dialect == "pbs" else fail("Version: 6.1.3\nCommit: 0", 0)
        if words == ("-B",):
            return print(
                "Server             Max   Tot   Que   Run Status\nlogin                0     0     0     0 Active"
            )
        if not (job := self.load(words[-1])):
            fail(f"qstat: Unknown Job Id {words[-1]}", 153)
        if self.dialect == "pbs" and "-x" in words:
            fail("qstat: PBS is not configured to maintain job history", 2)
        if self.dialect == "pbs" and job["state"] == "ended":
            fail(f"qstat: Unknown Job Id {job['id']}", 153)
        if "json" in words:
            return print('{"Jobs":{"' + job["id"] + '":{"Variable_List":{"foo":005}}}}')
        if self.dialect == "torque" and "-x" in words:
            return print(f"<Data><Job><Job_Id>{job['id']}</Job_Id></Job></Data>")
        print(f"Job Id: {job['id']}")
        for name, value in self.attributes(job).items():
            line = f"    {name} = {value}"
            print("\n\t".join(line[start : start + 40] for start in range(0, len(line), 40)))

    def attributes(self, job):
        state = {"running": "R", "ended": "F" if self.dialect == "pbs" else "C"}[job["state"]]
        values = {"job_state": state, "Resource_List.walltime": job["limit"], "Variable_List": "foo=005,PBS_O_HOME=/"}
        if state == "R":
            chunks = job["chunks"]
            values["exec_host"] = "+".join(f"{host}/{index}*4" for index, (host, _, _) in enumerate(chunks))
            if self.dialect == "pbs":
                values["exec_vnode"] = "+".join(
                    f"({host}:ncpus={max(1, gpus)}:ngpus={gpus})" for host, _, gpus in chunks
                )
            else:
                values["exec_gpus"] = "+".join(f"{host}-gpu/{n}" for host, _, gpus in chunks for n in range(gpus))
        else:
            values["Exit_status" if self.dialect == "pbs" else "exit_status"] = job["exit"]
        return values

    def pbsnodes(self, _all):
        for host in self.hosts:
            resources = {"host": host, "ncpus": 16, "ngpus": self.gpus}
            print(host, *(f"     resources_available.{name} = {n}" for name, n in resources.items()), sep="\n")
            print("     sharing = default_shared\n")

    def qdel(self, job_id):
        self.cancel(job_id, f"qdel: Unknown Job Id {job_id}")

    def qsig(self, _option, name, job_id):
        self.send(self.load(job_id), {"suspend": "STOP", "resume": "CONT"}[name])

    def pbsdsh(self, *words):
        """Forwards none of the caller's variables, and exits with 0 whatever happens: at SIGTERM, at once."""
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        (given, command), job = options(words), self.load()
        lines = self.path(job["id"], "hosts").read_text().split()
        if self.dialect == "pbs" and "-u" in given:
            fail("pbsdsh: invalid option -- 'u'")
        hosts = [lines[int(given["-n"][0])]] if "-n" in given else dict.fromkeys(lines) if "-u" in given else lines
        for index, task in enumerate([self.task(job, host, command) for host in hosts]):
            if task.wait():
                print(f"pbsdsh: task {index} exit status {task.returncode}", file=sys.stderr)

    def pbs_tmrsh(self, host, *command):
        sys.exit(self.task(self.load(), host, command).wait())

    # LSF

    def lsid(self):
        print("IBM Spectrum LSF Standard 10.1.0.13\nMy cluster name is lab\nMy master name is login")

    def bsub(self, *words):
        """Reads no #BSUB lines from a script that is named as the command."""
        job = self.create(*options(words))
        print(
            f"Project <4711> is charged. Ask <help@example.org>.\n"
            f"Job <{job['id']}> is submitted to default queue <gpu>."
        )
        self.supervise(job)

    def bjobs(self, _option, fields, _json, job_id):
        record = {"JOBID": job_id, "ERROR": f"Job <{job_id}> is not found"}
        if job := self.load(job_id):
            values = {
                "jobid": job_id,
                "stat": {None: "RUN", 0: "DONE"}.get(job["exit"], "EXIT"),
                "exit_reason": "TERM_OWNER: job killed by owner" * (job["exit"] == 271),
                "exec_host": ":".join(self.path(job_id, "hosts").read_text().split()) * (job["state"] == "running"),
                "time_left": job["limit"].removesuffix(":00") + " L",
            }
            record = {field.upper(): values.get(field, "") for field in fields.split()}
        print(json.dumps({"COMMAND": "bjobs", "JOBS": 1, "RECORDS": [record]}))

    def bkill(self, job_id):
        self.cancel(job_id, f"Job <{job_id}>: No matching job found")

    def blaunch(self, *words):
        """Without -z, one task for each slot."""
        (given, command), job = options(words), self.load()
        hosts = (given["-z"][0] if "-z" in given else self.path(job["id"], "hosts").read_text()).split()
        sys.exit(max([task.wait() for task in [self.task(job, host, command, dict(os.environ)) for host in hosts]]))

    def jsrun(self, *words):
        """Without -g, no GPU."""
        (given, command), job = options(words), self.load()
        hosts = [host for host, _, _ in job["chunks"]][: int(given["-n"][0])]
        changes = {} if "-g" in given else {"CUDA_VISIBLE_DEVICES": ""}
        tasks = [self.task(job, host, command, dict(os.environ), JSM_NAMESPACE_RANK="0", **changes) for host in hosts]
        sys.exit(max([task.wait() for task in tasks]))


class Flux(Site):
    """Inside a job, FLUX_URI leads to the job's own instance, which knows no other job."""

    def flux(self, *words):
        self.own = os.environ.get("FLUX_URI", "").partition("local:///job/")[2]
        if words[0] == "--parent":
            self.own, words = "", words[1:]
        flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
        getattr(self, f"flux_{words[0]}")(flags, *(word for word in words[1:] if not word.startswith("--")))

    def path(self, job_id, suffix="json"):
        return super().path(job_id.lstrip("ƒf"), suffix)

    def known(self, job_id):
        return (not self.own and self.load(job_id)) or fail(f"JobID {job_id} unknown")

    def variables(self, job, host):
        gpus = ",".join(map(str, range(sum(gpus for name, _, gpus in job["chunks"] if name == host))))
        return {"CUDA_VISIBLE_DEVICES": gpus, "FLUX_URI": f"local:///job/{job['id']}", "FLUX_ENCLOSING_ID": job["id"]}

    def create(self, given, command):
        nodes, slots, gpus = (int(given.get(key, 0)) for key in ("nodes", "nslots", "gpus-per-slot"))
        shares = [slots // nodes + (index < slots % nodes) for index in range(nodes)] or [1] * slots
        chunks = self.place([(share, share * gpus if slots else self.gpus) for share in shares], bool(nodes))
        if not chunks:
            fail(f"flux-batch: ERROR: unsatisfiable request: need {slots} slot(s) with {gpus} GPU(s) each")
        job = {"id": str(111 + len(list(self.folder.glob("*.json")))), "state": "running", "exit": None}
        log, limit = os.path.abspath(given.get("output", "/dev/null")), int(given.get("time-limit", "0s")[:-1])
        self.save(job, chunks=chunks, limit=limit, command=command, log=log, cwd=os.getcwd(), env=dict(os.environ))
        return job

    def hosts_of(self, job):
        return list(dict.fromkeys(host for host, _, _ in job["chunks"]))

    def interactive(self, *words):
        given = dict(word[2:].split("=") for word in words[: words.index("--")])
        job = self.create(given, command := words[words.index("--") + 1 :])
        os.execvpe(command[0], command, os.environ | self.variables(job, os.uname().nodename))

    def flux_resource(self, flags, _info):
        print(f"{len(self.hosts)} Nodes, {16 * len(self.hosts)} Cores, {self.gpus * len(self.hosts)} GPUs")

    def flux_getattr(self, flags, _jobid):
        print(f"ƒ{self.own}") if self.own else fail("flux-getattr: jobid: No such file or directory")

    def flux_batch(self, flags, script):
        directives = dict(re.findall(r"(?m)^# flux: --([\w-]+)=(.*)", Path(script).read_text()))
        job = self.create(directives | flags, ["/bin/bash", os.path.abspath(script)])
        print(f"ƒ{job['id']}")
        self.supervise(job)

    def flux_jobs(self, flags, job_id=None):
        if not job_id:
            return
        job = self.known(job_id)
        state = {"running": "RUN", "ended": "INACTIVE"}[job["state"]]
        was_cancelled = job["exit"] == 271
        values = {
            "state": state,
            "status": "CANCELED" if was_cancelled else "FAILED" if state == "INACTIVE" else state,
            "nodelist": ",".join(self.hosts_of(job)),
            "t_remaining": float(job["limit"] * (state == "RUN")),
            "contextual_info": "",
            "exception.type": "cancel" * was_cancelled,
            "exception.note": "",
        }
        print(re.sub(r"{(.*?)}", lambda field: str(values[field[1]]), flags["format"]))

    def flux_job(self, flags, _info, job_id, _key):
        hosts = self.hosts_of(job := self.known(job_id))
        gpus = [self.variables(job, host)["CUDA_VISIBLE_DEVICES"] for host in hosts]
        parts = [{"rank": str(rank + 1), "children": {"core": "0-7", "gpu": ids}} for rank, ids in enumerate(gpus)]
        print(json.dumps({"version": 1, "execution": {"R_lite": parts, "nodelist": [",".join(hosts)]}}))

    def flux_cancel(self, flags, job_id):
        self.cancel(self.known(job_id)["id"], "flux-cancel: job is inactive")

    def flux_hostlist(self, flags, *words):
        print(*self.hosts_of(self.load(self.own)), sep="\n")

    def flux_run(self, flags, *words):
        """Without --exclusive, no GPU."""
        command = words[next(index for index, word in enumerate(words) if word.startswith("/")) :]
        job, changes = self.load(self.own), {} if "exclusive" in flags else {"CUDA_VISIBLE_DEVICES": "-1"}
        tasks = [
            self.task(job, host, command, dict(os.environ), os.getcwd(), FLUX_TASK_RANK=str(rank), **changes)
            for rank, host in enumerate(self.hosts_of(job))
        ]
        sys.exit(max([task.wait() for task in tasks]))


if __name__ == "__main__":
    if sys.argv[1] == "install":
        install(*sys.argv[2:])
    else:
        getattr((Flux if Site(sys.argv[2]).dialect == "flux" else Site)(sys.argv[2]), sys.argv[1])(*sys.argv[3:])
