"""The rig's recipe: a data file, checked and turned into a chain."""

import tomllib
from functools import partial
from pathlib import Path

import trio

from trio_commands.chains import CommandExecutor, Context

PUMP = 0  # The PLC's register for the pump's speed.


class RecipeError(Exception):
    pass


async def pump(percent: float, ctx: Context) -> None:
    await ctx["plc"].write_register(PUMP, round(percent))


async def heat_to(celsius: float, ctx: Context) -> None:
    await ctx["bath"].set_target(celsius)
    await ctx["bath"].turn_on()
    while abs(await ctx["bath"].temperature() - celsius) > 0.1:
        await trio.sleep(1)


async def hold(seconds: float, ctx: Context) -> None:
    await trio.sleep(seconds)


ACTIONS = {"pump": (pump, 100), "heat_to": (heat_to, 90), "hold": (hold, 8 * 3600)}


def load_recipe(path: Path) -> CommandExecutor:
    """All of it is checked before anything is switched on."""
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RecipeError(f"{path}: {error}") from None
    if list(data) != ["step"] or not isinstance(data["step"], list):
        raise RecipeError(f"{path}: a recipe has only [[step]] tables, and this has {list(data)}")
    recipe = CommandExecutor(name=path.stem)
    for number, step in enumerate(data["step"], 1):
        place = f"{path}, step {number}"
        if not isinstance(step, dict) or len(step) != 1 or not set(step) <= set(ACTIONS):
            raise RecipeError(f"{place}: give exactly one of {', '.join(ACTIONS)}, not {step}")
        [(name, value)] = step.items()
        action, most = ACTIONS[name]
        if type(value) not in (int, float) or not 0 <= value <= most:
            raise RecipeError(f"{place}: {name} takes a number from 0 to {most}, not {value!r}")
        recipe.add(partial(action, value), name=f"{name} {value:g}")
    return recipe
