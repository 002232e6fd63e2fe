"""`evaluate`: checks its arguments, puts the parts together, and keeps the score."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from stepwire._errors import Unsupported
from stepwire._numbers import check_number
from stepwire._progress import progress_bar
from stepwire._wire.layout import Layout
from stepwire.evaluation._episodes import Outcome, Planned, plan
from stepwire.evaluation._openpi import OpenPI
from stepwire.evaluation._policies import Policy
from stepwire.evaluation._result import Result
from stepwire.evaluation._results_file import ResultsFile
from stepwire.evaluation._results_format import Stamp
from stepwire.evaluation._runner import Runner
from stepwire.evaluation._sb3 import ModelPolicy, Wrappers, is_from_sb3
from stepwire.evaluation._videos import Videos, check_videos
from stepwire.server import BridgeServer


def evaluate(
    envs: Any,
    policy: Any,
    seeds: Iterable[int],
    *,
    options: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    results: str | os.PathLike[str] | None = None,
    videos: Literal["failures", "all"] | int | None = None,
    video_folder: str | os.PathLike[str] | None = None,
    max_steps: int | None = None,
    reuse_envs: bool = False,
) -> Result:
    """Run one episode for each seed, on an env that is made for it unless `reuse_envs` is set.

    `envs` is a `BridgeServer` or one of its vector adapters, and must be reset before any other
    use. `policy` is a function `policy(observations, rows)`, an SB3 model, or an `OpenPI`.
    Whatever ends it early has the episodes that were finished in its attribute `result_so_far`.

    on_client_lost="replay" gives the same scores as "truncate", but a replacement then repeats all
    earlier episodes.
    """
    episodes = plan(seeds, options)
    check_number("max_steps", max_steps, 1, whole=True, optional=True)
    check_videos(videos)
    if not isinstance(reuse_envs, bool):
        raise TypeError(f"reuse_envs must be True or False, not {reuse_envs!r}")
    wrappers = Wrappers()
    server = _server_of(wrappers.take_off(envs))
    _check_clients(server, reuse_envs)
    act = _as_function(policy, server, wrappers)
    max_steps = max_steps and int(max_steps)
    with contextlib.ExitStack() as stack:
        films = Videos(server, videos, video_folder or _video_folder(results))
        stack.callback(films.close)
        if isinstance(policy, OpenPI):
            stack.callback(policy.close)
        file = None
        if results is not None:
            model = act.digest() if isinstance(act, ModelPolicy) else ""
            stamp = Stamp.of(episodes, max_steps, _forms_of_spaces(server), model)
            file = stack.enter_context(contextlib.closing(ResultsFile(results, episodes, stamp)))
        score = _Score(episodes, file)
        if waiting := [each for each in episodes if each.number not in score.outcomes]:
            bar = progress_bar("Evaluating", len(episodes), "episodes", len(score.outcomes))
            score.show = stack.enter_context(bar)
            stack.callback(server.abandon)  # an adapter's own observations are out of date

            def wrapped(observations: Any, rows: Any) -> Any:
                return act(wrappers.apply(observations), rows)

            try:
                Runner(server, wrapped, films, score.add, max_steps, not reuse_envs).run(waiting)
            except BaseException as error:
                vars(error)["result_so_far"] = score.result()
                raise
        if file:
            file.finish()
    return score.result()


class _Score:
    """It owns the outcomes so far, and passes each on to the file and the progress bar."""

    show: Callable[[int, str], None]

    def __init__(self, episodes: Sequence[Planned], file: ResultsFile | None) -> None:
        self._episodes, self._file = episodes, file
        self.outcomes: dict[int, Outcome] = {}
        self._scored = self._succeeded = 0
        self._total, self._tells = 0.0, False
        for number, outcome in file.earlier.items() if file else ():
            self._count(number, outcome)

    def _count(self, number: int, outcome: Outcome) -> None:
        self.outcomes[number] = outcome
        if not outcome.error:
            self._scored += 1
            self._succeeded += bool(outcome.success)
            self._total += outcome.reward
            self._tells |= outcome.success is not None

    def add(self, planned: Planned, outcome: Outcome) -> None:
        self._count(planned.number, outcome)
        if self._file:
            self._file.add(planned, outcome)
        scored = self._scored or 1
        rate = f"success {self._succeeded / scored:.1%}"
        note = rate if self._tells else f"return {self._total / scored:.5g}"
        errors = len(self.outcomes) - self._scored
        self.show(len(self.outcomes), f"{note}, errors {errors}" if errors else note)

    def result(self) -> Result:
        return Result((self._episodes[n], self.outcomes[n]) for n in sorted(self.outcomes))


def _server_of(envs: Any) -> BridgeServer:
    # Not by getattr, with which a wrapper would hand over the server and be left out unseen.
    server = envs if isinstance(envs, BridgeServer) else getattr(envs, "__dict__", {}).get("server")
    if not isinstance(server, BridgeServer):
        raise TypeError(
            f"envs must be a BridgeServer or one of its vector adapters, not a "
            f"{type(envs).__name__}. Make one as BridgeServer(4, launcher=Local(env)), and put any "
            "wrappers around each env in its factory."
        )
    return server


def _check_clients(server: BridgeServer, reuse_envs: bool) -> None:
    if server.agent_spaces:
        raise Unsupported(
            "evaluate runs an episode in each slot, and these envs take a slot for each of their "
            "agents. Wrap each as one Gymnasium env, with the agents' actions in a Dict."
        )
    several = ("reset_mask",) if server.num_envs > 1 else ()
    for feature in ("seed", "disabled", *several):
        server.require(feature, "An evaluation begins and ends each episode by itself")
    if not reuse_envs:
        try:
            server.require("rebuild", "Each episode is to have a new env")
        except Unsupported as error:
            raise Unsupported(
                f"{error} If a reset with a seed leaves nothing of earlier episodes in these envs, "
                "pass reuse_envs=True."
            ) from None


def _as_function(policy: Any, server: BridgeServer, wrappers: Wrappers) -> Policy:
    if is_from_sb3(policy) and hasattr(policy, "predict"):
        return ModelPolicy(policy, server, wrappers)
    if not callable(policy):
        raise TypeError(
            "policy must be a function policy(observations, rows), an SB3 model or an OpenPI, not "
            f"a {type(policy).__name__}"
        )
    return policy  # type: ignore[no-any-return]


def _video_folder(results: str | os.PathLike[str] | None) -> Path:
    return Path("videos") if results is None else Path(f"{os.path.splitext(results)[0]}-videos")


def _forms_of_spaces(server: BridgeServer) -> str:
    """Without their bounds, which may differ among the slots."""
    layouts = Layout(server.observation_space, "observation"), Layout(server.action_space, "action")
    return str(
        [(leaf.name, leaf.dtype.str, leaf.shape) for each in layouts for leaf in each.leaves]
    )
