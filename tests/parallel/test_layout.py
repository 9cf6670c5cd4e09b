import random
from collections import Counter

from distlm.parallel.layout import rank_order


def test_as_many_vocabulary_groups_as_can_be_are_on_one_node():
    chance = random.Random(0)
    for _ in range(300):
        vocab, data = chance.randint(1, 5), chance.randint(1, 4)
        nodes = chance.choices("abcd", k=vocab * data)
        order = rank_order(nodes, vocab)
        groups = [
            {nodes[slot] for slot in order[start : start + vocab]} for start in range(0, len(nodes), vocab)
        ]
        assert sorted(order) == list(range(len(nodes)))
        assert sum(len(group) == 1 for group in groups) == sum(
            slots // vocab for slots in Counter(nodes).values()
        )
