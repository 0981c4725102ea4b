"""The monitor, the panel and their routes, in Chromium against a real JupyterLab. Readings are the stand-in NVML's."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from browser import TOKEN, Lab, chromium, server
from harness import ROOT, until
from playwright.sync_api import expect

BUSY = "%%ddp\nkept = 1; print('begun')\nwhile True: __import__('time').sleep(0.1)"


def test_the_prebuilt_panel_is_built_from_these_sources():
    stamp = subprocess.check_output([sys.executable, ROOT / "labextension/stamp.py"], text=True, timeout=60)
    assert stamp == (ROOT / "labextension/prebuilt/sources.sha256").read_text(), "run `npm run build` in labextension/"


@pytest.mark.browser
def test_from_the_form_to_stop(place, gpus):
    gpus.set(0, 0, 0, 0)
    place.configure('[profiles."<b>class"]\ndevice = "cpu"\nname = "lesson"')
    with server(place) as url, chromium(place) as page:
        page.goto(f"{url}lab?token={TOKEN}")
        lab = Lab(page)
        lab.new_notebook()
        lab.show_panel()
        expect(lab.panel).to_contain_text("No session is running")
        lab.panel.get_by_label("Profile").select_option("<b>class")
        lab.panel.get_by_label("GPUs").fill("4")
        lab.panel.get_by_label("Time").fill("9m")
        lab.press("Insert start cell")
        expect(lab.cells.first).to_contain_text("%hpc_ddp start --profile '<b>class' --gpus 4 --time 9m")
        lab.run()
        expect(lab.widget).to_contain_text("Ready: 4 GPUs verified")
        expect(page.locator(".jp-toast-message")).to_contain_text(
            "Untitled.ipynb (lesson): The time limit ends this session in"
        )

        output = lab.run(BUSY)
        expect(output).to_contain_text("[0-3] begun")
        gpus.set(91, 92, 93, 94)
        for view in (lab.widget, lab.panel):
            expect(view).to_contain_text("All 4 GPUs active")
            expect(view).to_contain_text("94%")
        expect(lab.status).to_contain_text("4/4 GPUs · ")
        gpus.set(77, 0, 0, 0)
        for view in (lab.widget, lab.panel):
            expect(view).to_contain_text("Only rank 0 is working: 3 GPUs idle")
        expect(lab.status).to_contain_text(re.compile("▲ 1/4 GPUs: Only rank 0 is working"))
        expect(lab.status).to_have_attribute("data-level", "warning")
        expect(lab.line).to_contain_text("Only rank 0 is working")

        for button, text in (("Stacks", "while True"), ("Logs", "begun")):
            lab.press(button)
            expect(lab.dialog).to_contain_text(text)
            lab.dialog.get_by_role("button", name="Close").click()
        lab.press("Interrupt")
        expect(output).to_contain_text("The cell was interrupted")
        expect(lab.line).to_contain_text(re.compile("Stopped after .*idle for"))

        # A slider on a rank drives its callback there.
        output = lab.run("%%ddp\nimport ipywidgets\nipywidgets.interact(lambda n=3: print('rank', rank, 'got', n));")
        expect(output).to_contain_text("rank 0 got 3")
        output.get_by_role("slider").press("ArrowRight")
        expect(output).to_contain_text("rank 0 got 4")

        pids = {rank["pid"] for rank in place.status()["ranks"]}
        lab.press("Restart", confirm="Restart")
        until(lambda: pids.isdisjoint(rank["pid"] for rank in place.status()["ranks"]))
        expect(lab.run("%%ddp\n'kept' in globals()")).to_contain_text("[0-3] False")

        page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        saved = json.loads((place.folder / "Untitled.ipynb").read_text())["cells"][0]["outputs"]
        assert any("<table>" in "".join(output.get("data", {}).get("text/html", "")) for output in saved)

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        lab.press("Stop", confirm="Cancel")
        expect(lab.panel).to_contain_text("Ready: 4 GPUs")
        lab.command("apputils:activate-command-palette")
        page.keyboard.type("GPU Session: Stacks")
        page.get_by_role("menuitem", name="GPU Session: Stacks (Untitled.ipynb)").click()
        expect(lab.dialog).to_contain_text("(idle)")
        lab.dialog.get_by_role("button", name="Close").click()
        lab.press("Stop", confirm="Stop")
        expect(lab.panel).to_contain_text("No session is running")
        place.assert_nothing_left()


TRAINING = """%%ddp
import os, time
print('epoch 1')
while not os.path.exists('on'): time.sleep(0.05)
import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()
print('epoch 2'); assert rank == 0, '<b>bad</b> batch'"""


@pytest.mark.browser
@pytest.mark.packages("matplotlib")
def test_a_reload_and_a_rename_lose_nothing(place):
    start, context = "%load_ext hpc_session\n%hpc_ddp start --cpu-ranks 2", "jupyterapp.shell.currentWidget.context"
    with server(place) as url, chromium(place) as page:
        page.goto(f"{url}lab?token={TOKEN}")
        lab = Lab(page)
        lab.new_notebook()
        page.evaluate(f"{context}.rename('first.ipynb')")  # the kernel knows only its name at the start
        expect(lab.run(start)).to_contain_text("is ready")
        name = place.status()["name"]
        late = lab.run("%%ddp --background\nkept = 7; __import__('time').sleep(2); print('late')")
        expect(lab.run("print('free')")).to_have_text("free")
        expect(late).to_contain_text("[0-1] late")
        expect(lab.run(TRAINING)).to_contain_text("epoch 1")

        page.evaluate(f"{context}.save()")
        page.goto(f"{url}lab/tree/first.ipynb")
        lab = Lab(page)
        lab.show_panel()
        lab.press("Output")
        expect(lab.dialog).to_contain_text("This cell is running")
        expect(lab.dialog).to_contain_text("[0-1] epoch 1")
        (place.folder / "on").touch()
        for text in ("This cell has failed", "rank 1: AssertionError at line 6: <b>bad</b> batch"):
            expect(lab.dialog).to_contain_text(text)
        for label in ("0(-1)?", "(0-)?1"):  # importing matplotlib can leave a rank too late to be merged
            expect(lab.dialog).to_contain_text(re.compile(rf"\[{label}\] epoch 2"))
        expect(lab.dialog.locator("img").first).to_be_visible()
        lab.dialog.get_by_role("button", name="Close").click()
        expect(lab.panel).to_contain_text("the last cell failed")
        lab.open("first.ipynb")
        expect(lab.run("%hpc_ddp wait")).to_contain_text(
            re.compile(r"\[0-1\] epoch 1.*epoch 2.*bad</b> batch", re.DOTALL)
        )

        page.evaluate(f"{context}.save().then(() => {context}.rename('second.ipynb'))")
        page.evaluate(f"{context}.sessionContext.shutdown()")
        lab.close_notebook()
        lab.new_notebook()
        page.evaluate(f"{context}.rename('first.ipynb')")
        expect(lab.run("%load_ext hpc_session\n%hpc_ddp stop")).to_have_text(
            re.compile("^HpcSessionError: This notebook has no")
        )
        page.evaluate(f"{context}.save()")
        lab.close_notebook()
        lab.open("second.ipynb")
        expect(lab.run("%load_ext hpc_session")).to_contain_text(
            f"{name} still runs, and its variables are still there"
        )
        expect(lab.run("%hpc_ddp attach")).to_contain_text(f"Attached to session {name}")
        expect(lab.run("%%ddp --before-end\nprint('saved', kept)")).to_contain_text("will run before the session ends")

        lab.run("%hpc_ddp set --idle-timeout 1s")
        expect(lab.panel).to_contain_text(f"Session {name} has ended: it was idle")
        lab.press("Output")
        expect(lab.dialog).to_contain_text("[0-1] saved 7")


@pytest.mark.browser
@pytest.mark.both(needs=2)
def test_the_debugger_in_the_input_box(place, backend):
    def type_at(prompt, line):
        expect(page.locator(".jp-Stdin-prompt").last).to_contain_text(prompt)
        page.locator(".jp-Stdin-input").last.fill(line)
        page.keyboard.press("Enter")

    training = """%%ddp
