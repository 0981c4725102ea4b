"""Users' code runs unchanged, in surroundings that mislead frameworks: a one-task Slurm job in a pod."""

import json
import re
import subprocess

import pytest
from harness import needs_fsdp2
from training import assert_quiet, printed, repeats_gloo, repeats_nccl

pytestmark = pytest.mark.both(needs=2)
MISLEADING = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NAME": "spawner",
    "SLURM_NTASKS": "1",
    "SLURM_PROCID": "0",
    "SLURM_NTASKS_PER_NODE": "2",
    "KUBERNETES_PORT": "tcp://127.0.0.1:443",
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.9",
    "PMI_SIZE": "1",
}
DATA = """%%ddp
import hpc_session
class Digits(torch.utils.data.Dataset):
    x, y = (torch.from_numpy(array[:96]) for array in hpc_session.load_digits())
    def __len__(self): return len(self.x)
    def __getitem__(self, index): return self.x[index], self.y[index]
loss_of = torch.nn.functional.cross_entropy
def fingerprint(model): return [p.double().sum().item() for p in model.parameters()]
"""
LIGHTNING = """%%ddp
import {package} as L
class Net(L.LightningModule):
    def __init__(self):
        super().__init__(); self.layer = torch.nn.Linear(64, 10); self.seen = 0
    def training_step(self, batch, index):
        self.seen += len(batch[1]); loss = loss_of(self.layer(batch[0]), batch[1]); self.log('loss', loss)
        return loss
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
model = Net()
trainer = L.Trainer({arguments}max_epochs=1, log_every_n_steps=1, default_root_dir='{folder}')
trainer.fit(model, torch.utils.data.DataLoader(Digits(), batch_size=8))
"""
SCRIPT = """
import argparse, os, sys, torch, torch.distributed as dist
if __name__ == '__main__':
    parser = argparse.ArgumentParser(); parser.add_argument('--lr', type=float, default=0)
    dist.init_process_group('gloo', rank=int(os.environ['RANK']), world_size=int(os.environ['WORLD_SIZE']))
    total = torch.tensor([parser.parse_known_args()[0].lr + dist.get_rank()]); dist.all_reduce(total)
    print(f'total {total.item():.1f}')
    dist.destroy_process_group()
    sys.exit(0)
"""
NOTEBOOK = [
    "%env RATE=0.05\n%env MY_TOKEN=hush\n%cd data\nimport sys\nsys.path.append('src')",
    """%%ddp
import json, os, hpc_session
x, y = (torch.from_numpy(array[:64]) for array in hpc_session.load_digits())
def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(64, 10)
loss_of, results = torch.nn.functional.cross_entropy, {}
def keep(name, model): results[name] = [p.tolist() for p in model.parameters()]""",
    "print('a plot')",
    """%%ddp
model = DDP(new_model().to(device)); optimizer = torch.optim.AdamW(model.parameters(), float(os.environ['RATE']))
for _ in range(5):
    optimizer.zero_grad(); loss_of(model(x[rank::2].to(device)), y[rank::2].to(device)).backward(); optimizer.step()
keep('ddp', model)""",
    """%%ddp
import lightning as L
class Net(L.LightningModule):
    def __init__(self): super().__init__(); self.layer = new_model()
    def training_step(self, batch, _): return loss_of(self.layer(batch[0]), batch[1])
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
trainer = L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(net := Net(), torch.utils.data.DataLoader(list(zip(x, y)), batch_size=8))
keep('lightning', net)""",
    """%%ddp
import transformers
class Wrapped(torch.nn.Module):
    def __init__(self): super().__init__(); self.layer = new_model()
    def forward(self, x, labels): return {'loss': loss_of(self.layer(x), labels)}
arguments = transformers.TrainingArguments('out', num_train_epochs=2, save_strategy='no', report_to='none')
transformers.Trainer(net := Wrapped(), arguments, train_dataset=[dict(x=a, labels=b) for a, b in zip(x, y)]).train()
keep('trainer', net)""",
    """%%ddp --ranks 1
import helper
open('result', 'w').write(json.dumps([results, helper.V]))""",
]


