"""Seeded synthetic traces of several traffic patterns, as rows in Mooncake's format."""

import itertools
import random

BLOCK = 512


class _TraceWriter:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rows = []
        self._ids = itertools.count()

    def new_blocks(self, mean):
        """Return new block ids. Their number is log-normal, with about this mean."""
        count = max(1, round(mean * self.random.lognormvariate(-0.32, 0.8)))
        return list(itertools.islice(self._ids, min(count, 8 * mean)))

    def ask(self, seconds, blocks):
        """Add a request. Every prompt ends in a short block of its own."""
        length = len(blocks) * BLOCK + self.random.randrange(1, BLOCK)
        row = {"timestamp": round(seconds * 1000), "input_length": length, "output_length": 100}
        self.rows.append(row | {"hash_ids": [*blocks, next(self._ids)]})

    def session(self, now, blocks, turns, gap, growth):
        for _ in range(turns):
            self.ask(now, blocks)
            now += 2 + self.random.expovariate(1 / gap)
            blocks = blocks + self.new_blocks(growth)

    def popular(self, items, skew):
        return self.random.choices(items, [rank**-skew for rank in range(1, len(items) + 1)])[0]


def chat(writer, now, shared):
    """Most conversations end at once, and those that go on tend to go on again."""
    turns = 1 if writer.random.random() < 0.7 else 2 + int(writer.random.expovariate(1 / 3))
    writer.session(now, shared[0][:1] + writer.new_blocks(16), turns, 150, 2)


def two_turns(writer, now, shared):
    """The opposite: every first turn returns, and no second one does."""
    writer.session(now, writer.new_blocks(16), 2, 150, 2)


def agents(writer, now, shared):
    """A few long system prompts, and quick steps."""
    turns = 1 + int(writer.random.expovariate(1 / 3))
    writer.session(now, writer.popular(shared[:6], 1) + writer.new_blocks(4), turns, 8, 2)


def documents(writer, now, shared):
    """Questions about a library, some of it far more popular than the rest."""
    writer.ask(now, writer.popular(shared, 0.9) + writer.new_blocks(1))


def flat_documents(writer, now, shared):
    writer.ask(now, writer.popular(shared[:700], 0) + writer.new_blocks(1))


def bursts(writer, now, shared):
    """Several questions about one new document, all at once."""
    document = writer.new_blocks(24)
    for _ in range(writer.random.randint(1, 5)):
        writer.ask(now + writer.random.random() / 4, document + writer.new_blocks(1))


def hot(writer, now, shared):
    """One long prefix under everything."""
    writer.ask(now, shared[0] + shared[1] + writer.new_blocks(1))


def shifting(writer, now, shared):
    """The pattern changes every ten minutes, so what was learnt keeps turning false."""
    (chat, two_turns, documents)[int(now // 600) % 3](writer, now, shared)


def mixed(writer, now, shared):
    writer.random.choice([chat, two_turns, agents, documents, bursts])(writer, now, shared)


PATTERNS = [chat, two_turns, agents, documents, flat_documents, bursts, hot, shifting, mixed]


def generate(pattern, sessions, per_second=2.0, seed=0):
    writer = _TraceWriter(seed)
    now = 0.0
    shared = [writer.new_blocks(20) for _ in range(3000)]
    for _ in range(sessions):
        now += writer.random.expovariate(per_second)
        pattern(writer, now, shared)
    return sorted(writer.rows, key=lambda row: row["timestamp"])
