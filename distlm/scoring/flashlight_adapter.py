"""Present a distlm model as a language model of flashlight-text's decoders."""

from collections.abc import Callable

from flashlight.lib.text.decoder import LM, LMState

from distlm.scoring.states import State, WordScorer

_made: list["FlashlightModel"] = []
"""A decoder keeps only the C++ half of its model alive, and nothing shows when it has finished with it."""


class FlashlightModel(LM):
    """The decoder's states cannot hold ours, so a dictionary does, from each `start` to the next."""

    def __init__(self, word_scorer: WordScorer, word_at: Callable[[int], str]) -> None:
        LM.__init__(self)
        _made.append(self)
        self._word_scorer, self._word_at, self._states = word_scorer, word_at, dict[LMState, State]()

    def start(self, start_with_nothing: bool) -> LMState:
        self._states = {(root := LMState()): State()}
        self._word_scorer.write(self._states[root], not start_with_nothing)
        return root

    def score(self, state: LMState, index: int) -> tuple[LMState, float]:
        after = self._states.setdefault(child := state.child(index), State())
        word = self._word_at(index) if index >= 0 else "</s>"
        return child, self._word_scorer.score(self._states[state], word, after)

    def finish(self, state: LMState) -> tuple[LMState, float]:
        return self.score(state, -1)