@pytest.fixture(scope="module")
def nb(shared_place, backend):
    kernel = shared_place.kernel(**MISLEADING)
    kernel.ok(backend.start(2))
    kernel.ok(DATA)
    return kernel


def _last_versions(result):
    bars = [each for each in result.of("display_data", "update_display_data") if each["metadata"]]
    return {each["transient"]["display_id"]: each["data"] for each in bars}.values()


def assert_in_step(nb, rank, world_size, size=2):
    assert nb.each(f"[{rank}, {world_size}]") == [[n, size] for n in range(size)]
    weights = nb.each("fingerprint(model)")
    assert weights == [weights[0]] * size


# Plain torch comes first: once the frameworks are imported, each script's end and each recovery has more to search.


@repeats_gloo
def test_plain_ddp_with_loader_workers_on_a_dataset_from_a_cell(nb):
    nb.ok("""%%ddp
sampler = torch.utils.data.DistributedSampler(Digits())
model = DDP(torch.nn.Linear(64, 10).to(device)); optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in torch.utils.data.DataLoader(Digits(), 8, sampler=sampler, num_workers=2, pin_memory=device.type == 'cuda'):
    optimizer.zero_grad(); loss_of(model(x.to(device)), y.to(device)).backward(); optimizer.step()""")
    assert_in_step(nb, "sampler.rank", "sampler.num_replicas")


@needs_fsdp2
@repeats_gloo
def test_fsdp2_matches_one_process_across_a_recovery_and_is_pulled_whole(nb):
    nb.ok("""%%ddp
import copy
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
whole = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Linear(16, 10)).to(device)
sharded = copy.deepcopy(whole)
for module in (*sharded, sharded): fully_shard(module)
def step(model, part):
    optimizer = torch.optim.SGD(model.parameters(), 0.1); optimizer.zero_grad()
    loss_of(model(Digits.x[part].to(device)), Digits.y[part].to(device)).backward(); optimizer.step()
step(whole, slice(None)); step(sharded, slice(rank, None, 2))""")
    nb.fails("%%ddp\nassert rank == 0\nsharded(Digits.x.to(device)).sum().backward()")
    nb.ok("""%%ddp
step(whole, slice(None)); step(sharded, slice(rank, None, 2))
for a, b in zip(whole.parameters(), sharded.parameters()): torch.testing.assert_close(a, b.full_tensor())""")
    assert "--gather" in nb.fails("%hpc_ddp pull sharded")
    nb.ok("%%ddp\nunordered = dict(list(sharded.state_dict().items())[:: 1 - 2 * rank])")
    assert "unordered" in nb.fails("%hpc_ddp pull unordered --gather")
    assert not nb.value("'unordered' in globals()")
    nb.ok("%%ddp\nstate, inputs = sharded.state_dict(), Digits.x\nsharded(inputs.to(device))")
    nb.ok("import torch\n%hpc_ddp pull sharded state whole inputs --gather --rank 1")
    nb.ok("torch.testing.assert_close([sharded(inputs), state], [whole(inputs), whole.state_dict()])")
    nb.ok("assert type(sharded) is torch.nn.Sequential; sharded(inputs).sum().backward(); sharded.state_dict()")


@repeats_gloo
def test_async_save_and_collectives_on_cpu_tensors(nb, tmp_path, backend):
    nb.ok(f"""%%ddp
import torch.distributed.checkpoint as dcp
state = {{'shared': torch.arange(4.0, device=device), f'own{{rank}}': torch.full([2], rank + 1.0, device=device)}}
saving = dcp.async_save(state, checkpoint_id='{tmp_path}')
for _ in range(50 * (device.type == 'cuda')): dist.all_reduce(torch.ones(1, device=device))  # as training would
saving.result()
total = torch.tensor([rank + 1.0]); dist.all_reduce(total); dist.all_reduce(total, group=dist.new_group([0, 1]))""")
    assert nb.each("[total.item(), dist.get_backend()]") == [[6, backend.name]] * 2
    nb.ok(f"""import torch, torch.distributed.checkpoint.format_utils as formats
formats.dcp_to_torch_save('{tmp_path}', 'whole.pt')""")
    saved = nb.value("{name: tensor.tolist() for name, tensor in torch.load('whole.pt').items()}")
    assert saved == {"shared": [0, 1, 2, 3], "own0": [1, 1], "own1": [2, 2]}


