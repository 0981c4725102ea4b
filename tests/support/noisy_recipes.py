"""Recipes with dropout, BatchNorm and a shuffling DataLoader, whose loops have more in their bodies than one step."""

from recipes import POINTS, Recipe

# `body(x)` is the loop's. A counter at its top and one at its bottom must come out right too.
_NOISY = """
kept = ["model", "optimizer", "random()", "statistics()", "batches._num_yielded", "begun", "done"]
batches, per_iteration, begun, done = shuffled(), 1, 0, 0
def position():
    return done
def loop(steps):
    global begun, done
    for x in itertools.islice(batches, steps):
        begun += 1
        _fault["now"] = done
        at("begin")
        body(x)
        done += 1
body = learn
"""
_ADAM = "\noptimizer = trapped(torch.optim.Adam(model.parameters(), 0.01))\n"
_PLAIN = f"model = ddp(noisy_net()){_ADAM}"
_SECOND = """kept += ["model2", "optimizer2"]
model2 = ddp(noisy_net())
optimizer2 = trapped(torch.optim.Adam(model2.parameters(), 0.02))
"""
_OF_TWO = (*POINTS, "loss2", "reduced2", "stepped2")
_FSDP2 = """
from torch.distributed.fsdp import fully_shard
model = noisy_net()
for part in (model[0], model[-1], model):
    fully_shard(part, mesh=mesh)
"""
_COMPILED = """
at, Trap.forward = torch.compiler.disable(at), torch.compiler.disable(Trap.forward)
def compiled(target):
    torch.compiler.reset()
    return torch.compile(target, backend="aot_eager")
"""


def _recipe(build, **options):
    return Recipe(_NOISY + build, has_iteration=False, **options)


