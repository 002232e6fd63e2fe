"""Which argument of `adapt` would help an env that was taken for Gymnasium's, and failed."""

from typing import Any

from stepwire._client.apis.inspecting import attribute
from stepwire._wire.layout import WrongShape

_RETURN = "have the factory return stepwire.adapt"
_OLD_GYM = f"If it has the API of the old gym, {_RETURN}(env, api='gym')"
_BATCHED = f"If it steps a batch of envs, {_RETURN}(env, api='batched')"
_TENSORS = f"If it works with tensors, {_RETURN}(env, action_device='cuda'), with its own device"


def advice_on_reset(error: Exception, env: Any) -> str | None:
    text = str(error)
    if "unexpected keyword argument 'seed'" in text or "reset must return" in text:
        return _OLD_GYM
    if isinstance(error, WrongShape) and attribute(env, "num_envs") is not None:
        return _BATCHED
    return _TENSORS if "tensor" in text.lower() and "numpy" in text else None


def advice_on_step(result: Any) -> str:
    """For a result that is not five values with one number for the reward and each flag."""
    return _OLD_GYM if isinstance(result, (tuple, list)) and len(result) == 4 else _BATCHED