def test_a_backend_that_is_asked_for_is_honoured_or_refused(nb, backend):
    def ask(name):
        cell = f"%%ddp\ndist.init_process_group({name!r}); given = dist.get_backend_config()\n"
        return nb.ok(cell + "model(torch.ones(1, 2, device=device) * rank).sum().backward()"), nb.each("given")[0]

    nb.ok("%%ddp\nmodel = DDP(torch.nn.Linear(2, 1).to(device))")
    said, given = ask("gloo")
    assert given == "cpu:gloo,cuda:gloo"
    assert ("back_on_nccl" in said.remarks) == backend.on_gpu
    said, given = ask("cpu:gloo,cuda:nccl")
    assert given == f"cpu:gloo,cuda:{backend.name}"
    assert_quiet(said)
    said, given = ask("nccl")
    assert given == f"cpu:gloo,cuda:{backend.name}"
    assert (not said.remarks, bool(printed(said))) == (
        True,
        not backend.on_gpu,
    )  # CPU ranks warn that they use gloo instead
    assert nb.each("model.module.weight.grad.tolist()") == [[[1.5, 1.5]]] * 2
    for name in ("mpi", "nonsense", "cpu:nccl"):
        error = nb.fails(f"%%ddp\ndist.init_process_group({name!r})", kind="exception")
        assert re.search(f"{name!r}.*gloo", error.splitlines()[0])


@repeats_gloo
def test_code_for_torchrun_runs_twice_as_a_script_and_as_a_cell(nb, shared_place):
    (shared_place.folder / "train.py").write_text(SCRIPT)
    for _ in range(2):
        for cell, line in (("%hpc_ddp run train.py --lr 0.1", "total 1.2"), (f"%%ddp\n{SCRIPT}", "total 1.0")):
            assert [line in lines for lines in printed(nb.ok(cell)).values()] == [True, True]
    twice = "%%ddp\nfor _ in range(2): dist.init_process_group(); dist.barrier(); dist.destroy_process_group()"
    nb.ok(twice)
    nb.assert_sums()
    (shared_place.folder / "train.py").write_text("\nraise OSError('in the script')")
    assert 'train.py", line 2' in nb.fails("%hpc_ddp run train.py")


# Frameworks


@pytest.mark.parametrize(
    ("package", "arguments"),
    [
        pytest.param("lightning", "", marks=repeats_gloo),
        pytest.param("lightning", "devices=2, num_nodes=1, strategy='ddp', ", marks=repeats_gloo),
        pytest.param("pytorch_lightning", "", marks=repeats_nccl),
    ],
)
@pytest.mark.packages("lightning", "pytorch_lightning")
def test_lightning_trainer(nb, tmp_path, package, arguments):
    result = nb.ok(LIGHTNING.format(package=package, arguments=arguments, folder=tmp_path))
    assert_in_step(nb, "trainer.global_rank", "trainer.world_size")
    assert nb.each("model.seen") == [48, 48]
    assert [len(list(tmp_path.rglob(pattern))) for pattern in ("version_*", "*.ckpt")] == [1, 1]
    assert sum("text/html" in data and "Epoch 0" in data["text/html"] for data in _last_versions(result)) == 1


@pytest.mark.packages("lightning")
@repeats_gloo
def test_devices_that_contradict_the_session_are_an_error(nb):
    assert re.search("devices=3.*num_nodes=1", nb.fails("%%ddp\nimport lightning\nlightning.Trainer(devices=3)"))
    nb.ok("%%ddp --ranks 0\nassert lightning.Trainer(devices=1).world_size == 1")


