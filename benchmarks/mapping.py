"""How busy `map` keeps the ranks, and what an item costs, against ipyparallel's own `map`."""

from statistics import median

from benchmarks.measure import head, new_place, row

RANKS, ITEMS, EMPTY_ITEMS, RUNS = 4, 200, 1000, 5
# Items sleep, so that 4 ranks on 2 cores have the time that 4 GPUs would.
SETUP = f"""import random, time, hpc_session, ipyparallel
def work(seconds):
    import time
    began = time.perf_counter(); time.sleep(seconds)
    return time.perf_counter() - began
random.seed(0)
uneven, empty = [random.uniform(0.01, 0.5) for _ in range({ITEMS})], [0] * {EMPTY_ITEMS}
cluster = ipyparallel.Cluster(n={RANKS}, controller_ip='127.0.0.1', log_level=40)
view = cluster.start_and_connect_sync().load_balanced_view()
maps = {{'ours': hpc_session.current().map, 'theirs': view.map_sync}}
def timed(who, items):
    began = time.perf_counter(); busy = sum(maps[who](work, items))
    return busy, time.perf_counter() - began
"""


def main():
    with new_place() as place:
        kernel = place.kernel()
        kernel.ok(f"%hpc_ddp start --cpu-ranks {RANKS}")
        try:
            kernel.ok(SETUP)
            runs = {(who, items): [] for who in ("ours", "theirs") for items in ("uneven", "empty")}
            for _ in range(RUNS):
                for who, items in runs:
                    runs[who, items].append(kernel.value(f"timed({who!r}, {items})"))
        finally:
            kernel.run("cluster.stop_cluster_sync()")
    head(f"{RANKS} ranks", f"busy with {ITEMS} uneven items", "ms for each empty item")
    for who, title in (("ours", "`map`"), ("theirs", "ipyparallel's `map`")):
        share = median(busy / RANKS / seconds for busy, seconds in runs[who, "uneven"])
        row(title, f"{share:.1%}", f"{median(seconds for _, seconds in runs[who, 'empty']) / EMPTY_ITEMS * 1000:.2f}")
