"""Whether a result that was tuned elsewhere may be used here."""

from epautotune.errors import InputError
from epautotune.results.format import Environment, Result
from epautotune.space.rules import why_illegal
from epautotune.space.target import Target

_DECISIVE = {"num_ranks": "rank count", "hidden": "hidden size"}
_MILD = {
    "num_tokens": "token count",
    "num_experts": "expert count",
    "top_k": "top_k",
    "dtype": "dtype",
    "fp8": "fp8",
    "mode": "mode",
}
_SURROUNDINGS = {"gpu": "GPU", "build": "DeepEP build", "torch": "torch", "cuda": "CUDA", "driver": "driver"}


def check_fit(result: Result, target: Target, origin: object, environment: Environment | None = None) -> list[str]:
    """Raise InputError where the winners are unsafe or meaningless. Return a warning for each milder difference."""
    if result.environment and result.environment.shared_gpu:
        raise InputError(f"{origin}: its ranks shared one GPU, so its winners mean nothing. Tune with a GPU for each.")
    misfits = _differences(result.transport, target.transport, {"name": "back end"})
    misfits += _differences(result.workload, target.workload, _DECISIVE)
    if misfits:
        raise InputError(f"{origin}: does not fit this job: {'; '.join(misfits)}. Tune again for this job.")
    for setting in result.pair:
        if reason := why_illegal(target, setting):
            raise InputError(f"{origin}: {setting} cannot run in this job: {reason}. Tune again for this job.")
    mild = _differences(result.workload, target.workload, _MILD)
    mild += _differences(result.environment, environment, _SURROUNDINGS)
    return [f"{origin}: {difference}, so other settings may be faster" for difference in mild]


def _differences(theirs: object, ours: object, labels: dict[str, str]) -> list[str]:
    """Describe the attributes that differ. What either side leaves unstated is no difference."""
    values = ((label, getattr(theirs, name, ""), getattr(ours, name, "")) for name, label in labels.items())
    return [f"its {label} is {a}, and this job's {b}" for label, a, b in values if a != b and "" not in (a, b)]
