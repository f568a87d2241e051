"""Decides which of the debuggers in workers has the user's terminal. They get it one at a time."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable
from dataclasses import dataclass

from pytest_muster.controller.console import Console
from pytest_muster.controller.gang import GangSupervisor
from pytest_muster.controller.running_test import RankState, RunningTest
from pytest_muster.protocol import messages
from pytest_muster.protocol.messages import NodeCommand, Reply, Send
from pytest_muster.reports.terminal import Terminal

_KEPT_FOR = 1.0  # for a step to end at the next prompt, or a failure to be counted for `-x`
_PATIENCE = 30.0  # for the first command, where nobody may be there to give one
_END_OF_INPUT = b"\x05\x15\x04"  # Ctrl-D counts only on an empty line.


@dataclass(eq=False)
class Turn:
    """One debugger's wait for the terminal, and then its time there."""

    supervisor: GangSupervisor
    rank: int
    test: RunningTest | None
    is_post_mortem: bool
    title: str
    send: Callable[[NodeCommand], None]
    wants_line_since: float | None = None
    kept_until: float | None = None  # It has left its prompt, and may soon be back.

    def is_of(self, supervisor: GangSupervisor, rank: int) -> bool:
        return self.supervisor is supervisor and self.rank == rank

    def is_over(self, now: float) -> bool:
        if self.kept_until is None:
            return self.rank not in self.supervisor.debugging
        return now >= self.kept_until or self.supervisor.test is not self.test


class Prompts:
    """Owns the console, the turn that has it, and the turns that wait."""

    def __init__(self, console: Console, terminal: Terminal) -> None:
        self._console = console
        self._terminal = terminal
        self._current: Turn | None = None
        self._waiting: list[Turn] = []
        self._has_quit = False

    @property
    def is_at_prompt(self) -> bool:
        """Whether the run waits for its user. Tests without a debugger go on meanwhile."""
        return self._current is not None

    def add(self, turn: Turn, now: float) -> None:
        current = self._current
        is_back = current and current.is_of(turn.supervisor, turn.rank) and not current.is_over(now)
        if is_back and not turn.is_post_mortem:
            self._grant(turn)
        else:
            self._waiting.append(turn)

    def receive(
        self, supervisor: GangSupervisor, rank: int, message: messages.PromptMessage, now: float
    ) -> bool:
        """Returns whether the message has come from the debugger that has the terminal."""
        turn = self._current
        if not (turn and turn.is_of(supervisor, rank)):
            return False
        match message:
            case messages.Output(text):
                self._console.write(text.encode(errors="replace"))
            case messages.Screen(data):
                self._console.write(data)
            case messages.WantsLine():
                turn.wants_line_since = now
            case messages.LeftPrompt(how):
                self._has_quit |= how == "quit"
                turn.kept_until = now + _KEPT_FOR if how in ("stepping", "examined") else now
        return True

    def advance(self, now: float, *, is_stopped: bool, is_ending: bool) -> None:
        """A run `is_stopped` if it starts no more tests, and `is_ending` if told to end at once."""
        is_ending |= bool(self._console.signals)
        if (turn := self._current) and (turn.is_over(now) or self._console.signals):
            self.close()
        for turn in list(self._waiting):
            is_needless = turn.is_post_mortem and (is_stopped or _is_bystander(turn))
            if is_ending or self._has_quit or is_needless or turn.is_over(now):
                self._waiting.remove(turn)
                turn.send(Send(turn.rank, Reply(None)))
        if not self._current and (turn := next(filter(self._is_due, self._waiting), None)):
            self._waiting.remove(turn)
            self._open(turn)
        if self._current:
            self._pass_input(self._current, now)

    def close(self) -> None:
        """Give the terminal back. A debugger that is still at its prompt finds its input ended."""
        turn, self._current = self._current, None
        if turn and turn.wants_line_since is not None:
            turn.send(Send(turn.rank, Reply("")))
        elif turn and turn.kept_until is None:
            turn.send(messages.PressKeys(turn.rank, _END_OF_INPUT))
        self._terminal.is_lent = False
        self._console.close()

    def _is_due(self, turn: Turn) -> bool:
        """A failed rank waits for those that are more to blame, even if they have yet to ask."""
        if not (turn.is_post_mortem and turn.test):
            return True
        own = turn.test.ranks[turn.rank]
        waiting = {each.rank for each in self._waiting if each.test is turn.test}
        return not any(
            _blame(state) < _blame(own) and (state.rank in waiting or _may_yet_ask(state))
            for state in turn.test.unfinished()
        )

    def _open(self, turn: Turn) -> None:
        others = f"; {len(self._waiting)} more waiting" if self._waiting else ""
        self._terminal.say(f"debugging {turn.title}{others}")
        self._terminal.is_lent = True
        self._console.open()
        self._grant(turn)

    def _grant(self, turn: Turn) -> None:
        self._current = turn
        if turn.test:
            turn.test.was_debugged = True
        if self._console.passes_keys:
            turn.send(messages.OpenTerminal(turn.rank, *self._console.size))
        else:
            turn.send(Send(turn.rank, Reply("")))

    def _pass_input(self, turn: Turn, now: float) -> None:
        console = self._console
        if console.take_interruption():
            turn.send(messages.SendSignal(turn.rank, signal.SIGINT))
        if console.passes_keys and turn.kept_until is None:
            if (keys := console.take_keys()) is None:
                self.close()
            elif keys:
                turn.send(messages.PressKeys(turn.rank, keys))
        elif turn.wants_line_since is not None:
            is_expected = console.is_attended or console.has_had_input
            if not is_expected and now - turn.wants_line_since > _PATIENCE:
                console.write(f"\nmuster: no command has come for {_PATIENCE:g} s\n".encode())
                console.give_up_on_input()
            if (line := console.take_line()) is not None:
                turn.wants_line_since = None
                turn.send(Send(turn.rank, Reply(line)))


def _blame(state: RankState) -> tuple[bool, float]:
    """The order of the verdict: the earliest failure that is a rank's own comes first."""
    raised = state.raised
    return (
        (raised.is_secondary or raised.was_interrupted, raised.at) if raised else (True, math.inf)
    )


def _may_yet_ask(state: RankState) -> bool:
    return not (state.at_teardown or state.phase == "teardown")


def _is_bystander(turn: Turn) -> bool:
    """Returns whether the rank has failed only because another has failed or died."""
    if not (turn.test and (raised := turn.test.ranks[turn.rank].raised)):
        return False
    if raised.was_interrupted:
        return turn.test.interruption is None
    has_culprit = any(state.has_crashed or not _blame(state)[0] for state in turn.test.ranks)
    return raised.is_secondary and has_culprit
