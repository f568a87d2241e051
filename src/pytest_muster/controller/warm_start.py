"""Gets a template ready while the controller loads the suite.

With a history, the controller imports the libraries first and forks the template from itself, so
they are imported once. Without one, the template imports each library as soon as the suite does.
"""

from __future__ import annotations

import os
from dataclasses import replace

import pytest

from pytest_muster import keys
from pytest_muster.compat import cpython
from pytest_muster.controller.start_policy import StartPolicy
from pytest_muster.history.recorder import History
from pytest_muster.processes import output
from pytest_muster.protocol.spec import StartRecipe
from pytest_muster.startup import last_start, program
from pytest_muster.startup.hidden import HiddenModules, Stale
from pytest_muster.startup.imports import Import, is_within
from pytest_muster.startup.last_start import LastStart
from pytest_muster.startup.preloading import ImportList, Preloader
from pytest_muster.startup.served import ServedRun


class WarmStart:
    """Owns the guess that the history gives, from before the first conftest file to its check."""

    def __init__(
        self,
        config: pytest.Config,
        policy: StartPolicy,
        history: History,
        restart: program.Restart | None,
    ) -> None:
        """Without `restart`, a wrong guess could not be undone in this process, so none is made."""
        self._config = config
        self._policy = policy
        self._libraries = policy.libraries
        self._history = history
        self._restart = restart
        self.last = LastStart()
        if policy.preloads_libraries and not (restart and restart.has_happened):
            self.last = last_start.recall(history, config)
        self._served: ServedRun | None = config.stash.get(keys.SERVED_RUN, None)
        if self._served and policy.preloads_libraries:
            self.last = self._choose_start(self._served)
        if not restart:
            self.last.workers = []
        self._libraries.left_out = dict(self.last.left_out)
        self._sent = list(self.last.imports)  # to the template
        self._expected = [each.module for each in self._sent]  # and not yet imported by the suite
        self._is_warm = False  # whether this process has imported them ahead too
        self._is_mistaken = False

    def _choose_start(self, served: ServedRun) -> LastStart:
        """The server's forecast outlasts an edit of a conftest file, unlike the history's."""
        start = served.forecast.start
        if not served.is_guess:
            return start
        return self.last if self.last != LastStart() else replace(start, workers=[])

    def begin(self, *, may_fork: bool) -> None:
        if self._served and self._restart:
            self._take_over(self._served, self._restart)
        elif may_fork and self._restart and program.is_clean(self._libraries.project):
            self._import_and_fork(self._restart)
        else:
            self._policy.templates.get(self.recipe)
        self._libraries.watch(self._heard_of if self._policy.preloads_libraries else None)

    @property
    def recipe(self) -> StartRecipe:
        return StartRecipe("preload", ImportList(list(self._sent), self._libraries.excluded()))

    @property
    def early_recipe(self) -> StartRecipe:
        return self.recipe._replace(learned=self._served.forecast.learned if self._served else None)

    def _take_over(self, served: ServedRun, restart: program.Restart) -> None:
        """This process is a fork of one that has made the imports."""
        served.require(self._config, self.last, frozenset(self._libraries.project))
        served.on_stale = lambda stale: restart.after_this_session(_describe(stale))
        self._sent = list(served.libraries)
        self._expect_only_what_was_made(served.preloader)
        self._policy.templates.served = served
        self._policy.templates.get(self.recipe)

    def _import_and_fork(self, restart: program.Restart) -> None:
        preloader = Preloader()
        with output.sent_to(os.devnull):  # pytest would have captured it.
            unsafe = preloader.load(self.recipe.libraries)
        if unsafe:
            restart.now()
        self._policy.templates.fork_clean(preloader, self._sent)
        self._expect_only_what_was_made(preloader)
        if preloader.steps:
            cpython.skip_native_destructors_so_far()
        HiddenModules(preloader, lambda stale: restart.after_this_session(_describe(stale)))

    def _expect_only_what_was_made(self, preloader: Preloader) -> None:
        """Some have come along with others, or are gone, so the suite's imports won't show them."""
        made = {step.module for step in preloader.steps}
        self._expected = [module for module in self._expected if module in made]
        self._is_warm = True

    def _heard_of(self, step: Import) -> None:
        if step.module in self._expected:
            # The template's variables have been checked here already, if this process shares them.
            is_alike = self._is_warm or step in self._sent
            self._is_mistaken |= step.module != self._expected[0] or not is_alike
            self._expected.remove(step.module)
        elif not (self._expected or self._is_mistaken or step in self._sent):
            self._sent.append(step)
            self._policy.templates.get(self.recipe)

    def conclude(self, *, has_errors: bool) -> None:
        """The suite is loaded. Keep the template and the early workers only if they fit it."""
        policy = self._policy
        if self._restart:
            self._restart.raise_if_due()
            # An early worker may have taken a port or a lock before this process came to it.
            if has_errors and policy.early:
                reason = "workers that load alongside may cause errors"
                self._start_over(self._restart, reason, self.last.imports)
            # Such a library may have changed another, and with that what the suite has collected.
            if self._is_warm and self._expected and not has_errors:
                reason = f"{self._expected[0]} was imported ahead, and the suite does not import it"
                self._start_over(self._restart, reason, self._imports_so_far())
        if not policy.preloads_libraries or self._libraries.is_a_guess:
            return
        # A library that is new to the suite may be missing. That is not worth a new template.
        excluded = self._libraries.excluded()
        has_too_much = self._expected or any(is_within(e.module, excluded) for e in self._sent)
        if has_too_much or self._is_mistaken:
            policy.early.dismiss()
            policy.templates.discard_all()
        else:
            self._libraries.use(self._sent)

    def _start_over(self, restart: program.Restart, reason: str, guess: list[Import]) -> None:
        """A server can try one better guess, since that costs little."""
        self._policy.early.dismiss()
        if (served := self._served) and not restart.has_happened:
            start = LastStart(guess, self._libraries.left_out)
            served.after_restart = served.forecast._replace(start=start)
        restart.after_this_session(reason)

    def _imports_so_far(self) -> list[Import]:
        log = self._libraries.log
        return log.libraries(self._libraries.excluded()) if log else []

    def remember(self, *, can_start_early: bool, has_errors: bool) -> None:
        policy, libraries = self._policy, self._libraries
        start = LastStart(left_out=libraries.left_out)
        if policy.preloads_libraries:
            start.imports = self._imports_so_far()
            start.workers = policy.early.first_wave if can_start_early else []
        if libraries.log and (self.last != LastStart() or policy.preloads_libraries):
            start = last_start.remember(self._history, self._config, start)
        # An error, which the next edit will mend, may have kept the suite from its imports.
        if self._served and not (has_errors and self._expected):
            learned = policy.learned_order(for_ranks=False) if policy.learned_imports else None
            self._served.prepare(self._served.forecast._replace(start=start, learned=learned))


def _describe(stale: Stale) -> str:
    return f"{stale.module} was imported ahead, and {stale.reason}"
