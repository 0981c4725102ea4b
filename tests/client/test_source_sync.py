"""Nodes that can't see the notebook's folder: its source files go there, and `fetch` brings files back."""

import os
import subprocess

import pytest
from harness import lab, until

from hpc_session.client import source_files
from hpc_session.errors import HpcSessionError


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def test_the_files_that_are_ignored_are_gits(tmp_path):
    rules = {".gitignore": "\ufeffout/\r\n*.json\r\n!keep.json\r\n/top.py\r\n", "a/.gitignore": "!b.json\ndeep/**/x.py"}
    names = [
        "top.py",
        "a/top.py",
        "out/a.py",
        "a/out/b.py",
        "keep.json",
        "b.json",
        "a/b.json",
        "a/deep/1/x.py",
        "a/deep/y.py",
        "é.py",
    ]
    write(tmp_path, rules | dict.fromkeys(names, ""))
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "--others", "--exclude-standard"], cwd=tmp_path, text=True
    )
    assert source_files.scan(str(tmp_path)).files.keys() == set(listed.split("\0")) & set(names) > {"a/b.json"}


def test_data_environments_and_hidden_files_stay(tmp_path):
    names = [
        ".env",
        ".a/b.py",
        "venv/pyvenv.cfg",
        "venv/a.py",
        "model.pt",
        "__pycache__/a.py",
        "src/a.py",
        "b.py",
        "c.py",
        "t.csv",
    ]
    write(
        tmp_path,
        dict.fromkeys(names, "") | {"big.json": " " * (2 << 20), ".gitignore": "?.py", ".hpcignore": "!a.py\n!*.csv"},
    )
    os.symlink(tmp_path, tmp_path / "src/loop")
    os.symlink("src", tmp_path / "same")
    os.symlink("knot", tmp_path / "knot")
    write(tmp_path, {"fetched-1/a.py": ""})
    os.mkfifo(tmp_path / "pipe.txt")
    found = source_files.scan(str(tmp_path))
    assert (sorted(found.files), found.too_large) == (["same/a.py", "src/a.py", "t.csv"], ["big.json"])


@pytest.mark.parametrize(
    ("limit", "name"), [("MOST_SEEN", "{}.png"), ("MOST_FILES", "{}.txt"), ("MOST_BYTES", "{}.py")]
)
def test_a_folder_past_a_limit_is_refused_until_its_largest_part_is_ignored(tmp_path, monkeypatch, limit, name):
    monkeypatch.setattr(source_files, limit, 20)
    write(tmp_path, {f"images/{name.format(number)}": "1" for number in range(30)} | {"a.py": "1"})
    with pytest.raises(HpcSessionError, match="images") as raised:
        source_files.scan(str(tmp_path))
    write(tmp_path, {".hpcignore": "images"})
    assert (raised.value.kind, list(source_files.scan(str(tmp_path)).files)) == ("limit", ["a.py"])


@pytest.mark.cluster
def test_plain_hosts_get_the_sources_lose_nothing_and_give_files_back(place):
    folder = f"/dev/shm/{place.folder.name}"  # each of the lab's hosts has its own /dev/shm
    lab("sh", "-c", f"mkdir {folder}; echo 'V = \"own\"' >{folder}/helper.py", host="gpu01")
    lab("touch", folder, host="gpu02")  # so no folder can be made at that path
    nb = place.kernel("login")
    nb.ok(f"""import os, sys, pathlib
os.makedirs('{folder}/src'); os.chdir('{folder}'); sys.path.append('{folder}/src')
def put(name, text): pathlib.Path(name).write_text(text)
put('helper.py', 'V = 1'); put('src/extra.py', ''); put('old.py', '')
put('train.py', 'import helper; V = helper.V')""")
    try:
        home = f"--setup 'export HPC_DDP_HOME={folder}-$(uname -n)'"
        nb.ok(f"%hpc_ddp start --hosts gpu01,gpu02 --cpu-ranks 2 {home}")
        nb.ok("%%ddp\nimport os, helper, extra, pathlib")
        assert (nb.each("helper.V"), lab("cat", f"{folder}/helper.py.~1~", host="gpu01")) == ([1, 1], 'V = "own"')
        untouched = nb.each("os.stat('train.py').st_ctime_ns")
        nb.ok("put('helper.py', 'V = 2'); os.remove('old.py')\n%hpc_ddp run -i train.py")
        assert nb.each("[V, os.path.exists('old.py'), os.stat('train.py').st_ctime_ns]") == [
            [2, False, time] for time in untouched
        ]

        nb.ok("""%%ddp
os.mkdir('out'); pathlib.Path('out/log.txt').write_text(str(rank)); pathlib.Path('out/empty').touch()
torch.save(torch.arange(1_500_000) + rank, f'out/{rank}.pt')""")
        nb.ok("import torch\nfiles = %hpc_ddp fetch out")
        assert nb.value("[each.name for each in files]") == ["0.pt", "1.pt", "empty", "log.txt"]
        assert nb.value("[open('out/log.txt').read(), int(torch.load('out/1.pt')[-1])]") == ["0", 1_500_000]
        assert nb.each("open('out/log.txt').read()") == ["0", "1"]
        nb.ok("put('out/0.pt', 'newer')\n%hpc_ddp fetch out/0.pt")
        nb.ok("%hpc_ddp fetch out/log.txt --rank 1")
        assert nb.value("[open(f'out/{name}').read() for name in ('0.pt.~1~', 'log.txt.~1~', 'log.txt')]") == [
            "newer",
            "0",
            "1",
        ]
        nb.ok("%%ddp\nopen('out/log.txt', 'a').write('+')\n%hpc_ddp fetch out/log.txt --rank 1")
        assert nb.value("[open('out/log.txt').read(), os.path.exists('out/log.txt.~2~')]") == ["1+", False]
        assert nb.each("open('out/log.txt').read()") == ["0+", "1+"]
        nb.ok("put('out/log.txt', 'edited')")
        assert nb.each("[path.read_text() for path in sorted(pathlib.Path('out').glob('log*'))]") == [
            ["edited", "0+"],
            ["edited"],
        ]
        nb.fails("%hpc_ddp fetch nothing", kind="file")
        nb.fails("%hpc_ddp fetch out --rank 2", kind="usage")
        nb.fails("%%ddp\nopen('last', 'w').close(); os.kill(os.getpid(), 9)", kind="died")
        nb.ok("%hpc_ddp fetch last --rank 1\nassert os.path.exists('last')\n%hpc_ddp stop")
        until(lambda: place.records()[0]["ended"])
        assert not nb.value("list(map(str, pathlib.Path().glob('fetched*')))")
    finally:
        for host in ("login", "gpu01", "gpu02"):
            lab("rm", "-rf", folder, f"{folder}-{host}", host=host)
