"""Seeded traces of several characters, as rows of Mooncake's format."""

import itertools
import random

BLOCK = 512


class _Writer:
    def __init__(self, seed):
        self.random, self.rows, self._ids = random.Random(seed), [], itertools.count()

    def new(self, mean):
        """Fresh blocks, a skewed number of them."""
        count = max(1, round(mean * self.random.lognormvariate(-0.32, 0.8)))
        return list(itertools.islice(self._ids, min(count, 8 * mean)))

    def ask(self, seconds, blocks):
        """Every prompt ends in a short block of its own."""
        length = len(blocks) * BLOCK + self.random.randrange(1, BLOCK)
        row = {"timestamp": round(seconds * 1000), "input_length": length, "output_length": 100}
        self.rows.append(row | {"hash_ids": [*blocks, next(self._ids)]})

    def session(self, now, blocks, turns, gap, growth):
        for _ in range(turns):
            self.ask(now, blocks)
            now += 2 + self.random.expovariate(1 / gap)
            blocks = blocks + self.new(growth)

    def popular(self, items, skew):
        return self.random.choices(items, [rank**-skew for rank in range(1, len(items) + 1)])[0]


def chat(w, now, shared):
    """Most conversations end at once, and those that go on tend to go on again."""
    turns = 1 if w.random.random() < 0.7 else 2 + int(w.random.expovariate(1 / 3))
    w.session(now, shared[0][:1] + w.new(16), turns, 150, 2)


def two_turns(w, now, shared):
    """The opposite: every first turn returns, and no second one does."""
    w.session(now, w.new(16), 2, 150, 2)


def agents(w, now, shared):
    """A few long system prompts, and quick steps."""
    turns = 1 + int(w.random.expovariate(1 / 3))
    w.session(now, w.popular(shared[:6], 1) + w.new(4), turns, 8, 2)


def documents(w, now, shared):
    """Questions about a library, some of it far more popular than the rest."""
    w.ask(now, w.popular(shared, 0.9) + w.new(1))


def flat_documents(w, now, shared):
    w.ask(now, w.popular(shared[:700], 0) + w.new(1))


def bursts(w, now, shared):
    """Several questions about one new document, all at once."""
    document = w.new(24)
    for _ in range(w.random.randint(1, 5)):
        w.ask(now + w.random.random() / 4, document + w.new(1))


def hot(w, now, shared):
    """One long prefix under everything."""
    w.ask(now, shared[0] + shared[1] + w.new(1))


def shifting(w, now, shared):
    """What was learnt keeps turning false."""
    (chat, two_turns, documents)[int(now // 600) % 3](w, now, shared)


def mixed(w, now, shared):
    w.random.choice([chat, two_turns, agents, documents, bursts])(w, now, shared)


CHARACTERS = [chat, two_turns, agents, documents, flat_documents, bursts, hot, shifting, mixed]


def generate(character, sessions, per_second=2.0, seed=0):
    writer, now = _Writer(seed), 0.0
    shared = [writer.new(20) for _ in range(3000)]
    for _ in range(sessions):
        now += writer.random.expovariate(per_second)
        character(writer, now, shared)
    return sorted(writer.rows, key=lambda row: row["timestamp"])