@pytest.mark.parametrize(
    "package",
    [pytest.param("lightning.fabric", marks=repeats_gloo), pytest.param("lightning_fabric", marks=repeats_nccl)],
)
@pytest.mark.packages("lightning", "lightning_fabric")
def test_fabric(nb, package):
    nb.ok(f"""%%ddp
from {package} import Fabric
fabric = Fabric(); fabric.launch()
model = torch.nn.Linear(64, 10)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
for x, y in fabric.setup_dataloaders(torch.utils.data.DataLoader(Digits(), batch_size=8)):
    optimizer.zero_grad(); fabric.backward(loss_of(model(x), y)); optimizer.step()""")
    assert_in_step(nb, "fabric.global_rank", "fabric.world_size")


@pytest.mark.packages("accelerate")
@repeats_gloo
def test_accelerate(nb):
    nb.ok("""%%ddp
from accelerate import Accelerator
accelerator = Accelerator()
model = torch.nn.Linear(64, 10)
loader = torch.utils.data.DataLoader(Digits(), batch_size=8)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
for x, y in loader:
    optimizer.zero_grad(); accelerator.backward(loss_of(model(x), y)); optimizer.step()
accelerator.end_training()""")
    assert_in_step(nb, "accelerator.process_index", "accelerator.num_processes")
    nb.assert_sums()


@pytest.mark.packages("accelerate", "transformers")
@repeats_gloo
@pytest.mark.repeats("nccl")
def test_hugging_face_trainer_on_a_pretrained_model(nb, tmp_path, pretrained):
    result = nb.ok(f"""%%ddp
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({pretrained!r})
model = transformers.AutoModelForSequenceClassification.from_pretrained({pretrained!r}, num_labels=2)
rows = [dict(tokenizer(f'sentence number {{n}}'), label=n % 2) for n in range(16)]
before = fingerprint(model)
arguments = transformers.TrainingArguments(
    '{tmp_path}', per_device_train_batch_size=4, num_train_epochs=1, save_strategy='no', report_to='none')
trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
steps = trainer.train().global_step
assert steps == 2 and fingerprint(model) != before""")
    assert_in_step(nb, "arguments.process_index", "arguments.world_size")
    bars = [html for data in result.displays if "<progress" in (html := data.get("text/html", ""))]
    assert len([html for html in bars if "Training Loss" in html]) == 1, bars


SWEEP = """
import lightning, torch, transformers
class Net(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__(); torch.manual_seed(0)
        self.layer, self.unused, self.rate = torch.nn.Linear(64, 10), torch.nn.Linear(1, 1), rate
    def forward(self, x, labels): return {'loss': loss_of(self.layer(x), labels)}
    def training_step(self, batch, index):
        self.log('loss', loss := self(**batch)['loss']); return loss
    def configure_optimizers(self): return torch.optim.Adam(self.parameters(), self.rate)
rows = [dict(x=x, labels=y) for x, y in zip(Digits.x, Digits.y)]
def trainer_for(rate, folder):
    arguments = transformers.TrainingArguments(folder, learning_rate=rate, max_steps=9, report_to='none')
    return transformers.Trainer(Net(rate), arguments, train_dataset=rows)
def trial(rate, folder='sweep'):
    (trainer := trainer_for(rate, folder)).train()
    fitter = lightning.Trainer(devices=1, max_steps=9, log_every_n_steps=1, default_root_dir=folder)
    fitter.fit(net := Net(rate), torch.utils.data.DataLoader(rows, 8))
    return fingerprint(trainer.model) + fingerprint(net)
def embed(sentence):
    with torch.no_grad(): return encoder(**tokenizer(sentence, return_tensors='pt').to(encoder.device)).pooler_output
tokenizer, encoder = transformers.AutoTokenizer.from_pretrained(NAME), transformers.AutoModel.from_pretrained(NAME)
"""


