"""Present a ranking as text, HTML, JSON or a plot."""

import base64
import html
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.diagnostics.render import escape_unprintable
from optdsl.experiments.problems.base import RunResult
from optdsl.experiments.search.race import RaceRanking
from optdsl.experiments.search.ranking import RankedResult
from optdsl.experiments.search.trials import Trial
from optdsl.experiments.search.tuning import TuningRanking

# A search rarely tries the very end of a range.
_TUNING_EDGE_MARGIN = 0.03


class Report:
    """The results of `race` or `tune`, best first. Index it by rank, from 0, or by label."""

    def __init__(self, ranking: RaceRanking | TuningRanking) -> None:
        self.ranking = ranking
        is_tuning = isinstance(ranking, TuningRanking)
        self._is_tuning, self._edge_margin = is_tuning, _TUNING_EDGE_MARGIN * is_tuning

    def __len__(self) -> int:
        return len(self.ranking.results)

    def __iter__(self) -> Iterator[RankedResult]:
        return iter(self.ranking.results)

    def __getitem__(self, key: int | str) -> RankedResult:
        if not isinstance(key, str):
            return self.ranking.results[key]
        results = {result.label: result for result in self}
        if key not in results:
            raise make_unknown_name_error(f"no optimizer has the label `{key}`", key, results)
        return results[key]

    @property
    def best(self) -> RankedResult:
        return self[0]

    def __repr__(self) -> str:
        lines = [self.ranking.problem.title, self.format_conditions()]
        for table in self.build_tables():
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]
        return "\n".join(map(escape_unprintable, lines))

    def _repr_html_(self) -> str:
        title, conditions = map(html.escape, (self.ranking.problem.title, self.format_conditions()))
        parts = [f"<p><b>{title}</b><br>{conditions}</p>"]
        for headings, *rows in self.build_tables():
            body = "".join(_format_html_row("td", row) for row in rows)
            head = _format_html_row("th", headings)
            parts.append(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>")
        if self.has_plot:
            image = base64.b64encode(self.render_plot("png")).decode()
            parts.append(f'<img alt="{title}" src="data:image/png;base64,{image}">')
        # These classes keep MathJax from typesetting the text between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    @property
    def has_plot(self) -> bool:
        return any(trial.runs for result in self for trial in result.trials)

    def render_plot(self, image_format: str) -> bytes:
        # matplotlib is slow to import.
        from optdsl.experiments.plots.race import render_race
        from optdsl.experiments.plots.sensitivity import render_tuning

        if isinstance(self.ranking, TuningRanking):
            return render_tuning(self.ranking, image_format)
        return render_race(self.ranking, image_format)

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG or an SVG, or for a race an animated GIF."""
        suffixes = (".png", ".svg", *[".gif"] * (not self._is_tuning))
        if (suffix := Path(path).suffix.lower()) not in suffixes:
            raise Error(f"expected `path` to end in {' or '.join(suffixes)}, got `{path}`")
        if not self.has_plot:
            raise Error("there is nothing to plot, because every rule refused the problem")
        Path(path).write_bytes(self.render_plot(suffix[1:]))

    def format_conditions(self) -> str:
        ranking, seeds = self.ranking, self.ranking.seeds
        step_count = ranking.problem.step_count
        parts = [f"{step_count:,} step{'s' * (step_count != 1)}"]
        parts.append(f"median of {len(seeds)} seeds" if seeds[1:] else f"seed {seeds[0]}")
        if isinstance(ranking, TuningRanking):
            parts.append(f"best of {ranking.trial_count:,} trial{'s' * (ranking.trial_count != 1)}")
            if ranking.storage_name:
                parts.append(f"stored in {ranking.storage_name}")
            if ranking.resumed_count:
                parts.append(f"resumed after {ranking.resumed_count:,} in all")
        elif sweep := ranking.sweep:
            count = max(len(result.trials) for result in self)
            parts.append(
                f"best of {count} {sweep.name} from {sweep.bounds[0]:g} to {sweep.bounds[1]:g}"
            )
        return ", ".join(parts)

    def build_tables(self) -> list[list[list[str]]]:
        """Each table has its headings first, and no column that is empty in every row."""
        tables = [[self._build_row(rank, result) for rank, result in enumerate(self, 1)]]
        if self._is_tuning:
            tables.append([_build_search_row(result) for result in self])
        return [_drop_empty_columns(rows) for rows in tables]

    def _build_row(self, rank: int, result: RankedResult) -> dict[str, str]:
        best = result.best_trial
        texts = [self._format_loss(x) for x in sorted(run.loss for run in best.runs)]
        has_range = best.finished and len(texts) > 1 and not texts[-1].startswith("<")
        values = best.values if best.finished else {}
        return {
            "rank": str(rank) if best.finished else "-",
            "rule": result.label,
            **{f"best {n}": f"{values[n]:.12g}" if n in values else "" for n in self.ranking.names},
            self.ranking.problem.metric_name: (
                self._format_loss(best.loss) if best.finished else best.status
            ),
            "over seeds": f"{texts[0]} to {texts[-1]}" if has_range else "",
            "from step": f"{best.solved_step:.0f}" if best.solved_step < math.inf else "",
            "accuracy": "" if best.accuracy is None else f"{best.accuracy:.1%}",
            "note": self._format_note(result),
        }

    def _format_loss(self, loss: float) -> str:
        min_loss = self.ranking.problem.min_loss
        return f"<{min_loss:g}" if loss < min_loss else f"{loss:.3g}"

    def _format_note(self, result: RankedResult) -> str:
        best, names = result.best_trial, self.ranking.names
        if best.error_message is not None:
            return best.error_message
        if not best.finished:
            qualifier = " that it allows" * any(trial.error_message for trial in result.trials)
            if self._is_tuning:
                return f"in every trial{qualifier}"
            if result.ranges:
                return f"at every {names[0]}{qualifier}"
            run, has_seeds = best.runs[-1], len(self.ranking.seeds) > 1
            return f"at step {len(run.losses) - 1}" + f" of seed {run.seed}" * has_seeds
        notes = []
        if names and not result.ranges:
            notes.append("not tuned" if self._is_tuning else "not swept")
        for name in result.ranges:
            if edge := result.find_edge(name, self._edge_margin):
                sweep_note = f"best at the {edge} edge: widen the sweep"
                notes.append(f"{name} near the {edge} edge" if self._is_tuning else sweep_note)
        if all(run.exceeds_initial_loss for run in best.runs):
            notes.append("ends above its first loss")
        return "; ".join(notes)

    def to_dict(self) -> dict[str, Any]:
        """Return data for JSON, in which None stands for each number that is not finite."""
        ranking = self.ranking
        document: dict[str, Any] = {"steps": ranking.problem.step_count, "seeds": [*ranking.seeds]}
        if isinstance(ranking, TuningRanking):
            document |= {"trials": ranking.trial_count, "storage": ranking.storage_name}
        else:
            sweep = ranking.sweep
            document["sweep"] = sweep and {"name": sweep.name, "values": [*sweep.values]}
        document["results"] = [self._serialize_result(*pair) for pair in enumerate(self, 1)]
        return dict(_replace_non_finite(document))

    def _serialize_result(self, rank: int, result: RankedResult) -> dict[str, Any]:
        best = result.best_trial
        edges = {name: result.find_edge(name, self._edge_margin) for name in result.ranges}
        document = {
            "rank": rank if best.finished else None,
            "rule": result.label,
            "call": result.call,
            **self._serialize_trial(result, best),
            "trials": [self._serialize_trial(result, trial) for trial in result.trials],
        }
        if not self._is_tuning:
            runs = [_serialize_run(run) for run in best.runs]
            return document | {"edge": next(iter(edges.values()), None), "runs": runs}
        ranges = {
            name: {"low": x.low, "high": x.high, "scale": x.scale, "edge": edges[name]}
            for name, x in result.ranges.items()
        }
        runs = [{"seed": run.seed, "loss": run.loss} for run in best.runs]
        return document | {"ranges": ranges, "runs": runs}

    def _serialize_trial(self, result: RankedResult, trial: Trial) -> dict[str, Any]:
        document = {
            "status": trial.status,
            "refusal": trial.error_message,
            "values": dict(trial.values),
            "loss": trial.loss,
            "solved_at": trial.solved_step,
            "accuracy": trial.accuracy,
        }
        if self._is_tuning:
            return document
        hyperparameters = result.get_hyperparameters(trial)
        settings = hyperparameters and hyperparameters.format_call()
        return document | {"settings": settings, "value": next(iter(trial.values.values()), None)}


def _build_search_row(result: RankedResult) -> dict[str, str]:
    statuses = [trial.status for trial in result.trials]
    return {
        "rule": result.label,
        "ranges": " ".join(f"{name}={x}" for name, x in result.ranges.items()),
        **{name: str(statuses.count(name) or "") for name in ("diverged", "refused")},
        "best call": result.call if result.best_trial.finished else "",
    }


def _drop_empty_columns(rows: Sequence[dict[str, str]]) -> list[list[str]]:
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [headings, *([row[heading] for heading in headings] for row in rows)]


def _format_html_row(tag: str, cells: Sequence[str]) -> str:
    items = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{''.join(items)}</tr>"


def _serialize_run(run: RunResult) -> dict[str, Any]:
    return {
        "seed": run.seed,
        "loss": run.loss,
        "losses": run.losses.tolist(),
        "path": None if run.trajectory is None else run.trajectory.tolist(),
        "metrics": dict(run.metrics),
    }


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
