"""The first rank of an expert-parallel group, which finds the steps and says at which dispatch the group switches."""

from epautotune.steps.board import LEAD_IN, Board, Order, stop
from epautotune.steps.boundaries import Boundaries, CallCounts
from epautotune.steps.decider import Decider

NO_BOUNDARIES = "no end of a step was seen. Call epautotune.step() on every rank after each optimizer step"


class GroupLead:
    def __init__(self, board: Board, decider: Decider | None, first_step: int) -> None:
        self.boundaries, self.decider, self.step = Boundaries(), decider, first_step
        self._board, self._first_step = board, first_step
        self._order, self._as_planned = Order(), True
        board.join()

    def forward(self, num_tokens: int, heard: bool) -> Order:
        """Count a forward dispatch and return what it runs. That can change only where the group's ranks listen."""
        if ended := self.boundaries.forward(num_tokens):
            self.step += 1
            self._board.report(self.step, self.boundaries.doubled)
            if self.decider:
                self._decide(self.decider, ended)
            self._as_planned = heard
            if heard and self.step >= self._first_step + LEAD_IN:
                self._order = self._board.read(self.step)
        elif heard and self.boundaries.lost:
            self._order = stop(NO_BOUNDARIES)
            if self.decider:
                self.decider.stop(self._order, for_good=False)
        return self._order

    def _decide(self, decider: Decider, ended: CallCounts) -> None:
        try:
            decider.step_ended(ended, self._as_planned, self.boundaries.parameters)
        except Exception as error:  # the group waits for an order, and training needs no comparison
            decider.stop(stop(f"the comparison failed ({type(error).__name__}: {error})"), for_good=False)

    def close(self) -> None:
        self.boundaries.close()
        if self.decider:
            self.decider.close()