@pytest.mark.timeout(400)
@pytest.mark.packages("lightning", "transformers")
@repeats_gloo
def test_a_sweep_and_embeddings_equal_a_plain_kernels(nb, shared_place, backend, pretrained):
    setup, rates = SWEEP.replace("NAME", repr(pretrained)), [0.1, 0.01, 0.001]
    sentences = [f"sentence {'and more ' * n}" for n in range(5)]
    plain = shared_place.kernel(**{"CUDA_VISIBLE_DEVICES": "0"} if backend.on_gpu else {})
    plain.send(f"""import torch{DATA.removeprefix("%%ddp")}{setup}
weights = [trial(rate, 'plain') for rate in {rates}]
vectors = torch.cat([embed(each) for each in {sentences}]).flatten().tolist()""")
    nb.ok(f"%%ddp{setup}encoder.to(device); shared = trainer_for(0.1, 'shared')")
    contexts = "[torch._C._cuda_hasPrimaryContext(each) for each in range(torch.cuda.device_count())]"
    before = nb.each(contexts)
    result = nb.ok(f"%%ddp --independent\nweights = trial({rates}[rank])")
    assert not (result.remarks or result.notices), result.text
    assert plain.wait(seconds=240).status == "ok", plain.result.text
    expected = [pytest.approx(each, rel=1e-5) for each in plain.value("weights")]
    assert nb.each("weights") == expected[:2]
    written = [len(list((shared_place.folder / "sweep").rglob(name))) for name in ("optimizer.pt", "metrics.csv")]
    assert written == [2, 2]
    nb.ok(f"weights = %hpc_ddp map trial {rates}")
    assert nb.value("weights") == expected
    assert len(list((shared_place.folder / "sweep").glob("item-*/*/optimizer.pt"))) == 2

    nb.ok(
        "%%ddp --ranks 1\n(alone := trainer_for(0.01, 'alone')).train(); assert alone.model.layer.bias.device == device"
    )
    assert nb.value("__import__('hpc_session').current().peek('fingerprint(alone.model)', rank=1)") == pytest.approx(
        plain.value("weights[1][:4]"), rel=1e-5
    )
    for options, name in (
        ("--independent", "shared"),
        ("--ranks 0", "shared"),
        ("--ranks 0,1", "alone if rank else 0"),
    ):
        nb.run(f"%%ddp {options}\n({name}).predict(rows)")
        assert nb.result.status == "error" and "other ranks" in nb.result.error
    nb.ok("""%%ddp --independent
(own := transformers.Trainer(Net(0.01), shared.args, train_dataset=rows)).train(); assert own.args.world_size == 1
fitter = lightning.Trainer(logger=False, max_steps=1, default_root_dir='bare')
fitter.fit(Net(rank), torch.utils.data.DataLoader(rows, 8))
piped = transformers.pipeline('feature-extraction', tokenizer.name_or_path, device=device)
assert piped.model.device == piped.device == device and piped('a sentence')""")
    assert len(set(nb.each("fitter.checkpoint_callback.dirpath"))) == 2
    nb.ok("%%ddp\nshared.train(); model = shared.model")
    assert_in_step(nb, "shared.args.process_index", "shared.args.world_size")

    nb.ok(f"sentences = {sentences}\n%hpc_ddp push sentences --split\nmapped = %hpc_ddp map embed sentences")
    nb.ok(
        "%%ddp --independent\nvectors = torch.cat([embed(each) for each in sentences])\n%hpc_ddp pull vectors --concat"
    )
    for vectors in ("vectors", "__import__('torch').cat(mapped)"):
        assert nb.value(f"{vectors}.flatten().tolist()") == pytest.approx(plain.value("vectors"), abs=1e-5)
    assert not backend.on_gpu or nb.each(contexts) == before
    plain.close()


