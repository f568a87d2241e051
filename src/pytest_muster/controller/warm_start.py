"""Gets a template ready while the controller loads the suite.

With a history, the controller imports the libraries first and forks the template from itself, so
they are imported once. Without one, the template imports each library as soon as the suite does.
"""

from __future__ import annotations

import os

import pytest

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
        if not restart:
            self.last.workers = []
        self._libraries.left_out = dict(self.last.left_out)
        self._sent = list(self.last.imports)  # to the template
        self._expected = [each.module for each in self._sent]  # and not yet imported by the suite
        self._is_warm = False  # whether this process has imported them ahead too
        self._is_mistaken = False

    def begin(self, *, may_fork: bool) -> None:
        if may_fork and self._restart and program.is_clean(self._libraries.project):
            self._import_and_fork(self._restart)
        else:
            self._policy.templates.get(self.recipe)
        self._libraries.watch(self._heard_of if self._policy.preloads_libraries else None)

    @property
    def recipe(self) -> StartRecipe:
        return StartRecipe("preload", ImportList(list(self._sent), self._libraries.excluded()))

    def _import_and_fork(self, restart: program.Restart) -> None:
        preloader = Preloader()
        with output.sent_to(os.devnull):  # pytest would have captured it.
            unsafe = preloader.load(self.recipe.libraries)
        if unsafe:
            restart.now()
        self._policy.templates.fork_clean(preloader, self._sent)
        self._is_warm = True
        if preloader.steps:
            cpython.skip_native_destructors_so_far()
        # Some have come along with others, or are gone, so the suite's imports will not show them.
        made = {step.module for step in preloader.steps}
        self._expected = [module for module in self._expected if module in made]
        HiddenModules(preloader, lambda stale: restart.after_this_session(_describe(stale)))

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
                policy.early.dismiss()
                self._restart.after_this_session("workers that load alongside may cause errors")
            # Such a library may have changed another, and with that what the suite has collected.
            if self._is_warm and self._expected and not has_errors:
                policy.early.dismiss()
                reason = f"{self._expected[0]} was imported ahead, and the suite does not import it"
                self._restart.after_this_session(reason)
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

    def remember(self, *, can_start_early: bool) -> None:
        policy, libraries = self._policy, self._libraries
        if libraries.log is None or (self.last == LastStart() and not policy.preloads_libraries):
            return
        start = LastStart(left_out=libraries.left_out)
        if policy.preloads_libraries:
            start.imports = libraries.log.libraries(libraries.excluded())
            start.workers = policy.early.first_wave if can_start_early else []
        last_start.remember(self._history, self._config, start)


def _describe(stale: Stale) -> str:
    return f"{stale.module} was imported ahead, and {stale.reason}"