model = DDP(torch.nn.Linear(2, 1).to(device)); optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train():
    for step in range(3):
        loss = model(torch.ones(2, device=device)).sum()
        if (rank, step) == (1, 1): breakpoint()
        loss.backward(); optimizer.step()
    secret = 40 + rank; assert rank == 0
train()"""
    with server(place) as url, chromium(place) as page:
        page.goto(f"{url}lab?token={TOKEN}")
        lab = Lab(page)
        lab.new_notebook()
        expect(lab.run(f"%load_ext hpc_session\n{backend.start(2)}")).to_contain_text("is ready")
        output = lab.run(training)
        type_at("[rank 1] ipdb>", "p step * 111")
        expect(output).to_contain_text(re.compile(r"ipdb>\s+p step \* 111\s*111"))
        expect(lab.widget).to_contain_text("rank 1 is at a breakpoint, line 6")
        page.screenshot(path=place.folder / "paused.png")
        type_at("[rank 1] ipdb>", "c")
        expect(output).to_contain_text("%debug` opens the frames")
        output = lab.run("%debug")
        type_at("[rank 1] ipdb>", "p secret")
        expect(output).to_contain_text(re.compile(r"p secret\s*41"))
        lab.command("notebook:interrupt-kernel")
        expect(lab.run("%%ddp\nprint('free', rank)")).to_contain_text("free 1")


LOOP = """%%ddp
import os, tqdm.notebook
for _ in tqdm.notebook.trange(3, desc='warm-up'): pass
print('begun')
while not os.path.exists('done'): pass"""


@pytest.mark.browser
def test_views_follow_the_notebook_in_front_and_are_never_stale_or_blank(place):
    start, context = "%load_ext hpc_session\n%hpc_ddp start --cpu-ranks 1", "jupyterapp.shell.currentWidget.context"
    with server(place) as url, chromium(place) as page:
        page.goto(f"{url}lab?token={TOKEN}")
        lab = Lab(page)
        lab.new_notebook()
        page.evaluate(f"{context}.rename('a.ipynb')")
        expect(lab.run(start)).to_contain_text("is ready")
        lab.run(LOOP)
        expect(lab.line).to_contain_text("The CPU rank is active")
        expect(page.get_by_text("Not live").first).to_be_hidden()
        page.evaluate(f"{context}.save()")

        lab.new_notebook()
        expect(lab.status).to_have_text("1 GPU session elsewhere")
        assert not page.evaluate("jupyterapp.commands.isEnabled('hpc-session:interrupt')")
        lab.command("hpc-session:interrupt")
        lab.show_panel()
        expect(lab.panel).to_contain_text("Untitled.ipynb has no session")
        lab.press("Interrupt")
        expect(lab.dialog).to_contain_text(re.compile(r"Interrupt a.ipynb .*not belong to the notebook in front"))
        lab.dialog.get_by_role("button", name="Cancel").click()
        lab.close_notebook()
        expect(lab.status).to_contain_text("1/1 CPU rank")

        # After a reload the kernel's updates have nowhere to go, so the extension feeds the views.
        until(
            lambda: any(
                re.search(r'"current": ?"hpc-session-panel"', path.read_text())
                for path in place.folder.glob("jupyter/workspaces/*")
            )
        )
        page.reload()
        lab = Lab(page)
        expect(lab.panel).to_be_visible()
        page.wait_for_timeout(7000)  # by when a view that isn't fed says so
        for view in (lab.line, lab.widget, lab.panel):
            expect(view).to_be_visible()
            expect(view).to_contain_text("The CPU rank is active")
        expect(page.locator(".jp-Notebook").get_by_text("Not live").first).to_be_hidden()
        assert place.status()["state"] == "running"

        page.route("**/hpc-session/sessions*", lambda route: route.abort())
        expect(lab.status).to_contain_text("GPU status unknown")
        for view in (lab.panel, lab.cells.first, lab.cells.nth(1)):
            expect(view.get_by_text("Not live")).to_be_visible(timeout=20_000)
        page.unroute("**/hpc-session/sessions*")

        page.evaluate(f"{context}.sessionContext.shutdown()")
        place.shell("stop", "--now")
        lab.close_notebook()
        lab.command("docmanager:open", path="a.ipynb", kernelPreference={"shouldStart": False, "canStart": False})
        reopened = page.get_by_role("tabpanel", name="a.ipynb")  # a reload may have brought the other back
        cells = reopened.locator(".jp-CodeCell")
        kept = cells.first.locator(".hpc-then")
        expect(kept.locator("table")).to_be_visible(timeout=30_000)
        expect(kept).to_contain_text(re.compile("Not live.*The CPU rank is active"))
        expect(cells.nth(1)).to_contain_text(re.compile(r"warm-up:\s100%"))
        expect(reopened).not_to_contain_text(re.compile("model not found|Loading widget"))


def fetch(url, method="GET", **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(url, method=method, headers=headers), timeout=30)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.read().decode(), reply.headers


def test_the_routes_need_a_login_and_xsrf_and_reveal_no_key(place):
    place.kernel().ok("%hpc_ddp start --cpu-ranks 1 --name mine")
    key, token = (place.home / "sessions/mine/key").read_text(), {"Authorization": f"token {TOKEN}"}
    with server(place) as url:
        readings = [f"{url}hpc-session/{path}" for path in ("sessions", "setup", "sessions/mine/logs")]
        for reading in (*readings, *(f"{url}hpc-session/sessions/mine/{what}" for what in ("stacks", "output"))):
            assert fetch(reading)[0] == 403
            status, text, headers = fetch(reading, **token)
            assert (status, key in text) == (200, False)
        login = "; ".join(cookie.partition(";")[0] for cookie in headers.get_all("Set-Cookie"))
        assert fetch(readings[0], Cookie=login)[0] == 200
        stop = f"{url}hpc-session/sessions/mine/stop"
        assert fetch(stop, "POST")[0] == 403
        assert fetch(stop, "POST", Cookie=login)[0] == 403
        assert fetch(stop, **token)[0] == 405
        assert fetch(f"{url}hpc-session/sessions/..%2Fmine/logs", **token)[0] == 404
        status, text, _ = fetch(f"{url}hpc-session/sessions/other/logs", **token)
        assert (status, "no session named other" in text) == (409, True)
        assert place.status()["state"] == "ready"
        assert fetch(stop, "POST", **token)[0] == 200
    place.assert_nothing_left()