NOISY_RECIPES = {
    "dropout": _recipe(_PLAIN),
    "GAN": _recipe(
        f"""{_PLAIN}{_SECOND}
def body(x):
    fake = model2(torch.randn(4, 8, device=device))
    learn(torch.cat([x.to(device), fake.detach()]))
    optimizer2.zero_grad()
    loss = -model(fake).mean()
    at("loss2")
    loss.backward()
    at("reduced2")
    optimizer2.step()
    at("stepped2")
""",
        points=_OF_TWO,
    ),
    "two models": _recipe(f"{_PLAIN}{_SECOND}def body(x):\n for suffix in ('', '2'): learn(x, suffix)", points=_OF_TWO),
    "Muon and AdamW": _recipe(
        """
kept.append("optimizer2")
model = ddp(noisy_net())
optimizer = trapped(torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], 0.01))
optimizer2 = trapped(torch.optim.AdamW([p for p in model.parameters() if p.dim() < 2], 0.01))
def body(x):
    optimizer2.zero_grad()
    learn(x)
    optimizer2.step()
    at("stepped2")
""",
        points=(*POINTS, "stepped2"),
        needs_torch="2.9",
    ),
    "LBFGS": _recipe("""
model = ddp(noisy_net())
optimizer = trapped(torch.optim.LBFGS(model.parameters(), 0.01, max_iter=2, history_size=3))
def body(x):
    def closure():
        optimizer.zero_grad()
        loss = model(x.to(device)).pow(2).mean()
        at("loss")
        loss.backward()
        dist.all_reduce(loss := loss.detach())
        at("reduced")
        begin_update()
        return loss
    optimizer.step(closure=closure)
    at("stepped")
"""),
    "two steps of one optimizer": _recipe(f"{_PLAIN}def body(x):\n learn(x)\n learn(-x)"),
    "an inner loop": _recipe(f"{_PLAIN}def body(x):\n for turn in range(3): learn(x + turn)"),
    "a metric": _recipe(f"{_PLAIN}def body(x):\n learn(x)\n model.module(x.to(device)).mean().item()"),
    "evaluation with all_gather": _recipe(
        f"""{_PLAIN}
def body(x):
    learn(x)
    with torch.no_grad():
        score = model.module[0](x.to(device)).mean()[None]
    at("evaluated")
    dist.all_gather([torch.empty_like(score) for _ in range(world_size)], score)
""",
        points=(*POINTS, "evaluated"),
    ),
    "activation checkpointing": _recipe(f"""
from torch.utils.checkpoint import checkpoint
class Checkpointed(nn.Sequential):
    def forward(self, x):
        x = checkpoint(self[1], self[0](x), use_reentrant=False)
        return self[4](self[3](checkpoint(self[2], x, use_reentrant=True)))
model = ddp(Checkpointed(*noisy_net())){_ADAM}"""),
    "find_unused_parameters": _recipe(f"""
class Branches(nn.Sequential):
    def forward(self, x):
        return self[1 + done % 2](self[0](x))
model = ddp(Branches(noisy_net(), net()[0], net()[0]), find_unused_parameters=True){_ADAM}"""),
    "Join": _recipe(
        """
from torch.distributed.algorithms import Join
model = ddp(noisy_net())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def body(x):
    with Join([model]):
        for turn in range(2 + (rank == 0)):
            learn(x + turn)
""",
        points=("begin", "forward", "loss"),
    ),
    "compiled inside DDP": _recipe(f"model = DDP(compiled(noisy_net())){_ADAM}", once=_COMPILED),
    "compiled around DDP": _recipe(f"model = compiled(DDP(noisy_net())){_ADAM}", once=_COMPILED),
    "a compiled step": _recipe(f"model = DDP(noisy_net()){_ADAM}body = compiled(learn)", once=_COMPILED),
    "EMA as a module": _recipe(f"""{_PLAIN}
kept.append("average")
average = copy.deepcopy(model.module).requires_grad_(False)
def body(x):
    learn(x)
    torch._foreach_lerp_(list(average.parameters()), [p.detach() for p in model.parameters()], 0.1)
"""),
    "EMA in a helper object": _recipe(
        f"""{_PLAIN}
kept += ["ema.shadow_params", "ema.updates"]
ema = Ema(model)
def body(x):
    learn(x)
    ema.update(model)
""",
        once="""
class Ema:
    def __init__(self, model):
        self.shadow_params, self.updates = [p.detach().clone() for p in model.parameters()], 0
    def update(self, model):
        torch._foreach_lerp_(self.shadow_params, [p.detach() for p in model.parameters()], 0.1)
        self.updates += 1
""",
    ),
    "accumulation by i % 3": _recipe(
        f"""{_PLAIN}
kept.append("i")
i, per_iteration = 0, 3
def position():
    return i // 3
def loop(steps):
    global i
    for x in itertools.islice(batches, 3 * steps):
        _fault["now"] = i // 3
        at("accumulated" if i % 3 else "begin")
        with contextlib.nullcontext() if i % 3 == 2 else model.no_sync():
            loss = model(x.to(device)).pow(2).mean()
            at("loss")
            loss.backward()
        if i % 3 == 2:
            at("reduced")
            optimizer.step()
            at("stepped")
            optimizer.zero_grad()
        i += 1
""",
        points=(*POINTS, "accumulated"),
    ),
    "Accelerate with accumulation": _recipe(
        """
per_iteration, accelerator = 2, accelerate.Accelerator(gradient_accumulation_steps=2, cpu=device.type == "cpu")
model = noisy_net()
model, optimizer = accelerator.prepare(model, trapped(torch.optim.Adam(model.parameters(), 0.01)))
def position():
    return counted(optimizer)
def loop(steps):
    for x in itertools.islice(batches, 2 * steps):
        _fault["now"] = position()
        at("accumulated" if accelerator.step % 2 else "begin")
        with accelerator.accumulate(model):
            loss = model(x.to(device)).pow(2).mean()
            at("loss")
            accelerator.backward(loss)
            at("reduced") if accelerator.sync_gradients else None
            optimizer.step()
            at("stepped") if accelerator.sync_gradients else None
            optimizer.zero_grad()
""",
        once="import accelerate",
        packages=("accelerate",),
        points=(*POINTS, "accumulated"),
    ),
    "FSDP2 with replicas": _recipe(
        _FSDP2 + _ADAM,
        once="mesh = init_device_mesh(device.type, (world_size // 2, 2), mesh_dim_names=('copies', 'shards'))",
        is_replicated=False,
    ),
    "FSDP2 with optimizers in hooks": _recipe(
        f"""{_FSDP2}
optimizer = [torch.optim.Adam([p], 0.01) for p in model.parameters()]
def update(own, _):
    begin_update()
    own.step(); own.zero_grad()
for p, own in zip(model.parameters(), optimizer):
    p.register_post_accumulate_grad_hook(__import__("functools").partial(update, own))
def body(x):
    loss = model(x.to(device)).pow(2).mean()
    at("loss")
    loss.backward()
    _update["is_open"] = False
    at("stepped")
""",
        once="mesh = init_device_mesh(device.type, (world_size,))",
        is_replicated=False,
        points=("begin", "forward", "loss", "backward", "stepped"),
    ),
}