@pytest.mark.packages("accelerate")
@repeats_gloo
@repeats_nccl
def test_an_accelerator_of_one_rank_goes_on_after_a_restart(place, backend):
    nb = place.kernel()
    nb.ok(backend.start(2))
    nb.ok("""%%ddp --independent
import accelerate
own, net = accelerate.Accelerator(), torch.nn.Linear(1, 1, bias=False); net.weight.data.fill_(0)
net, sgd = own.prepare(net, torch.optim.SGD(net.parameters(), rank + 1))
def step(): sgd.zero_grad(); own.backward(net(torch.ones(1, device=own.device)).sum()); sgd.step()
step()""")
    nb.ok("%hpc_ddp restart --keep")
    nb.ok("%%ddp --independent\nstep()")
    assert nb.each("net.weight.item()") == [-2, -4]


@pytest.mark.timeout(400)
@pytest.mark.packages("lightning", "transformers")
@repeats_gloo
def test_a_saved_notebooks_job_ends_with_the_notebooks_weights(nb, shared_place, backend):
    """It is here since these ranks have imported the frameworks already."""
    folder = shared_place.folder
    (folder / "data/src").mkdir(parents=True)
    (folder / "data/src/helper.py").write_text("V = 7")
    (folder / "helper.py").write_text("V = 'beside the script'")
    for cell in (*NOTEBOOK, "%cd .."):
        nb.ok(cell)
    expected = (folder / "data/result").read_text()
    (folder / "data/result").unlink()
    cells = [
        {"cell_type": "code", "source": cell} for cell in (f"%load_ext hpc_session\n{backend.start(1)}", *NOTEBOOK)
    ]
    (folder / "saved.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}))
    said = shared_place.shell("export", "saved.ipynb", "saved.py", *backend.start(2).split()[2:])
    assert re.search(r"cell 4.*print\('a plot'\)", said) and said.count("MY_TOKEN") == 1
    assert [path.name for path in folder.glob("saved.*") if "hush" in path.read_text() and path.suffix != ".ipynb"] == [
        "saved.env"
    ]
    subprocess.run(["bash", "saved.sh"], cwd=folder, env=shared_place.env, check=True, timeout=360)
    assert (folder / "data/result").read_text() == expected


@repeats_gloo
@pytest.mark.packages("lightning")
def test_sigterm_stops_lightning_on_a_step_and_the_before_end_cell_saves(nb, shared_place):
    """It ends the shared session, so it comes last of those that use it."""
    folder = shared_place.folder
    nb.ok("%%ddp --before-end\nopen(f'saved{rank}', 'w').write(str([trainer.global_step, fingerprint(model)]))")
    cell = LIGHTNING.format(package="lightning", arguments="enable_progress_bar=False, ", folder=folder)
    nb.send(cell.replace("max_epochs=1", "max_epochs=-1").replace("return loss", "print('begun'); return loss"))
    nb.wait(lambda result: "begun" in result.text)
    next(each for each in shared_place.processes("node") if "hpc_session.node" in each.cmdline()).terminate()
    assert (nb.wait().kind, shared_place.end_kind()) == ("ended", "signal")
    assert (folder / "saved0").read_text() == (folder / "saved1").read_text()


@repeats_gloo
@pytest.mark.cluster
@pytest.mark.repeats("nccl")
def test_lightning_on_uneven_nodes_from_inside_a_real_one_task_step(place, backend):
    job = ["salloc", "-N2", "--gpus=3", "--cpus-per-gpu=1", "srun", "-N1", "-n1", "--gpus=1"]
    nb = place.kernel("login", job, KUBERNETES_PORT="tcp://127.0.0.1:443")
    nb.ok(backend.start_on_cluster)
    nb.ok(DATA)
    nb.ok(LIGHTNING.format(package="lightning", arguments="num_nodes=2, strategy='ddp', ", folder=place.folder / "out"))
    assert_in_step(nb, "trainer.global_rank", "trainer.world_size", size=3)
    assert nb.each("model.seen") == [32] * 3
    assert len(list((place.folder / "out").rglob("*.ckpt"))) == 1
