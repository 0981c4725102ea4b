"""Redraws the manual's pictures in a real JupyterLab. It needs the Slurm lab, chromium, and `.venv-cuda`.

With a folder as its argument, it saves every view in both themes, and in a narrow window, there instead.
"""

import sys
import tempfile
import time
from pathlib import Path

import planted
from backend import Backend
from browser import TOKEN, Lab, chromium, server
from harness import ROOT, SUPPORT, Place
from playwright.sync_api import expect

TRAIN = """%%ddp
model = DDP(Net(0.3).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in torch.utils.data.DataLoader(Samples(delay=0.6 if rank == 3 else 0.01)):
    optimizer.zero_grad()
    model(batch["x"].to(device), batch["labels"].to(device))["loss"].backward()
    optimizer.step()"""
LARGE = f"""import random, sys
sys.path.append({str(SUPPORT)!r})
from IPython.display import HTML
from simulation import Simulation
from hpc_session.views import html
simulated = Simulation(14, 6).register()
simulated.begin()
HTML(html.STYLE + html.render(simulated.run(70, lambda rank: 0 if rank in (40, 41) else random.randint(70, 99))))"""


def shoot(lab, subject, name, manual_theme):
    for theme in ("Dark", "Light"):
        lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(lab.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
        if len(sys.argv) > 1:
            subject.screenshot(path=Path(sys.argv[1], f"{name}-{theme.lower()}.png"))
        elif theme == manual_theme:
            subject.screenshot(path=ROOT / "docs" / f"{name}.png")


def draw(place):
    backend = Backend("pretend")
    backend.prepare()
    backend.equip(place).hosts.add("login")
    place.configure('[defaults]\ntime = "2h"\nname = "train"')
    (place.folder / "model.py").write_text(planted.SETUP.removeprefix("%%ddp"))
    with server(place, "login") as url, chromium(place, "login", viewport={"width": 1400, "height": 980}) as page:
        page.goto(f"{url}lab?token={TOKEN}")
        lab = Lab(page)
        lab.new_notebook()
        page.evaluate("jupyterapp.shell.currentWidget.context.rename('train.ipynb')")
        lab.show_panel()
        lab.run("%load_ext hpc_session\n%hpc_ddp start --gpus 8\n%hpc_ddp run -i model.py")
        expect(lab.widget).to_contain_text("Ready", timeout=200_000)
        training = lab.run(TRAIN)
        time.sleep(60)  # fills the minute of history
        lab.cells.first.scroll_into_view_if_needed()
        shoot(lab, page, "monitor", "Light")
        if len(sys.argv) > 1:
            page.set_viewport_size({"width": 800, "height": 980})
            shoot(lab, page, "narrow", "")
            page.set_viewport_size({"width": 1400, "height": 980})
        lab.press("Interrupt")
        expect(training).to_contain_text("interrupted")
        profile = lab.run("%%ddp --profile\ntrain(0.3, delay=0.6 if rank == 3 else 0.01, steps=8)").locator(".hpc")
        expect(profile).to_be_visible()
        shoot(lab, profile, "profile", "Light")
        shoot(lab, page, "afterwards", "")
        large = lab.run(LARGE).locator(".hpc")
        expect(large).to_contain_text("82 of 84")
        shoot(lab, large, "heat-map", "Dark")
        shoot(lab, lab.run("import hpc_session; hpc_session.current().plot();").locator("img"), "plot", "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        place = Place(Path(folder))
        try:
            draw(place)
        finally:
            place.close()
