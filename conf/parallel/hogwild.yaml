# The paper's data-parallel scheme: workers on one node update shared weights without locks.
scheme: hogwild
