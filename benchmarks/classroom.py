"""Load-test one loopback server with a class: shared links, drags, clicks, heavy links, memory.

The clients render nothing, since students have their own browsers.
"""

import argparse
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.clients import SessionClient, connect_clients, repeat_in_background
from benchmarks.measurement import print_table
from benchmarks.serving import Server, start_server

CLIENT_COUNT, DRAGGING_CLIENT_COUNT = 30, 10
DURATION_SECONDS = 30
MIN_THINK_SECONDS, MAX_THINK_SECONDS = 2, 8  # between one client's clicks
QUERIES = {
    "a digit": "model=mnist&target=3",
    "a photo": "model=imagenet-mobilenet&image=1&target=859",
    "a photo under L0": "model=imagenet-mobilenet&image=1&target=859&norm=l0",
    "the paper’s solver": "model=mnist&target=3&solver=paper",
}
DRAGGED_QUERIES = {
    "a digit": "model=mnist&image=0&target=3&kappa=7",
    "the opening photo": "model=imagenet-mobilenet&image=1&target=859&kappa=9",
}
# Each is opened with several values of κ, which makes different jobs.
HEAVY_LINKS = (
    "defences?model=imagenet-resnet18&image=1&target=859&norm=linf&defence=noise:0.2&view=adapt",
    "defences?model=imagenet-resnet18&image=0&target=5&defence=jpeg:50&view=adapt",
    "?model=imagenet-resnet18&image=2&target=859&norm=l0",
    "?model=cifar10&target=5&norm=l0&solver=paper",
    "?model=mnist&target=3&norm=l0&solver=paper",
    "every_target?model=mnist&norm=l0",
)
WARM_UP_QUERIES = ("model=cifar10", "model=imagenet-resnet18&norm=linf", "model=mnist")
CLEANUP_SECONDS = 15  # for the server to cancel the jobs of closed sessions, and free their memory
_sequence_numbers = itertools.count(1)


def make_uncached_query(query: str) -> str:
    """Return `query` with a unique κ, so that it misses the result cache."""
    return f"{query}&kappa={5 + next(_sequence_numbers) / 10_000:.4f}"


def load_random_image(client: SessionClient) -> float:
    return client.load_page(make_uncached_query(f"image={random.randrange(1000)}&target=random"))


def measure_burst(server: Server, query: str, client_count: int) -> tuple[float, float]:
    """Load one page in all clients at once. Return the maximum latency and the CPU seconds."""
    query, initial_cpu_seconds = make_uncached_query(query), server.read_cpu_seconds()
    with connect_clients(server, client_count) as clients, ThreadPoolExecutor(client_count) as pool:
        max_latency = max(pool.map(lambda client: client.load_page(query), clients))
    (summary,) = {client.summary for client in clients}
    assert "failed" not in summary, f"Expected a successful attack, got {summary!r}."
    return max_latency, server.read_cpu_seconds() - initial_cpu_seconds


def benchmark_shared_links(server: Server) -> dict[str, str]:
    """Print a table of its own, and so return no metrics."""
    rows = []
    for name, query in QUERIES.items():
        warm_up_query = query.partition("&solver")[0].partition("&norm")[0]
        measure_burst(server, warm_up_query, 1)  # loads the model
        single_latency, single_cpu_seconds = measure_burst(server, query, 1)
        burst_latency, burst_cpu_seconds = measure_burst(server, query, CLIENT_COUNT)
        metrics = {
            "one": single_latency,
            f"the last of {CLIENT_COUNT}": burst_latency,
            "ratio": burst_latency / single_latency,
            "processor, one": single_cpu_seconds,
            f"processor, {CLIENT_COUNT}": burst_cpu_seconds,
        }
        rows.append({"link": name} | {key: f"{value:.2f}" for key, value in metrics.items()})
    print_table("Seconds until all on one link have their page", rows)
    return {}


def measure_mixed_load(server: Server) -> dict[str, str]:
    """Return the frame rate of clients that drag κ, and the latency of others that click."""
    latencies: list[float] = []
    frame_counter = itertools.count()

    def drag_kappa(client: SessionClient) -> None:
        client.send_viewer_request(control_name="kappa", option=f"{next(frame_counter) % 80 / 4:g}")
        assert "preview" in client.summary, f"Expected a drag preview, got {client.summary!r}."

    def click_after_think_time(client: SessionClient) -> None:
        client.poll_while_idle(random.uniform(MIN_THINK_SECONDS, MAX_THINK_SECONDS))
        latencies.append(load_random_image(client))

    with connect_clients(server, CLIENT_COUNT) as clients:
        for client in clients:
            load_random_image(client)
        clicking_clients = clients[DRAGGING_CLIENT_COUNT:]
        with repeat_in_background(clients[:DRAGGING_CLIENT_COUNT], drag_kappa):
            with repeat_in_background(clicking_clients, click_after_think_time):
                time.sleep(DURATION_SECONDS)
                frame_rate = next(frame_counter) / DRAGGING_CLIENT_COUNT / DURATION_SECONDS
            with ThreadPoolExecutor(CLIENT_COUNT) as pool:
                burst_latency = max(pool.map(load_random_image, clicking_clients))
    return {
        f"Frames a second for each of {DRAGGING_CLIENT_COUNT} who drag": f"{frame_rate:.1f}",
        f"Meanwhile the rest click every {MIN_THINK_SECONDS} to {MAX_THINK_SECONDS} s": (
            f"median {median(latencies):.2f} s, longest {max(latencies):.2f} s, "
            f"of {len(latencies)} clicks"
        ),
        "Or all the rest click at one moment": f"longest {burst_latency:.2f} s",
    }


