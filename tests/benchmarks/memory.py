"""Prints how long memory's lookups take with 1,000 and 10,000 records."""

import random
import statistics
import tempfile
import time
from pathlib import Path

import anyio

from runtime.state.memory import Decision, Memory, get_file_name, render_decision

rng = random.Random(1)
VOCABULARY = ["".join(rng.choices("bcdfghjklmnpaeiou", k=7)) for _ in range(5000)]
ZIPF = [1 / rank for rank in range(1, 5001)]


def generate_words(count):
    return " ".join(rng.choices(VOCABULARY, ZIPF, k=count))


async def measure_lookups(label, lookups):
    durations = []
    for lookup in lookups:
        start = time.perf_counter()
        await lookup
        durations.append(1000 * (time.perf_counter() - start))
    print(f"{label:24} median {statistics.median(durations):9.3f} ms, slowest {max(durations):9.3f} ms")


async def main(directory, record_count):
    print(f"{record_count:,} records")
    async with Memory(directory) as memory:
        await anyio.sleep(0.2)
        await measure_lookups("empty directory", (memory.search("app", "database") for _ in range(200)))
    decisions = [
        Decision(
            repo="app",
            question=f"Which {generate_words(5)} for the service?",
            options=(generate_words(2),),
            answer=generate_words(20),
        )
        for _ in range(record_count)
    ]
    for decision in decisions:
        (directory / get_file_name(decision)).write_text(render_decision(decision))
    async with Memory(directory) as memory:

        def add_and_search(number):
            (directory / f"{number}.md").write_text(generate_words(20))
            return memory.search("app", generate_words(3))

        await measure_lookups("building the index", [memory.find_exact("app", "Ready?")])
        await anyio.sleep(1)
        await measure_lookups("exact", (memory.find_exact("app", d.question, d.options) for d in decisions[:200]))
        await measure_lookups("near", (memory.find_similar("app", f"{d.question} Today.") for d in decisions[:200]))
        await measure_lookups("search, 3 words", (memory.search("app", generate_words(3)) for _ in range(200)))
        await measure_lookups("search, 3,000 words", (memory.search("app", generate_words(3000)) for _ in range(200)))
        await measure_lookups("search after a new file", map(add_and_search, range(30)))


if __name__ == "__main__":
    for record_count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as temporary_directory:
            anyio.run(main, Path(temporary_directory), record_count)
