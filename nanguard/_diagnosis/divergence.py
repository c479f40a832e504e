"""What the run's earlier steps add to a report: a divergence, or a spike."""

import dataclasses

from nanguard._arrays.scalars import Spike
from nanguard._arrays.screening import undisturbed
from nanguard._diagnosis.explain.facts import Fact, Sentence, fact
from nanguard._diagnosis.finding import Finding
from nanguard._failure import Past, Rise
from nanguard._options import Options
from nanguard._render import text
from nanguard._trouble import Contained

_LEAVES_NAMED = 3


def reconsidered(finding: Finding, past: Past, options: Options) -> Finding:
    """An overflow is a symptom if the state has diverged, unless an outlier made it."""
    is_overflow = finding.cause in ("overflow", "divergence")  # the second is a loop's
    if not is_overflow or past.rise is None or finding.growth.is_from_outlier:
        return finding
    with Contained(expected=Exception) as trial, undisturbed():
        if not past.has_diverged():
            return finding
    if trial.reason:
        untested = f"Whether the state had diverged could not be tested: {trial.reason}."
        return dataclasses.replace(finding, hint=(*finding.hint, _in_words(past.rise), untested))
    hint = _in_words(past.rise), _first_leaves(past), _way_back(options)
    onset = past.rise.onset
    return dataclasses.replace(finding, cause="divergence", hint=hint, onset=onset, rate=None)


def of_spike(spike: Spike, past: Past, *, has_rows: bool) -> Finding:
    value, usual, limit = map(text.number, (spike.value, spike.usual, spike.limit))
    reason = f"{spike.path} is {value}. It has been near {usual}, and its limit was {limit}"
    hint: Sentence = "Look at those rows of the batch." if has_rows else ""
    if not has_rows and past.rise is not None:
        hint = _in_words(past.rise)
    return Finding(verdict="spike", cause="spike", reason=reason, hint=(hint,))


def _in_words(rise: Rise) -> Fact:
    before, after = text.number(rise.before), text.number(rise.after)
    sentence = f"""{rise.path} was {before} before step {rise.onset}, and {after} by step
        {rise.last_step}."""
    return fact("rise", sentence, **rise._asdict())


def _first_leaves(past: Past) -> str:
    grown = [
        f"{path} since step {series['growing_since']}"
        for path, series in past.history.items()
        if series["growing_since"] is not None and "values" not in series
    ]
    return f"First to leave their trend: {', '.join(grown[:_LEAVES_NAMED])}." if grown else ""


def _way_back(options: Options) -> str:
    advice = "Look at what changed just before the onset, such as the learning rate or the data."
    if options.keeps_stable:
        return f"{advice} Resume from exc.stable: exc.inputs has diverged."
    return f"{advice} exc.inputs has diverged too; keep_stable=True keeps a state that has not."