def measure_long_job_slowdown(server: Server) -> dict[str, str]:
    """Return how much a stream of short jobs delays a long one."""
    query = QUERIES["a photo under L0"]
    with connect_clients(server, 5) as (client, *other_clients):
        unloaded_latency = client.load_page(make_uncached_query(query))
        with repeat_in_background(other_clients, load_random_image):
            slowdown = client.load_page(make_uncached_query(query)) / unloaded_latency
    return {"A photo under L0, beside four who never stop clicking": f"{slowdown:.1f}× alone"}


def measure_series_delay(server: Server) -> dict[str, str]:
    """Return how long students drag κ on one link before each has the series to scrub.

    From then on a drag sends no request, and has the frame rate that `benchmarks.pages` measures.
    """

    def drag_until_series_arrives(client: SessionClient) -> int:
        for frame_count in itertools.count(1):
            client.send_viewer_request(
                control_name="kappa", option=str(frame_count % 20), series_name="kappa",
                dragged_name="kappa",
            )  # fmt: skip
            if client.series:
                break
        return frame_count

    metrics = {}
    for name, query in DRAGGED_QUERIES.items():
        with connect_clients(server, DRAGGING_CLIENT_COUNT) as clients:
            for client in clients:
                client.load_page(query)
            start_time = time.monotonic()
            with ThreadPoolExecutor(len(clients)) as pool:
                frame_count = sum(pool.map(drag_until_series_arrives, clients))
            seconds = time.monotonic() - start_time
        metrics[f"{DRAGGING_CLIENT_COUNT} drag κ on {name}, until all have its series"] = (
            f"{seconds:.1f} s, for {len(clients[0].series) / 2**20:.2f} MB each; meanwhile "
            f"{frame_count / len(clients) / seconds:.1f} frames a second"
        )
    return metrics


def measure_heavy_links(server: Server) -> dict[str, str]:
    """Return the latency of clicks on digits beside heavy links, and the memory after those."""
    with connect_clients(server, 1) as (client,):
        for query in WARM_UP_QUERIES:  # the networks stay loaded by design
            client.load_page(query)
        idle_latency = median(load_random_image(client) for _ in range(3))
        initial_megabytes, latencies = server.read_memory_megabytes(), []
        with connect_clients(server, CLIENT_COUNT) as other_clients:
            for other_client, link in zip(other_clients, itertools.cycle(HEAVY_LINKS)):
                other_client.open_link(make_uncached_query(link))
            first_latency = load_random_image(client)
            deadline = time.monotonic() + DURATION_SECONDS
            while time.monotonic() < deadline:
                latencies.append(load_random_image(client))
                time.sleep(1)
            busy_megabytes = server.read_memory_megabytes()
    time.sleep(CLEANUP_SECONDS)
    final_megabytes = server.read_memory_megabytes()
    return {
        "A digit’s click, alone": f"{idle_latency:.2f} s",
        f"At the moment when {CLIENT_COUNT} open different heavy links": f"{first_latency:.2f} s",
        "While they wait": (
            f"median {median(latencies):.2f} s, longest {max(latencies):.2f} s, "
            f"of {len(latencies)} clicks"
        ),
        "Memory before, during and after that": (
            f"{initial_megabytes:,.0f}, {busy_megabytes:,.0f} and {final_megabytes:,.0f} MB "
            f"({final_megabytes / initial_megabytes:.2f}×)"
        ),
    }


SCENARIOS = {
    "heavy": measure_heavy_links,  # first, since it compares memory with that of a fresh server
    "series": measure_series_delay,
    "links": benchmark_shared_links,
    "mixed": measure_mixed_load,
    "long": measure_long_job_slowdown,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, help="default: all")
    metrics: dict[str, str] = {}
    names = parser.parse_args().scenarios or SCENARIOS
    with start_server() as server:
        for name in names:
            metrics |= SCENARIOS[name](server)
        metrics["The most memory in all this"] = f"{server.read_memory_megabytes('VmHWM'):,.0f} MB"
    rows = [{"test": name, "result": text} for name, text in metrics.items()]
    print_table("A class at work", rows)


if __name__ == "__main__":
    main()
